"""One optimizer step. Every rank makes the same collective calls, whatever its share of the work."""

from dataclasses import dataclass

from opsd.reporting import TokenDetails
from opsd.training.components import Components
from opsd.training.generation import add_teacher_prompts, grade, sample
from opsd.training.optimization import plan, score, update
from opsd.training.prefill_reuse import PrefillReuse
from opsd.training.rollout_metrics import batch_metrics
from opsd.training.step_meter import StepMeter
from opsd.types import Example, Rollout


@dataclass(frozen=True)
class StepOutput:
    """The same on every rank."""

    metrics: dict[str, float]
    examples: list[Example]
    rollouts: list[Rollout]  # one for each example
    details: TokenDetails | None  # on the steps that the report explains


def train_step(components: Components, step: int) -> StepOutput:
    """Each stage hands its result to those below it. Only `update` changes a weight."""
    meter, reuse = StepMeter(components), PrefillReuse(components)

    with meter.phase("data"), components.world.interruptible():
        batch = components.loader.load(step)
    samples = sample(components, batch, reuse, meter)
    rollouts = grade(components, batch, samples, meter)
    groups = add_teacher_prompts(batch, rollouts)
    micro_batches = plan(components, groups, reuse)
    scores = score(components, batch, micro_batches, reuse, meter)
    optimizer_metrics = update(components, batch, scores, meter)

    components.models.release_images()
    metrics = scores.metrics | optimizer_metrics | batch_metrics(components, step, rollouts) | meter.worst_rank()
    return StepOutput(metrics, batch.examples, rollouts, scores.details)
