"""The reuse of sampling's prefill in training, which saves a second forward pass over the prompts."""

from collections.abc import Sequence

from opsd.batching import first_micro_batch, micro_batches_needed
from opsd.config import Config
from opsd.distributed import World
from opsd.models import Backbone, PackedBackbone
from opsd.types import EncodedExample, Group, MicroBatch, Prefill, PrefixCache


class PrefillReuse:
    """The owner of one step's prefill, which is computed with gradients so that the first micro-batch can train on it.

    A step makes three calls. `start` runs the prefill before sampling. `split` keeps or frees it, once the groups are
    routed. `take` hands it to the first micro-batch, and it is freed with that micro-batch's inputs.

    Its activations are large. If it were passed from stage to stage instead, their frames would keep it alive.
    """

    def __init__(self, student: Backbone, config: Config, world: World, teacher_is_student: bool) -> None:
        self._student = student
        self._config = config
        self._world = world
        self._is_enabled = config.reuses_prefill(
            student_keeps_prefill=student.capabilities.keeps_prefill, teacher_is_student=teacher_is_student
        )
        self._prefill: Prefill | None = None

    def start(self, examples: Sequence[EncodedExample]) -> Prefill | None:
        """Prefill as many prompts as fit one micro-batch even if all their samples reach the length limit.

        Returns:
            The prefill for the rollout engine to start from, or None if reuse is off or no prompt fits.
        """
        if not self._is_enabled:
            return None
        assert isinstance(self._student, PackedBackbone)
        reserved_tokens = self._config.rollout.samples_per_prompt * self._config.rollout.max_new_tokens
        fitting_examples = first_micro_batch(examples, reserved_tokens, self._config.train)
        if fitting_examples:
            self._prefill = self._student.prefill([example.student for example in fitting_examples])
        return self._prefill

    def split(self, groups: Sequence[Group]) -> tuple[list[MicroBatch], list[Group]]:
        """Decide whether to train on the prefill, and separate the groups that would use it from the rest.

        Every rank must call this. The prefill is freed unless it is worth reusing on all ranks.

        Returns:
            A list with the one micro-batch that trains on the prefill, or an empty list if there is none, and the
            groups that still have to be divided into micro-batches.
        """
        prefilled_prompts = self._prefill.prompts if self._prefill else ()
        prefilled_groups = [group for group in groups if group.student in prefilled_prompts]

        # Routing may have dropped most of the prefilled groups. Reuse costs a backward pass (two forwards) over every
        # prefilled prompt. Starting again costs a forward and a backward pass (three) over only those that are left.
        reuse_cost = 2 * sum(len(prompt) for prompt in prefilled_prompts)
        recompute_cost = 3 * sum(len(group.student) for group in prefilled_groups)
        fits_one_micro_batch = micro_batches_needed(prefilled_groups, self._config.train) == 1
        is_worth_reusing = reuse_cost <= recompute_cost and fits_one_micro_batch

        # Reuse changes the order in which gradients arrive. ZeRO-2 reduces them in that order, so all ranks must agree.
        if all(self._world.all_gather(is_worth_reusing)):
            remaining_groups = [group for group in groups if group.student not in prefilled_prompts]
            return [prefilled_groups], remaining_groups
        self._prefill = None
        return [], list(groups)

    def take(self) -> PrefixCache | None:
        """Return the prefill's KV cache and drop this object's reference to it. Later calls return None."""
        prefill = self._prefill
        self._prefill = None
        if prefill is None:
            return None
        # The hidden states are left out, because they would keep the last layer's activations alive.
        return PrefixCache(prefill.prompts, prefill.rows, prefill.states, prefill.recurrent)
