"""One update: from weighted completions to micro-batches, their gradient, and new weights."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from opsd.batching import micro_batches_needed, plan_micro_batches
from opsd.distributed import learning_rate_at
from opsd.errors import UserError, blame
from opsd.objectives import Guard, Loss, collate
from opsd.plugins import Plugin
from opsd.reporting import TokenDetails, is_explained
from opsd.setup.run import Components
from opsd.step.loss_metrics import Scores, TokenSums
from opsd.step.meter import StepMeter
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import seed_plugins
from opsd.teacher import score_each
from opsd.types import Group, MicroBatch, Target


def plan(components: Components, groups: Sequence[Group], reuse: PrefillReuse) -> list[MicroBatch]:
    """Every rank gets the same number of micro-batches, since each backward pass makes collective calls."""
    settings = components.config.train
    if components.models.student.network.family.why_plain:
        # One sample each, since ZeRO-3 needs as many forwards on every rank.
        singles = [[group.part([index])] for group in groups for index in range(len(group.completions))]
        return singles + [[] for _ in range(max(1, *components.world.all_gather(len(singles))) - len(singles))]
    first, rest = reuse.split(groups)
    count = max(1, *components.world.all_gather(len(first) + micro_batches_needed(rest, settings)))
    return first + plan_micro_batches(rest, settings, count - len(first))


def score(
    components: Components,
    batch: PromptBatch,
    micro_batches: list[MicroBatch],
    reuse: PrefillReuse,
    meter: StepMeter,
    number: int,
) -> Scores:
    """The teachers score each micro-batch, and the student adds to the gradient of the step's update `number`."""
    config, world, models = components.config, components.world, components.models
    explained = number < len(batch.mini_batches) and is_explained(batch.step, components.order.steps, config.logging)
    details = TokenDetails.of(batch.examples[: config.logging.explained_prompts]) if explained else None
    loss = Loss(components.method.terms, config, models.width, batch.step, explained)
    sums, wanted = TokenSums(components.data.train.names), partial(_teachers_of, components)
    passes = score_each(models.all_teachers, micro_batches, wanted, partial(meter.phase, "teacher"))
    seed_plugins(components, batch.step, f"update {number}", world.rank)
    of_teachers, of_student, guards = _guards(components, batch.step, is_first=number == 0)

    for count, micro_batch in enumerate(micro_batches, start=1):
        with meter.phase("teacher"), of_teachers():
            states = next(passes)
        with meter.phase("student"), of_student():
            packed, targets = collate(micro_batch, loss.terms, states.of, world.sequence_group.own_tokens, reuse.take())
            last = count == len(micro_batches)
            stats = components.engine.accumulate(last, packed=packed, targets=targets, loss=loss, guards=guards)
            del packed  # it holds the prefill
            sums.add(stats, targets.origins)
            if details:
                details.add(stats, targets.origins)
    details = TokenDetails.merged(world.all_gather(details)) if details else None
    return Scores(*sums.over_ranks(world), details, len(micro_batches))


def update(components: Components, batch: PromptBatch, scores: Scores, meter: StepMeter) -> Scores:
    """Steps the optimizer, and adds the gradient's norm. A loss or a gradient that is not finite ends the run."""
    _require_finite(scores.loss, "loss", batch)
    with meter.phase("optimizer"):
        grad_norm = components.engine.step(
            learning_rate_at(batch.step, components.order.steps, components.config.train)
        )
    _require_finite(grad_norm, "gradient", batch)
    return replace(scores, grad_norm=grad_norm)


def update_teachers(components: Components, step: int, meter: StepMeter) -> None:
    if due := [ema for ema in components.models.emas if ema.is_due(step)]:
        with meter.phase("optimizer"):
            for ema in due:
                ema.update()


def _guards(components: Components, step: int, is_first: bool) -> tuple[Guard, Guard, tuple[Guard, Guard]]:
    """Around the teachers' passes, the student's, and that one's network and loss.

    They lie wherever no rank can be inside a collective call, so that all hear of a failure and can still save.
    """
    world = components.world

    @contextmanager
    def of_loss() -> Iterator[None]:
        with world.sync_errors(), blame(f"In step {step}", ","):
            yield

    if world.size == 1:
        # `accelerate launch` gives a single process five seconds to stop, so a signal must cut its passes short.
        whole = world.interruptible if is_first else world.sync_errors
        return whole, whole, (nullcontext, of_loss)
    communicates = components.config.train.zero_stage == 3 or world.sequence_group.size > 1
    of_teachers = world.sampling if is_first and components.models.served else world.sync_errors
    return of_teachers, nullcontext, (nullcontext if communicates else world.sync_errors, of_loss)


def _teachers_of(components: Components, target: Target) -> Collection[str]:
    """Those whose pass runs ahead of the student's."""
    terms = [components.method.terms[name] for name in target.weights]
    # A sequence group's ranks call a plug-in on different tokens, so they could not agree on a late pass.
    if components.world.sequence_group.size > 1 and any(isinstance(term.function, Plugin) for term in terms):
        return target.teachers
    return {role for term in terms for role in term.teachers}


def _require_finite(value: float, name: str, batch: PromptBatch) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"The {name} of step {batch.step} is not finite, so it was not applied and the run stops. "
            "Check the models' weights, or lower train.learning_rate and start again in another output_dir. "
            f"The step's rows: {', '.join(str(example.id) for example in batch.examples)}."
        )
