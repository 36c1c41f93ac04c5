"""The stage that updates the weights: it plans the micro-batches, accumulates their gradient, and steps."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from opsd.batching import micro_batches_needed, plan_micro_batches
from opsd.config import Config, TrainSettings
from opsd.distributed import Engine, World, learning_rate_at
from opsd.errors import UserError, blame
from opsd.method import Method
from opsd.models import Capabilities
from opsd.objectives import Guard, Loss, collate
from opsd.reporting import TokenDetails, is_explained_step
from opsd.step.loaded_models import Models
from opsd.step.loss_metrics import LossTotals, TokenSums, UpdateResult
from opsd.step.meter import StepMeter
from opsd.step.objective_weights import ObjectiveTrainer
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch
from opsd.teacher import EMA, score_batches
from opsd.types import Group, MicroBatch, Target


def plan_update(
    groups: Sequence[Group], prefill_reuse: PrefillReuse, student: Capabilities, settings: TrainSettings, world: World
) -> list[MicroBatch]:
    """Divide this rank's groups into the micro-batches of one update.

    Every rank must call this. All ranks get the same number of micro-batches, some of which may be empty, because each
    backward pass is a collective call. A micro-batch that reuses sampling's prefill comes first.
    """
    if not student.packs_samples:
        # One sample in each micro-batch, since ZeRO-3 needs the same number of forward passes on every rank.
        micro_batches: list[MicroBatch] = []
        for group in groups:
            for index in range(len(group.targets)):
                micro_batches.append([group.part([index])])
        count = max(1, *world.all_gather(len(micro_batches)))
        while len(micro_batches) < count:
            micro_batches.append([])
        return micro_batches

    prefilled, remaining_groups = prefill_reuse.split(groups)
    local_count = len(prefilled) + micro_batches_needed(remaining_groups, settings)
    count = max(1, *world.all_gather(local_count))
    return prefilled + plan_micro_batches(remaining_groups, settings, count - len(prefilled))


class _ErrorGuards(NamedTuple):
    """The context managers that raise one rank's error on all ranks, so that they can still save a checkpoint.

    A guard is itself a collective call, so it can surround only code that makes no other. Elsewhere it is a
    `nullcontext`.
    """

    teachers: Guard  # around the teachers' forward passes
    student: Guard  # around the student's forward and backward pass
    network: Guard  # around the backbone, within that forward pass
    loss: Guard  # around the loss, within that forward pass


@dataclass(frozen=True)
class Updater:
    """The stage of one step that runs its updates."""

    models: Models
    engine: Engine
    objective_weights: ObjectiveTrainer
    method: Method
    source_names: Sequence[str]  # of the training files and datasets
    config: Config
    world: World
    meter: StepMeter

    def update(
        self, batch: PromptBatch, micro_batches: list[MicroBatch], prefill_reuse: PrefillReuse, update_index: int
    ) -> UpdateResult:
        """Accumulate the gradient over the micro-batches, and take one optimizer step.

        Every rank must call this. `update_index` counts the updates within the step, from 0.

        Raises:
            UserError: If the loss or the gradient is not finite. The update is then not applied.
        """
        totals, details = self._accumulate_gradient(batch, micro_batches, prefill_reuse, update_index)
        _require_finite(totals.loss, "loss", batch)

        learning_rate = learning_rate_at(batch.step, batch.run_steps, self.config.train)
        with self.meter.phase("optimizer"):
            # The student's gradient and that of the objectives' parameters are clipped by their joint norm.
            objectives_grad_norm = self.objective_weights.reduce_gradients()
            _require_finite(objectives_grad_norm, "gradient", batch)
            grad_norm = self.engine.step(learning_rate, objectives_grad_norm)
            _require_finite(grad_norm, "gradient", batch)
            self.objective_weights.step(learning_rate, grad_norm)
        return UpdateResult(totals, details, len(micro_batches), grad_norm, learning_rate)

    def _accumulate_gradient(
        self, batch: PromptBatch, micro_batches: list[MicroBatch], prefill_reuse: PrefillReuse, update_index: int
    ) -> tuple[LossTotals, TokenDetails | None]:
        """Have the teachers score each micro-batch, then run the student's forward and backward pass on it.

        Returns:
            The sums of the losses and metrics over all ranks, and all ranks' per-token details if the report shows
            this update.
        """
        config = self.config
        world = self.world

        is_first_epoch = update_index < len(batch.mini_batches)
        is_reported = is_first_epoch and is_explained_step(batch.step, batch.run_steps, config.logging)
        explained_groups = config.logging.explained_prompts if is_reported else 0
        details = TokenDetails(explained_groups) if is_reported else None

        loss = Loss(self.method.terms, config, self.models.width, batch.step, self.models.fusion, explained_groups)
        token_sums = TokenSums(self.source_names)
        guards = self._error_guards(batch.step, is_first_update=update_index == 0)
        teacher_phase = partial(self.meter.phase, "teacher")
        all_teacher_outputs = score_batches(
            self.models.all_teachers, micro_batches, self._teachers_to_run, teacher_phase
        )
        self.method.seed_plugins(batch.step, f"update {update_index}", world.rank)

        for number, micro_batch in enumerate(micro_batches, start=1):
            with teacher_phase(), guards.teachers():
                teacher_outputs = next(all_teacher_outputs)
            with self.meter.phase("student"), guards.student():
                rank_tokens = world.sequence_group.local_token_slice
                packed, targets = collate(
                    micro_batch, loss.terms, teacher_outputs.of, rank_tokens, prefill_reuse.take()
                )
                is_last = number == len(micro_batches)
                stats = self.engine.accumulate(
                    is_last, packed=packed, targets=targets, loss=loss, guards=(guards.network, guards.loss)
                )
                del packed  # frees the reused prefill
                token_sums.add(stats, targets.origins)
                if details:
                    details.add(stats, targets.origins)

        if details:
            details = TokenDetails.merged(world.all_gather(details))
        return token_sums.sum_over_ranks(world), details

    def _error_guards(self, step: int, is_first_update: bool) -> _ErrorGuards:
        """Choose the context managers that share errors between ranks during an update, and that allow a stop.

        A request to stop may interrupt only the step's first update, since no weight has changed until that ends.
        """
        world = self.world

        @contextmanager
        def loss_guard() -> Iterator[None]:
            with world.sync_errors(), blame(f"In step {step}", ","):
                yield

        if world.size == 1:
            # `accelerate launch` gives a single process five seconds to stop, so a signal must cut its work short.
            model_guard = world.interruptible if is_first_update else world.sync_errors
            return _ErrorGuards(teachers=model_guard, student=model_guard, network=nullcontext, loss=loss_guard)

        network_makes_collective_calls = self.config.train.zero_stage == 3 or world.sequence_group.size > 1
        return _ErrorGuards(
            teachers=world.sampling if is_first_update and self.models.served else world.sync_errors,
            student=nullcontext,
            network=nullcontext if network_makes_collective_calls else world.sync_errors,
            loss=loss_guard,
        )

    def _teachers_to_run(self, group: Group, target: Target) -> Collection[str]:
        """Return the roles of the teachers that score a target before the student's forward pass.

        These are the teachers that its objectives are known to use. Any other runs on demand, if a plug-in asks for it.
        """
        terms = [self.method.terms[name] for name in target.weights]
        # The ranks of a sequence-parallel group call a plug-in on different tokens, so they could not agree on when to
        # run a teacher on demand.
        if self.world.sequence_group.size > 1 and any(term.is_plugin for term in terms):
            return group.teachers_of(target)
        return {role for term in terms for role in term.teachers}


def update_teachers(emas: Sequence[EMA], step: int, meter: StepMeter) -> None:
    """Move each EMA or live teacher towards the student's new weights, if its update is due at this step."""
    for ema in emas:
        if ema.is_due(step):
            with meter.phase("optimizer"):
                ema.update()


def _require_finite(value: float, name: str, batch: PromptBatch) -> None:
    """Raise a `UserError` that lists the step's rows if `value`, its loss or gradient norm, is NaN or infinite."""
    if math.isfinite(value):
        return
    row_ids = ", ".join(str(example.id) for example in batch.examples)
    raise UserError(
        f"The {name} of step {batch.step} is not finite, so it was not applied and the run stops. "
        "Check the models' weights, or lower train.learning_rate and start again in another output_dir. "
        f"The step's rows: {row_ids}."
    )
