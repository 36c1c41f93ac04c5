"""Estimates of a run's memory and FLOPs from its configs and data alone, and the search for settings that fit.

Start at `memory.py`, whose `estimate` returns each device's peak. In reading order, it builds on:

- `workload.py` and `cluster.py`: the run's models and rows, and the devices to plan for.
- `profile.py`: one model's sizes and activations, which `tracing.py` measures on the meta device.
- `states.py`: formulas for weights, gradients and optimizer state under DDP and ZeRO.
- `pass_memory.py`: formulas for the memory of a forward pass, the loss and sampling.
- `phases.py`: which of those coexist in each phase of a step, as the breakdowns of `breakdown.py`.

Two searches call `estimate`. `auto.py` picks the values of the `auto` settings, which `settings.py` lists, up to the
useful sizes in `sizes.py`. `search.py` finds the cheapest of the changes in `options.py` that makes a run fit.
`totals.py` has a checkpoint's size and a step's FLOPs.
"""

from opsd.planning.auto import choose_auto_values
from opsd.planning.breakdown import MEMORY_PARTS
from opsd.planning.cluster import Cluster
from opsd.planning.memory import GPU_OVERHEAD, estimate
from opsd.planning.search import cheapest_change
from opsd.planning.settings import (
    FALLBACK_SETTINGS,
    auto_keys,
    leanest_settings,
    override_settings,
    with_eval_defaults,
    with_gpu_defaults,
)
from opsd.planning.totals import checkpoint_bytes, step_flops
from opsd.planning.workload import Workload
