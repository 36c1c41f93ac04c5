"""Pure functions that divide a step among ranks and micro-batches, and pack each into one sequence."""

from opsd.batching.packing import dummy_sequence, pack
from opsd.batching.plan import balance, first_micro_batch, micro_batches_needed, plan_micro_batches, prefill_batches
from opsd.batching.prefixes import shareable_prefix
