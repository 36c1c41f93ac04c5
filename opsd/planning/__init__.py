"""A run's memory and FLOPs, worked out from configs and data alone, and the settings under which it fits."""

from opsd.planning.auto import changed, has_auto, leanest_of, settle_auto
from opsd.planning.breakdown import PARTS
from opsd.planning.cluster import Cluster
from opsd.planning.memory import estimate
from opsd.planning.search import cheapest_change
from opsd.planning.totals import checkpoint_bytes, step_flops
from opsd.planning.workload import Workload
