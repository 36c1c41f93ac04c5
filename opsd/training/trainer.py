"""The training loop: steps, and the callbacks, saving and evaluation between them."""

import logging
import time
from pathlib import Path
from typing import Any

from opsd.checkpoints import RunIdentity, write_final_modules
from opsd.distributed import explain_memory
from opsd.errors import SharedError, UserError
from opsd.identity import write_identity
from opsd.plugins import Event
from opsd.reporting import (
    build_samples_record,
    flush_records,
    read_metrics,
    rollout_records,
    start_loggers,
    stored_verdicts,
)
from opsd.resuming import rewind_folder
from opsd.scores import HeldOutScores, is_evaluation
from opsd.setup import Run, require_lead
from opsd.signals import Stopped
from opsd.step import StepOutput, train_step
from opsd.training.callbacks import Callbacks
from opsd.training.final_model import write_final_model
from opsd.training.held_out import evaluate_held_out, measure_drift
from opsd.training.optimizer_snapshot import OptimizerSnapshot

log = logging.getLogger(__name__)


class Trainer:
    """The training loop, which continues a run from its starting step until it ends or is asked to stop.

    Every rank creates one and makes the same calls. Creating it rewinds the run folder to the starting step.
    """

    def __init__(self, run: Run) -> None:
        pipeline = run.pipeline
        start = run.start
        self._run = run
        self._pipeline = pipeline
        self._config = pipeline.config
        self._world = pipeline.world
        self._checkpoints = run.checkpoints
        self._folder = Path(self._config.output_dir)
        self._steps = run.order.steps
        self._step = start.step  # the last one that is complete
        self._snapshot = OptimizerSnapshot(pipeline.engine, pipeline.method.terms, self._config)
        self._evaluations = {line["step"]: line for line in start.history if is_evaluation(line)}
        retained = pipeline.data.retained
        self._drift_meter = pipeline.models.drift_meter(retained, self._config, self._world) if retained else None
        self._should_stop = False  # whether a callback has asked for the run to end
        self._callbacks = Callbacks((), ())

        self._world.run_on_main(lambda: rewind_folder(self._config, start))
        with self._world.sync_errors():
            if self._world.is_main:
                loggers = start_loggers(run.stated, self._steps, start.wandb_id, start.history, pipeline.data.skipped)
                self._callbacks = Callbacks(run.callbacks, loggers)
        self._record_identity()

    @property
    def _scores(self) -> HeldOutScores:
        """The held-out scores of all evaluations so far, including those of earlier jobs."""
        return HeldOutScores.of(self._evaluations.values())

    def train(self) -> None:
        """Train to the end of the run, and write the final model.

        Raises:
            Stopped: If a signal asked the job to stop. The last completed step is saved first.
            UserError: If a step, a callback or an evaluation fails. The last completed step is saved if possible.
        """
        # The timeout starts only here, since at start-up the ranks wait for each other's downloads and checks.
        seconds = self._config.train.rank_timeout + self._config.longest_wait
        self._world.set_timeout(seconds, self._pipeline.engine.process_group)
        stop = None
        finished = False
        try:
            self._loop()
            finished = True
        except Stopped as request:
            stop = request
            if self._step:
                checkpoint = self._save()
                outcome = f"Saved {checkpoint}; the same command resumes"
            else:
                outcome = "Nothing was trained yet"
            log.info(f"Stopped by {stop.signal.name} after step {self._step}. {outcome}.")
        except SharedError as error:
            how_to_resume = self._save_before_failing()
            raise UserError(f"{error}{how_to_resume}") from None
        finally:
            self._notify_train_end(finished)
        if stop:
            self._world.barrier()  # a launcher ends the other ranks as soon as one has left
            raise stop

    def _loop(self) -> None:
        """Run the remaining steps, saving and evaluating between them, and then write the final model."""
        self._should_stop = self._world.run_on_main(self._restore_callbacks)
        self._after_step()
        while self._step < self._steps and not self._stop_early_if_due():
            with self._pipeline.objective_weights.rollback_on_error():
                output = train_step(self._pipeline, self._step + 1)
            self._step += 1
            self._snapshot.take()
            self._log_step(output)
            self._after_step()
        self._write_final()

    def _after_step(self) -> None:
        """Save and evaluate if either is due, and raise `Stopped` if a signal has asked the job to stop.

        A resumed job repeats this call for the step that it starts from, so whatever is already done is skipped.
        """
        step = self._step
        settings = self._config.train
        is_last = step == self._steps or self._should_stop
        may_save = step > 0 and bool(settings.save_every)
        if may_save and (is_last or _is_due(step, settings.save_every)):
            self._save()
        self._world.stop_if_asked()

        # A fork that has no scores of its parent needs one of its own start, to compare the later ones with.
        is_first = step == 0 or (step == self._run.start.fork_step and not self._evaluations)
        can_evaluate = self._pipeline.data.held_out or self._drift_meter
        if not (can_evaluate and (is_first or is_last or _is_due(step, settings.eval_every))):
            return
        if step not in self._evaluations:
            self._evaluate()
        if may_save and settings.keep_best:
            best_step = self._scores.best_step([*self._checkpoints.saved(), step])
            if best_step == step:
                self._save()

    def _stop_early_if_due(self) -> bool:
        """Return whether the run ends early, because a callback asked for that or `train.patience` has run out.

        If so, log the reason, and save the current step unless saving is turned off.
        """
        settings = self._config.train
        scores = self._scores
        best = scores.best_step(scores.by_step) or 0
        counted_from = max(best, self._run.start.patience_from)
        evaluations_without_gain = sum(step > counted_from for step in scores.by_step)
        if self._should_stop:
            log.info(f"Stopping early: a callback has asked for that at step {self._step}.")
        elif settings.patience and evaluations_without_gain >= settings.patience:
            log.info(f"Stopping early: {settings.patience} evaluation(s) have not beaten that of step {best}.")
        else:
            return False
        if self._step and settings.save_every:
            self._save()
        return True

    def _event(self, **fields: Any) -> Event:
        """Build a callback's event for the current step, with further `fields` of `Event`."""
        return Event(self._step, self._steps, self._folder, **fields)

    def _notify(self, hook: str, **fields: Any) -> None:
        """Call `hook` on the main rank's callbacks and loggers, and let every rank know whether the run should end."""
        self._should_stop = self._world.run_on_main(lambda: self._callbacks.notify(hook, self._event(**fields)))

    def _restore_callbacks(self) -> bool:
        """Restore the callbacks' state from the starting checkpoint, and return whether one wants the run to end."""
        start = self._run.start
        evaluation = None
        for line in start.history:
            if line["step"] == self._step and is_evaluation(line):
                metrics = {name: value for name, value in line.items() if name != "step"}
                verdicts = stored_verdicts(self._folder, self._step) if self._config.callbacks else ()
                evaluation = self._event(metrics=metrics, verdicts=verdicts)
        if not start.checkpoint:
            return False
        save_event = self._event(checkpoint=start.checkpoint)
        return self._callbacks.restore(save_event, evaluation, start.is_extended_or_forked)

    def _notify_train_end(self, finished: bool) -> None:
        """Call the `on_train_end` hooks. If the job is ending unfinished, a hook's failure is only a warning."""
        try:
            self._callbacks.notify("on_train_end", self._event(finished=finished))
        except UserError as error:
            if finished:
                raise
            log.warning(error)  # it must not hide why the job is ending

    def _log_step(self, output: StepOutput) -> None:
        """Pass a step's metrics and samples to the `on_step_end` hooks, with per-token details if the step has them."""
        config = self._config
        explanation = None
        try:
            with self._world.sync_errors():
                if output.details and self._world.is_main:
                    explained_examples = output.examples[: config.logging.explained_prompts]
                    tokenizer = self._run.base.tokenizer
                    explanation = build_samples_record(
                        self._step, explained_examples, output.rollouts, output.details, tokenizer
                    )
        finally:
            # If an image has become unreadable since the step, the step is still saved, so it must be logged too.
            rollouts = list(rollout_records(self._step, output.rollouts, config))
            self._notify("on_step_end", metrics=output.metrics, rollouts=rollouts, explanation=explanation)

    def _evaluate(self) -> None:
        """Score the student on the held-out questions, measure its drift, and pass the results to the callbacks.

        At step 0 the teachers answer too, and `train.min_teacher_lead` is checked.
        """
        start = time.perf_counter()
        result = evaluate_held_out(self._pipeline, with_teachers=self._step == 0)
        drift = measure_drift(self._drift_meter, self._pipeline) if self._drift_meter else {}
        metrics = result.metrics | drift | {"time/eval": time.perf_counter() - start}
        self._evaluations[self._step] = {"step": self._step, **metrics}
        self._notify("on_evaluate", metrics=metrics, verdicts=result.verdicts)
        if self._step == 0:
            self._world.run_on_main(
                lambda: require_lead(self._config, result.paired_student_replies, result.teacher_replies)
            )

    def _record_identity(self) -> RunIdentity:
        """Write identity.json, the record of this job's settings and inputs, and return that record on every rank."""

        def record() -> RunIdentity:
            identity = self._run.identity()
            write_identity(self._folder, identity)
            return identity

        return self._world.run_on_main(record)

    def _save(self, notify: bool = True) -> Path:
        """Save a checkpoint of the current step unless one exists, delete old ones, and return its folder.

        With `notify`, a new checkpoint is announced to the `on_save` hooks.
        """
        folder = self._checkpoints.saved().get(self._step)
        is_new = folder is None
        if folder is None:
            self._world.run_on_main(lambda: flush_records(self._folder))
            with explain_memory("save", self._config):
                rows_drawn = self._run.order.drawn_by(self._step)
                identity = self._record_identity()
                folder = self._checkpoints.save(self._step, rows_drawn, identity, self._main_rank_files())
        self._checkpoints.prune(self._scores)
        if is_new and notify:
            self._notify("on_save", checkpoint=folder)
        return folder

    def _main_rank_files(self) -> dict[str, bytes]:
        """Return the checkpoint files that only the main rank has: the state of callbacks and of objective modules."""
        files = self._callbacks.files()
        objective_weights = self._pipeline.objective_weights
        if self._world.is_main and objective_weights.modules.by_objective:
            files |= objective_weights.files()
        return files

    def _save_before_failing(self) -> str:
        """Try to save the last completed step after an error, and return text for the error on how to resume.

        A step that has no line in metrics.jsonl is not saved, since a resumed run's metrics would have a gap.
        """
        step = self._step
        is_logged = self._world.run_on_main(lambda: any(line["step"] == step for line in read_metrics(self._folder)))
        if not (step and is_logged):
            return ""
        if step not in self._checkpoints.saved() and not self._snapshot.restore():
            last_saved_step = max(self._checkpoints.saved(), default=0)
            return (
                f"\nStep {step + 1} had already changed the weights, so step {step} cannot be saved. Mend "
                f"the cause, and the same command goes on after step {last_saved_step}."
            )
        try:
            checkpoint = self._save(notify=False)
        except UserError as error:
            return f"\nStep {step} could not be saved. {error}"
        return (
            f"\nStep {step} is saved in {checkpoint}. Mend the cause, and the same command "
            "resumes. If a row's file is at fault, data.skip_bad_rows goes on without the row."
        )

    def _write_final(self) -> None:
        """Write the objectives' trained modules, and last of all `final/`, which marks the run as finished."""
        if outcome := self._scores.describe_best(self._checkpoints.saved()):
            log.info(outcome)
        identity = self._record_identity()
        self._pipeline.objective_weights.share_buffers()
        with explain_memory("save", self._config), self._world.sync_errors():
            if self._world.is_main:
                flush_records(self._folder)
                write_final_modules(self._pipeline.method.modules, self._folder)
                write_final_model(self._run, identity)


def _is_due(step: int, every: int) -> bool:
    """Return whether `step` is a multiple of `every`. An interval of 0 means never."""
    return every > 0 and step % every == 0
