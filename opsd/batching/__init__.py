"""Pure functions that divide a step's work among ranks and micro-batches, and pack a micro-batch into one sequence.

Start with `plan_micro_batches` in `plan.py`, and then `pack` in `packing.py`. `prefixes.py` finds the opening tokens
that several prompts share, which a model then processes only once.
"""

from opsd.batching.packing import dummy_sequence, pack
from opsd.batching.plan import balance, first_micro_batch, micro_batches_needed, plan_micro_batches, prefill_batches
from opsd.batching.prefixes import shareable_prefix
