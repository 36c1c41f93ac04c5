"""The second half of a step: from weighted completions to micro-batches, their gradient, and new weights."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import repeat

from torch import Tensor

from opsd.batching import micro_batches_needed, plan_micro_batches
from opsd.distributed import learning_rate_at
from opsd.errors import UserError
from opsd.objectives import collate, for_teacher
from opsd.reporting import TokenDetails, is_explained
from opsd.training.components import Components
from opsd.training.loss_metrics import TokenSums
from opsd.training.prefill_reuse import PrefillReuse
from opsd.training.prompt_loader import PromptBatch
from opsd.training.step_meter import StepMeter
from opsd.types import Group, MicroBatch


@dataclass(frozen=True)
class Scores:
    """What the loss measured, over all ranks."""

    metrics: dict[str, float]
    details: TokenDetails | None  # on the steps that the report explains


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
    components: Components, batch: PromptBatch, micro_batches: list[MicroBatch], reuse: PrefillReuse, meter: StepMeter
) -> Scores:
    """The teacher scores each micro-batch, and the student's forward and backward add to the step's gradient."""
    config, world, teacher = components.config, components.world, components.models.teacher
    explained = is_explained(batch.step, components.order.steps, config.logging)
    details = TokenDetails.of(batch.examples[: config.logging.explained_prompts]) if explained else None
    sums = TokenSums(components.data.train.names)

    def forward_backward(micro_batch: MicroBatch, teacher_hidden: Tensor | None, last: bool) -> None:
        packed, targets, origins = collate(micro_batch, batch.step, config, reuse.take())
        stats = components.engine.accumulate(
            last,
            packed=packed,
            targets=replace(targets, explained=explained),
            teacher_hidden=teacher_hidden,
            teacher_head=teacher.head if teacher else None,
        )
        if own := origins[world.sequence_group.own_tokens]:
            sums.add(stats, own)
            if details:
                details.add(stats, own)

    teacher_states = teacher.score_each([for_teacher(each) for each in micro_batches]) if teacher else repeat(None)
    # `accelerate launch` gives a single process five seconds to stop, so a signal must cut its backward pass short.
    with world.stop.interrupting() if world.size == 1 else nullcontext():
        for number, micro_batch in enumerate(micro_batches, start=1):
            with meter.phase("teacher"):
                teacher_hidden = next(teacher_states)
            with meter.phase("student"):
                forward_backward(micro_batch, teacher_hidden, last=number == len(micro_batches))
    metrics = sums.metrics(world, config.loss.routing) | {"micro_batches": len(micro_batches)}
    return Scores(metrics, TokenDetails.merged(world.all_gather(details)) if details else None)


def update(components: Components, batch: PromptBatch, scores: Scores, meter: StepMeter) -> dict[str, float]:
    """Steps the optimizer and then an EMA teacher. A loss or a gradient that is not finite ends the run instead."""
    engine, teacher = components.engine, components.models.teacher
    _require_finite(scores.metrics["loss"], "loss", batch)
    learning_rate = learning_rate_at(batch.step, components.order.steps, components.config.train)
    with meter.phase("optimizer"):
        grad_norm = engine.step(learning_rate)
        _require_finite(grad_norm, "gradient", batch)
        if teacher and teacher.ema:
            with engine.gathered_parameters():
                teacher.ema.update()
    return {"grad_norm": grad_norm, "learning_rate": learning_rate}


def _require_finite(value: float, name: str, batch: PromptBatch) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"The {name} of step {batch.step} is not finite, so it was not applied and the run stops. "
            "Check both models' weights, or lower train.learning_rate and start again in another output_dir. "
            f"The step's rows: {', '.join(str(example.id) for example in batch.examples)}."
        )
