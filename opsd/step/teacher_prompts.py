"""The stage that puts each completion behind its teachers' prompts, and runs the contexts that wait for samples."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from opsd.config import LoggingSettings
from opsd.data import with_slots
from opsd.distributed import World
from opsd.errors import blame
from opsd.method import Method
from opsd.models import Family, encode_views, prompt_length
from opsd.step.loaded_models import Models
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import StepSamples
from opsd.types import Example, Group, Prompt, Rollout, Target, View

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompted:
    groups: list[Group]  # this rank's
    examples: list[Example]  # all ranks', as the report shows them
    rollouts: list[Rollout]
    metrics: dict[str, float]


@dataclass
class _Tally:
    """What contexts did on one rank."""

    asked: Counter[str] = field(default_factory=Counter)  # samples, by role
    given: Counter[str] = field(default_factory=Counter)  # those that got a prompt
    too_long: Counter[str] = field(default_factory=Counter)  # those whose prompt did not fit its teacher
    shown: dict[int, tuple[View, int]] = field(default_factory=dict)  # by slot, its teacher's first prompt and length


@dataclass(frozen=True)
class TeacherPrompting:
    models: Models
    method: Method
    logging_settings: LoggingSettings
    world: World

    def make_groups(self, batch: PromptBatch, rollouts: Sequence[Rollout], samples: StepSamples) -> Prompted:
        """Make this rank's groups. A prompt that depends on its row alone was already encoded by the loader."""
        waiting = self.method.views.after_sampling
        targets_by_slot = samples.targets_by_slot()
        tally = _Tally()
        groups = []
        with self.world.interruptible():
            for slot, encoded in batch.encoded.items():
                targets = targets_by_slot[slot]
                prompts = {}
                for role, prompt in encoded.prompts.items():
                    if role in waiting:
                        prompts[role] = self._prompts_from_context(batch, slot, role, targets, tally)
                    else:
                        prompts[role] = {target.sample.index: prompt for target in targets}
                groups.append(Group(encoded.example, prompts, tuple(targets), encoded.prompt_tokens))
        tallies = self.world.all_gather_dp(tally) if waiting else []
        return _with_summary(groups, batch, rollouts, tallies)

    def _prompts_from_context(
        self, batch: PromptBatch, slot: int, role: str, targets: Sequence[Target], tally: _Tally
    ) -> dict[int, Prompt]:
        """Return the prompts that a teacher's context gives one group, by the samples' indices, and count them."""
        example = batch.encoded[slot].example
        # A demonstration has a teacher only where it stands in for the samples.
        asked = [target for target in targets if not target.sample.is_reference or slot in batch.off_policy]
        if not asked:
            return {}
        self.method.seed_plugins(batch.step, role, slot)
        tally.asked[role] += len(asked)
        prompts = {}
        for target, view, prompt in self._call_context(example, role, asked):
            if prompt is None:
                tally.too_long[role] += 1
                continue
            prompts[target.sample.index] = prompt
            tally.given[role] += 1
            if role == example.teacher_role and slot < self.logging_settings.explained_prompts:
                tally.shown.setdefault(slot, (view, len(prompt)))
        return prompts

    def _call_context(
        self, example: Example, role: str, targets: Sequence[Target]
    ) -> Iterator[tuple[Target, View, Prompt | None]]:
        """Yield each target that the context gives a view, with its prompt, or None if the two do not fit the teacher.

        An overflow is no error, since a resumed run would draw the same samples and meet it again. Samples that are
        given the same view get one prompt, which their teacher then reads once.
        """
        context = self.method.views.contexts[role]
        family = self.models.families[role]
        context_length = (self.models.served.get(role) or family).context_length
        views = context.of_samples(example, example.views[role], tuple(target.sample for target in targets))
        with blame(f"{example.origin}: the prompt of the context {context.plugin.name}"):
            prompts = _encode_distinct(family, filter(None, views), example.origin)
        for target, view in zip(targets, views, strict=True):
            if view is None:
                continue
            prompt = prompts.get(view)
            if prompt is not None and len(prompt) + len(target.trajectory.ids) > context_length:
                prompt = None
            yield target, view, prompt


def _encode_distinct(family: Family, views: Iterable[View], origin: str) -> dict[View, Prompt]:
    """Encode each view once, but for those whose text alone is past the model's context.

    Feedback can be of any size, and a tokenizer aborts the process on a text that it has no memory for.
    """
    kept = [view for view in dict.fromkeys(views) if _text_length(family, view) <= family.context_length]
    prompts = encode_views([(family, view) for view in kept])
    return {view: replace(prompt, origin=origin) for view, prompt in zip(kept, prompts, strict=True)}


def _text_length(family: Family, view: View) -> int:
    without_media = replace(view, messages=with_slots(view.messages, images=0, videos=0))
    return prompt_length(family, without_media, sizes=())


def _with_summary(
    groups: list[Group], batch: PromptBatch, rollouts: Sequence[Rollout], tallies: Sequence[_Tally]
) -> Prompted:
    """Add up the ranks' tallies into metrics, and give the report the prompts that the contexts made."""
    shown_examples = list(batch.examples)
    shown_rollouts = list(rollouts)
    total = _Tally()
    for tally in tallies:
        total.asked += tally.asked
        total.given += tally.given
        total.too_long += tally.too_long
        for slot, (view, length) in tally.shown.items():
            shown_examples[slot] = replace(shown_examples[slot], teacher=view)
            shown_rollouts[slot] = replace(shown_rollouts[slot], teacher_tokens=length)
    metrics = {}
    for role, count in sorted(total.asked.items()):
        metrics[f"context/{role}"] = total.given[role] / count
        metrics[f"context/{role}/too_long"] = total.too_long[role] / count
        if total.too_long[role] and not total.given[role]:
            log.warning(
                f"In step {batch.step}, {role} scores no sample: every prompt of {role}.context is past its context "
                "length, or its server's --max-model-len."
            )
    return Prompted(groups, shown_examples, shown_rollouts, metrics)
