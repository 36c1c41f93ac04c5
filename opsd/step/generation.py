"""The start of a step: from a batch of prompts to graded and routed samples."""

from dataclasses import replace

from opsd.config import Config
from opsd.models import read_replies, reference_ids
from opsd.objectives import route
from opsd.rollout import sample_seed
from opsd.setup.run import Components
from opsd.step.meter import StepMeter
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch
from opsd.step.rollout_metrics import cites_hint
from opsd.step.samples import StepSamples
from opsd.types import Completion, Grades, Rollout, Routed

Completions = dict[int, tuple[Completion, ...]]  # for this rank's examples, by their slot in the batch


def sample(components: Components, batch: PromptBatch, reuse: PrefillReuse, meter: StepMeter) -> Completions:
    config = components.config
    nothing: Completions = dict.fromkeys(batch.own, ())
    if not config.routing_at(batch.step).needs_samples:
        return nothing
    batch = replace(batch, own={slot: each for slot, each in batch.own.items() if slot not in batch.off_policy})
    prompts = [each.student for each in batch.own.values()]
    seeds = [_seeds(batch, slot, config) for slot in batch.own]
    with meter.phase("sample"):
        if serving := components.serving:
            serving.send_weights()
        # With vLLM, the student itself reads only the few prompts that a request cannot express.
        with components.student_at_own_pace(gathered=not serving), components.world.sampling():
            engine = serving.engine if serving else components.models.rollout_engine
            completions = engine.sample(prompts, seeds, config.rollout, None if serving else reuse.start(batch))
    return nothing | dict(zip(batch.own, completions, strict=True))


def grade(components: Components, batch: PromptBatch, completions: Completions, meter: StepMeter) -> StepSamples:
    """Grades and routes this rank's samples, and returns those of all ranks in the batch's order."""
    world = components.world
    # The ranks of a sequence group must train on the same tokens, so only the first of them grades.
    slots = completions if world.sequence_group.rank == 0 else ()
    with meter.phase("reward"), world.interruptible():
        own = {slot: _rollout(components, batch, slot, completions[slot]) for slot in slots}
    by_slot = {slot: rollout for shard in world.all_gather_dp(own) for slot, rollout in shard.items()}
    return StepSamples(components, batch.examples, [by_slot[slot] for slot in range(len(batch.examples))])


def _seeds(batch: PromptBatch, slot: int, config: Config) -> list[int]:
    identifier = batch.examples[slot].id
    repeat = sum(earlier.id == identifier for earlier in batch.examples[:slot])
    indices = range(config.rollout.samples_per_prompt)
    return [sample_seed(config.seed, batch.step, identifier, repeat, index) for index in indices]


def _rollout(components: Components, batch: PromptBatch, slot: int, samples: tuple[Completion, ...]) -> Rollout:
    encoded, method, family = batch.own[slot], components.method, components.base.family
    example, routing, grades = encoded.example, components.config.routing_at(batch.step), Grades([], {}, [])
    replies = read_replies(family, example.student, encoded.student, samples)
    if samples:
        grades = components.grader.grade(example, replies, batch.step, method.needs_correct, method.needs_rewards)
    is_off_policy = slot in batch.off_policy
    routed = Routed([], routing.on_replies, [], []) if is_off_policy else route(len(samples), grades, routing)
    prompt = "\n".join(message.text for message in example.student.messages)
    return Rollout(
        id=example.id,
        source=example.source,
        prompt_tokens=len(encoded.student),
        teacher_tokens=len(encoded.teacher),
        completions=samples,
        reference=reference_ids(family, example) if routed.reference else (),
        texts=list(replies.texts),
        cites_hint=[cites_hint(text, prompt) for text in replies.texts],
        grades=grades,
        routed=routed,
    )
