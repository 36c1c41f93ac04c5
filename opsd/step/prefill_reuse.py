"""Lets the first micro-batch train on the prefill that sampling began with, so that its prompts are read only once."""

from collections.abc import Sequence

from opsd.batching import first_micro_batch, micro_batches_needed
from opsd.models import PackedBackbone
from opsd.setup.run import Components
from opsd.step.prompt_loader import PromptBatch
from opsd.types import Group, MicroBatch, Prefill, PrefixCache


class PrefillReuse:
    """The only holder of that prefill, whose activations are large. It serves one step, in three calls.

    `start` runs the prefill with gradients on. `split` keeps it or frees it, once the groups are routed. `take` hands
    it to the first micro-batch, and it is freed with that one's inputs.
    """

    def __init__(self, components: Components) -> None:
        self._components, self._settings = components, components.config.train
        self._prefill: Prefill | None = None

    def start(self, batch: PromptBatch) -> Prefill | None:
        """For as many prompts as will fit one micro-batch, however long their samples turn out."""
        components, rollout = self._components, self._components.config.rollout
        # A teacher that is the student must give a loss of exactly zero, or Adam magnifies the rounding into real
        # steps. Reading the prompts in a pass of their own would round otherwise than the teacher's single pass.
        wanted, backbone = self._settings.reuses_prefill, components.models.student.network
        if wanted and isinstance(backbone, PackedBackbone) and not components.data.teacher_is_student:
            most = rollout.samples_per_prompt * rollout.max_new_tokens
            if first := first_micro_batch(list(batch.own.values()), most, self._settings):
                self._prefill = backbone.prefill([each.student for each in first])
        return self._prefill

    def split(self, groups: Sequence[Group]) -> tuple[list[MicroBatch], list[Group]]:
        """The micro-batch that follows the prefill, unless that is dropped, and the groups that are left to plan."""
        prompts = self._prefill.prompts if self._prefill else ()
        first = [group for group in groups if group.student in prompts]
        # Routing may have dropped most of these groups. Reuse costs a backward (two forwards) over every prefilled
        # prompt. Starting again costs a forward and a backward (three) over only those that are left.
        pays = 3 * sum(len(group.student) for group in first) >= 2 * sum(map(len, prompts))
        # Reuse changes the order in which gradients arrive. ZeRO-2 reduces them in that order, so all ranks must agree.
        if all(self._components.world.all_gather(pays and micro_batches_needed(first, self._settings) == 1)):
            return [first], [group for group in groups if group.student not in prompts]
        self._prefill = None
        return [], list(groups)

    def take(self) -> PrefixCache | None:
        """Without its hidden states, which get no gradient and would keep the last layer's activations."""
        prefill, self._prefill = self._prefill, None
        return prefill and PrefixCache(prefill.prompts, prefill.states, prefill.recurrent)
