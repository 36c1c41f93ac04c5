"""The first half of a step: from a batch of prompts to the weighted completions that are trained on."""

from collections import Counter
from collections.abc import Sequence

from opsd.config import Config
from opsd.models import read_replies, reference_ids
from opsd.objectives import per_token, route
from opsd.rollout import sample_seed
from opsd.training.components import Components
from opsd.training.prefill_reuse import PrefillReuse
from opsd.training.prompt_loader import PromptBatch
from opsd.training.rollout_metrics import cites_hint
from opsd.training.step_meter import StepMeter
from opsd.types import Completion, EncodedExample, Group, Rollout

Samples = dict[int, tuple[Completion, ...]]  # for this rank's examples, by their slot in the batch


def sample(components: Components, batch: PromptBatch, reuse: PrefillReuse, meter: StepMeter) -> Samples:
    config = components.config
    if not config.loss.routing.needs_samples:
        return dict.fromkeys(batch.own, ())
    prompts = [each.student for each in batch.own.values()]
    seeds = [_seeds(batch, slot, config) for slot in batch.own]
    with meter.phase("sample"), components.engine.gathered_parameters(), components.world.sampling():
        completions = components.models.rollout_engine.sample(prompts, seeds, config.rollout, reuse.start(batch))
    return dict(zip(batch.own, completions, strict=True))


def grade(components: Components, batch: PromptBatch, samples: Samples, meter: StepMeter) -> list[Rollout]:
    """Grades and routes this rank's samples, and returns all ranks' rollouts in the batch's order."""
    world = components.world
    # The ranks of a sequence group must train on the same tokens, so only the first of them grades.
    slots = samples if world.sequence_group.rank == 0 else ()
    with meter.phase("reward"), world.interruptible():
        own = {slot: _rollout(components, batch.step, batch.own[slot], samples[slot]) for slot in slots}
    by_slot = {slot: rollout for shard in world.all_gather_dp(own) for slot, rollout in shard.items()}
    return [by_slot[slot] for slot in range(len(batch.examples))]


def add_teacher_prompts(batch: PromptBatch, rollouts: Sequence[Rollout]) -> list[Group]:
    """Puts this rank's routed completions behind both prompts. A group with nothing to train on is left out.

    A teacher's prompt depends on its row alone, so the loader has already encoded it beside the student's.
    """
    tokens = sum((rollout.routed.tokens for rollout in rollouts), Counter[str]())
    return [
        Group(each.example, each.student, each.teacher, routed.completions, per_token(routed.weights, tokens))
        for slot, each in batch.own.items()
        if (routed := rollouts[slot].routed).completions
    ]


def _seeds(batch: PromptBatch, slot: int, config: Config) -> list[int]:
    identifier = batch.examples[slot].id
    repeat = sum(earlier.id == identifier for earlier in batch.examples[:slot])
    indices = range(config.rollout.samples_per_prompt)
    return [sample_seed(config.seed, batch.step, identifier, repeat, index) for index in indices]


def _rollout(components: Components, step: int, encoded: EncodedExample, samples: tuple[Completion, ...]) -> Rollout:
    routing, family, example = components.config.loss.routing, components.base.family, encoded.example
    replies = read_replies(family, example.student, encoded.student, samples)
    grades = components.grader.grade(example, replies, step, routing.depends_on_outcome, routing.needs_rewards)
    reference = reference_ids(family, example) if "sft" in routing.objectives else ()
    routed = route(samples, grades, reference, routing)
    prompt = "\n".join(message.text for message in example.student.messages)
    return Rollout(
        id=example.id,
        source=example.source,
        prompt_tokens=len(encoded.student),
        teacher_tokens=len(encoded.teacher),
        completions=samples,
        reference=reference if "sft" in routed.tokens else (),
        texts=list(replies.texts),
        cites_hint=[cites_hint(text, prompt) for text in replies.texts],
        grades=grades,
        routed=routed,
    )
