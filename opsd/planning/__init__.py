"""A run's memory and FLOPs, worked out from configs and data alone, and the settings under which it fits."""

from opsd.planning.auto import settle_auto
from opsd.planning.breakdown import PARTS
from opsd.planning.cluster import Cluster
from opsd.planning.memory import GPU_OVERHEAD, estimate
from opsd.planning.search import cheapest_change
from opsd.planning.settings import (
    UNPLANNED,
    changed,
    for_evaluation,
    leanest_of,
    open_settings,
    with_gpu_defaults,
)
from opsd.planning.totals import checkpoint_bytes, step_flops
from opsd.planning.workload import Workload
