"""Puts each completion behind its teachers' prompts, and runs the contexts that wait for a group's samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from opsd.errors import UserError, blame
from opsd.models import encode_views
from opsd.plugins import Sample
from opsd.training.components import Components
from opsd.training.prompt_loader import PromptBatch
from opsd.training.step_meter import StepMeter
from opsd.training.step_samples import StepSamples, seed_plugins
from opsd.types import EncodedExample, Example, Group, Prompt, Rollout, Target, View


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
                    prompts[sample][role] = prompt
                    told.given[role] += 1
                    if role == each.example.teacher_role and slot < components.config.logging.explained_prompts:
                        told.shown.setdefault(slot, (view, len(prompt)))
            group = Group(each.example, each.student, each.teacher, (), others=each.others)
            groups.append(group.with_targets([Target(sample, own) for sample, own in prompts.items()]))
    return _with_summary(groups, batch, samples, world.all_gather_dp(told) if waiting else [])


def _from_context(
    components: Components, encoded: EncodedExample, role: str, samples: Sequence[Sample]
) -> Iterator[tuple[Sample, View, Prompt]]:
    """Samples that are given the same view get one prompt, which their teacher then reads once."""
    example, context = encoded.example, components.method.views.contexts[role]
    family = components.models.families[role]
    views = context.of_samples(example, example.views[role], tuple(samples))
    distinct = list(dict.fromkeys(filter(None, views)))
    with blame(f"{example.origin}: the prompt of the context {context.plugin.name}"):
        prompts = dict(zip(distinct, encode_views([(family, view) for view in distinct]), strict=True))
        for sample, view in zip(samples, views, strict=True):
            if view and len(prompts[view]) + len(sample.ids) > family.context_length:
                raise UserError(
                    f"its {len(prompts[view])} tokens and the sample's {len(sample.ids)} are past the {role}'s "
                    f"context length of {family.context_length}."
                )
    prompts = {view: replace(prompt, origin=example.origin) for view, prompt in prompts.items()}
    return ((sample, view, prompts[view]) for sample, view in zip(samples, views, strict=True) if view)


def _with_summary(groups: list[Group], batch: PromptBatch, samples: StepSamples, ranks: Sequence[_Told]) -> Prompted:
    examples, rollouts, whole = list(batch.examples), list(samples.rollouts), _Told()
    for told in ranks:
        whole.asked += told.asked
        whole.given += told.given
        for slot, (view, length) in told.shown.items():
            examples[slot] = replace(examples[slot], teacher=view)
            rollouts[slot] = replace(rollouts[slot], teacher_tokens=length)
    metrics = {f"context/{role}": whole.given[role] / count for role, count in sorted(whole.asked.items())}
    return Prompted(groups, examples, rollouts, metrics)
