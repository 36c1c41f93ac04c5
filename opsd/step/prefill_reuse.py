"""Lets the first micro-batch train on the prefill that sampling began with, so that its prompts are read only once."""

from collections.abc import Sequence

from opsd.batching import first_micro_batch, micro_batches_needed
from opsd.config import Config
from opsd.distributed import World
from opsd.models import Backbone, PackedBackbone
from opsd.types import EncodedExample, Group, MicroBatch, Prefill, PrefixCache


class PrefillReuse:
    """The only holder of that prefill, whose activations are large. It serves one step, in three calls.

    `start` runs the prefill with gradients on. `split` keeps it or frees it, once the groups are routed. `take` hands
    it to the first micro-batch, and it is freed with that one's inputs. As a value that went down the step, it would
    stay alive in every stage's frame.
    """

    def __init__(self, student: Backbone, config: Config, world: World, teacher_is_student: bool) -> None:
        self._student = student
        self._config = config
        self._world = world
        self._is_used = config.reuses_prefill(
            student_keeps_prefill=student.capabilities.keeps_prefill, teacher_is_student=teacher_is_student
        )
        self._prefill: Prefill | None = None

    def start(self, examples: Sequence[EncodedExample]) -> Prefill | None:
        """Prefill as many prompts as will fit one micro-batch, however long their samples turn out."""
        if not self._is_used:
            return None
        assert isinstance(self._student, PackedBackbone)
        reserved_tokens = self._config.rollout.samples_per_prompt * self._config.rollout.max_new_tokens
        if fitting := first_micro_batch(examples, reserved_tokens, self._config.train):
            self._prefill = self._student.prefill([example.student for example in fitting])
        return self._prefill

    def split(self, groups: Sequence[Group]) -> tuple[list[MicroBatch], list[Group]]:
        """Return the micro-batch that follows the prefill, unless that is dropped, and the groups left to plan."""
        prompts = self._prefill.prompts if self._prefill else ()
        prefilled = [group for group in groups if group.student in prompts]
        # Routing may have dropped most of these groups. Reuse costs a backward (two forwards) over every prefilled
        # prompt. Starting again costs a forward and a backward (three) over only those that are left.
        pays = 3 * sum(len(group.student) for group in prefilled) >= 2 * sum(map(len, prompts))
        fits = micro_batches_needed(prefilled, self._config.train) == 1
        # Reuse changes the order in which gradients arrive. ZeRO-2 reduces them in that order, so all ranks must agree.
        if all(self._world.all_gather(pays and fits)):
            return [prefilled], [group for group in groups if group.student not in prompts]
        self._prefill = None
        return [], list(groups)

    def take(self) -> PrefixCache | None:
        """Give the prefill up, without its hidden states, which would keep the last layer's activations."""
        prefill = self._prefill
        self._prefill = None
        return prefill and PrefixCache(prefill.prompts, prefill.rows, prefill.states, prefill.recurrent)
