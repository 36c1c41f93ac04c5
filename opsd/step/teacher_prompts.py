"""Puts each completion behind its teachers' prompts, and runs the contexts that wait for a group's samples."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from opsd.data import with_slots
from opsd.errors import blame
from opsd.models import Family, encode_views, prompt_length
from opsd.plugins import Sample
from opsd.setup.run import Components
from opsd.step.meter import StepMeter
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import StepSamples, seed_plugins
from opsd.types import EncodedExample, Example, Group, Prompt, Rollout, Target, View

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompted:
    groups: list[Group]  # this rank's
    examples: list[Example]  # all ranks', as the report shows them
    rollouts: list[Rollout]
    metrics: dict[str, float]


@dataclass
class _Told:
    """What contexts did on one rank."""

    asked: Counter[str] = field(default_factory=Counter)  # samples, by role
    given: Counter[str] = field(default_factory=Counter)  # those that got a prompt
    too_long: Counter[str] = field(default_factory=Counter)  # those whose prompt did not fit its teacher
    shown: dict[int, tuple[View, int]] = field(default_factory=dict)  # by slot, its teacher's first prompt and length


def add_teacher_prompts(components: Components, batch: PromptBatch, samples: StepSamples, meter: StepMeter) -> Prompted:
    """A prompt that depends on its row alone was encoded by the loader, beside the student's."""
    world, waiting, told, groups = components.world, components.method.views.after_sampling, _Told(), []
    with meter.phase("data"), world.interruptible():
        for slot, each in batch.own.items():
            ready = {role: prompt for role, prompt in each.teachers.items() if role not in waiting}
            prompts = {sample: dict(ready) for sample in samples.groups[slot]}
            asked = [sample for sample in prompts if not sample.is_reference or slot in batch.off_policy]
            for role in (role for role in each.teachers if role in waiting and asked):
                seed_plugins(components, batch.step, role, slot)
                told.asked[role] += len(asked)
                for sample, view, prompt in _from_context(components, each, role, asked):
                    if prompt is None:
                        told.too_long[role] += 1
                        continue
                    prompts[sample][role] = prompt
                    told.given[role] += 1
                    if role == each.example.teacher_role and slot < components.config.logging.explained_prompts:
                        told.shown.setdefault(slot, (view, len(prompt)))
            group = Group(each.example, each.student, each.teacher, (), others=each.others)
            groups.append(group.with_targets([Target(sample, own) for sample, own in prompts.items()]))
    return _with_summary(groups, batch, samples, world.all_gather_dp(told) if waiting else [])


def _from_context(
    components: Components, encoded: EncodedExample, role: str, samples: Sequence[Sample]
) -> Iterator[tuple[Sample, View, Prompt | None]]:
    """Yield each sample that the context gives a view, with its prompt, or with None if the two do not fit the teacher.

    An overflow is no error, since a resumed run would draw the same samples and meet it again. Samples that are given
    the same view get one prompt, which their teacher then reads once.
    """
    example = encoded.example
    context = components.method.views.contexts[role]
    family = components.models.families[role]
    served_teacher = components.models.served.get(role)
    context_length = (served_teacher or family).context_length
    views = context.of_samples(example, example.views[role], tuple(samples))
    with blame(f"{example.origin}: the prompt of the context {context.plugin.name}"):
        prompts = _encode_distinct(family, filter(None, views), example.origin)
    for sample, view in zip(samples, views, strict=True):
        if view is None:
            continue
        prompt = prompts.get(view)
        if prompt is not None and len(prompt) + len(sample.ids) > context_length:
            prompt = None
        yield sample, view, prompt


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


def _with_summary(groups: list[Group], batch: PromptBatch, samples: StepSamples, ranks: Sequence[_Told]) -> Prompted:
    examples, rollouts, whole = list(batch.examples), list(samples.rollouts), _Told()
    for told in ranks:
        whole.asked += told.asked
        whole.given += told.given
        whole.too_long += told.too_long
        for slot, (view, length) in told.shown.items():
            examples[slot] = replace(examples[slot], teacher=view)
            rollouts[slot] = replace(rollouts[slot], teacher_tokens=length)
    metrics = {}
    for role, count in sorted(whole.asked.items()):
        metrics[f"context/{role}"] = whole.given[role] / count
        metrics[f"context/{role}/too_long"] = whole.too_long[role] / count
        if whole.too_long[role] and not whole.given[role]:
            log.warning(
                f"In step {batch.step}, {role} scores no sample: every prompt of {role}.context is past its context "
                "length, or its server's --max-model-len."
            )
    return Prompted(groups, examples, rollouts, metrics)
