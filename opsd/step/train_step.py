"""One step. Every rank makes the same collective calls, whatever its share of the work."""

from dataclasses import dataclass

from opsd.reporting import TokenDetails
from opsd.setup.run import Components
from opsd.step.forward_passes import with_student_top_k
from opsd.step.generation import grade, sample
from opsd.step.loss_metrics import Scores, loss_metrics
from opsd.step.meter import StepMeter
from opsd.step.optimization import plan, score, update, update_teachers
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.rollout_metrics import batch_metrics
from opsd.step.server_gap import measure_gap
from opsd.step.teacher_prompts import add_teacher_prompts
from opsd.step.weighting import weigh
from opsd.types import Example, Rollout


@dataclass(frozen=True)
class StepOutput:
    """The same on every rank."""

    metrics: dict[str, float]
    examples: list[Example]
    rollouts: list[Rollout]  # one for each example
    details: TokenDetails | None  # on the steps that the report explains


def train_step(components: Components, step: int) -> StepOutput:
    """Each stage hands its result to those below it. Only `update` and `update_teachers` change a weight."""
    meter, reuse, updates = StepMeter(components), PrefillReuse(components), list[Scores]()

    with meter.phase("data"), components.world.interruptible():
        batch = components.loader.load(step)
    completions = sample(components, batch, reuse, meter)
    samples = grade(components, batch, completions, meter)
    gap = measure_gap(components, batch, samples, meter)
    prompted = add_teacher_prompts(components, batch, samples, meter)
    for mini_batch in weigh(components, batch, samples, prompted.groups, gap.importance, meter):
        micro_batches = plan(components, with_student_top_k(components, mini_batch, meter), reuse)
        scores = score(components, batch, micro_batches, reuse, meter, number=len(updates))
        updates.append(update(components, batch, scores, meter))
    update_teachers(components, step, meter)

    components.models.release_images()
    metrics = loss_metrics(components, step, updates) | batch_metrics(components, step, samples.rollouts)
    metrics |= prompted.metrics | gap.metrics
    details = TokenDetails.merged([each.details for each in updates])
    return StepOutput(metrics | meter.worst_rank(), prompted.examples, prompted.rollouts, details)
