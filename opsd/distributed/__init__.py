"""Training on several ranks: their communication, the DDP and ZeRO engines, and where weights are stored.

Start at `world.py`, whose `World` is a rank's handle on the others, and at `engine.py`, the training engine's protocol.

- `ddp.py` and `zero.py` are the two engines. `optimizer.py` has their AdamW and its schedule, `masters.py` DDP's
  float32 master weights, and `universal.py` the files that both save and resume from.
- `replicated.py` optimizes the objectives' parameters, which stay outside the engine.
- `stores.py` keeps weights on a device, offloads them or partitions them, and `shards.py` gathers partitioned ones.
- `sequence_parallel.py` splits each sequence over a group of ranks.
- `launcher.py` merges the settings of `accelerate launch` into the config. `gloo.py` and `torch_settings.py` set up the
  process.
- `faults.py` turns running out of memory and the loss of a rank into messages that say what to do.
"""

from opsd.distributed import universal
from opsd.distributed.engine import (
    Engine,
    build_engine,
    declare_external_weights,
    join_sequence_group,
    sharded_store,
    student_store,
    uses_deepspeed,
)
from opsd.distributed.faults import explain_lost_rank, explain_memory
from opsd.distributed.launcher import merge_launcher_settings
from opsd.distributed.optimizer import MAX_BUCKET_ELEMENTS, learning_rate_at
from opsd.distributed.replicated import ReplicatedOptimizer
from opsd.distributed.sequence_parallel import NO_SEQUENCE_PARALLELISM, SequenceGroup
from opsd.distributed.stores import OffloadedStore, WeightStore, placeholder
from opsd.distributed.world import (
    Topology,
    World,
    join_world,
    leave_world,
    set_cpu_threads,
    single_process_world,
    temporary_world,
)
