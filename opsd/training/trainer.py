"""The training loop: steps, and the logging, saving and evaluation between them."""

import logging
import time
from pathlib import Path

import numpy as np

from opsd.checkpoints import best_step, write_model
from opsd.distributed import explain_memory
from opsd.errors import SharedError, UserError
from opsd.evaluation import Evaluator, Side
from opsd.reporting import RunLog, accuracies_in, describe_step, read_metrics
from opsd.rollout import RolloutEngine
from opsd.signals import Stopped
from opsd.training.components import Components
from opsd.training.resume import rewind_folder
from opsd.training.step import StepOutput, train_step

log = logging.getLogger(__name__)


class Trainer:
    """Takes a run from where the last job left it, to its end or to a request to stop."""

    def __init__(self, components: Components) -> None:
        self._components, self._config, self._world = components, components.config, components.world
        self._checkpoints, self._steps, start = components.checkpoints, components.order.steps, components.start
        self._step = start.step  # the last one that is complete
        self._accuracies = accuracies_in(start.history)
        self._run_log: RunLog | None = None  # on the main rank only
        self._world.run_on_main(lambda: rewind_folder(self._config, start))
        with self._world.sync_errors():
            if self._world.is_main:
                self._run_log = RunLog(self._config, self._steps, start.wandb_id, start.history)
                self._run_log.record_skipped(components.data.skipped)

    def train(self) -> None:
        # Not before now: at start-up, ranks wait for each other's downloads and checks.
        self._world.set_timeout(self._config.train.rank_timeout, self._components.engine.process_group)
        stop, finished = None, False
        try:
            self._loop()
            finished = True
        except Stopped as request:
            stop = request
            kept = f"Saved {self._save()}; the same command resumes" if self._step else "Nothing was trained yet"
            log.info(f"Stopped by {stop.signal.name} after step {self._step}. {kept}.")
        except SharedError as error:
            raise UserError(f"{error}{self._save_before_failing()}") from None
        finally:
            if self._run_log:
                self._run_log.close(failed=not finished)
        if stop:
            self._world.barrier()  # a launcher ends the other ranks as soon as one has left
            raise stop

    def _loop(self) -> None:
        self._after_step()
        while self._step < self._steps and not self._stops_early():
            output = train_step(self._components, self._step + 1)
            self._step += 1
            with self._world.sync_errors():
                if self._run_log:
                    self._record(self._run_log, output)
            self._after_step()
        self._write_final()

    def _after_step(self) -> None:
        """A resumed job calls this again for its checkpoint's step, so it skips what is already done."""
        step, settings, last = self._step, self._config.train, self._step == self._steps
        if step and settings.save_every and (last or _is_due(step, settings.save_every)):
            self._save()
        self._world.stop_if_asked()
        if self._components.data.held_out and (step == 0 or last or _is_due(step, settings.eval_every)):
            if step not in self._accuracies:
                self._evaluate()
            keeps_best = step and settings.save_every and settings.keep_best
            if keeps_best and best_step([*self._checkpoints.saved(), step], self._accuracies) == step:
                self._save()

    def _stops_early(self) -> bool:
        settings, accuracies = self._config.train, self._accuracies
        best = best_step(sorted(accuracies), accuracies) or 0
        if not settings.patience or sum(step > best for step in accuracies) < settings.patience:
            return False
        log.info(f"Stopping early: {settings.patience} evaluation(s) have not beaten that of step {best}.")
        if settings.save_every:
            self._save()
        return True

    def _record(self, run_log: RunLog, output: StepOutput) -> None:
        components, settings, step = self._components, self._config.logging, self._step
        rollouts = output.rollouts if _is_due(step, settings.rollouts_every) else []
        samples = None
        try:
            if output.details:
                shown, tokenizer = output.examples[: settings.explained_prompts], components.base.tokenizer
                has_teacher = components.models.teacher is not None
                samples = describe_step(step, shown, output.rollouts, output.details, tokenizer, has_teacher)
        finally:  # if an image has gone bad since it was trained on, the step will still be saved, and needs its line
            run_log.record_step(step, output.metrics, rollouts, samples)

    def _evaluate(self) -> None:
        """The teacher is measured once, at step 0."""
        components, models, start = self._components, self._components.models, time.perf_counter()
        with explain_memory("sample", self._config):
            with components.engine.gathered_parameters():
                metrics = _accuracies(components, models.rollout_engine, "student", "eval/accuracy")
            if self._step == 0 and models.teacher_rollout_engine:
                metrics |= _accuracies(components, models.teacher_rollout_engine, "teacher", "eval/teacher_accuracy")
        self._accuracies[self._step] = metrics["eval/accuracy"]
        with self._world.sync_errors():
            if self._run_log:
                self._run_log.record_evaluation(self._step, metrics | {"time/eval": time.perf_counter() - start})

    def _save(self) -> Path:
        if (folder := self._checkpoints.saved().get(self._step)) is None:
            with self._world.sync_errors():
                if self._run_log:
                    self._run_log.flush()
            with explain_memory("optimizer", self._config):
                folder = self._checkpoints.save(self._step, self._components.order.drawn_by(self._step))
        self._checkpoints.prune(self._accuracies)
        return folder

    def _save_before_failing(self) -> str:
        """Returns what to add to the error. A step without its line is not saved: the metrics would have a gap."""
        folder = Path(self._config.output_dir)
        logged = self._world.run_on_main(lambda: any(line["step"] == self._step for line in read_metrics(folder)))
        if not (self._step and logged):
            return ""
        try:
            return (
                f"\nStep {self._step} is saved in {self._save()}. Mend the cause, and the same command resumes. "
                "If a row's file is at fault, data.skip_bad_rows goes on without the row."
            )
        except UserError as error:
            return f"\nStep {self._step} could not be saved. {error}"

    def _write_final(self) -> None:
        """Last of all, since final/ marks the run as finished."""
        components, lora, saved = self._components, self._config.student.lora, self._checkpoints.saved()
        if (best := best_step(saved, self._accuracies)) is not None:
            log.info(f"The best checkpoint, at {self._accuracies[best]:.1%}, is {saved[best]}")
        with explain_memory("load", self._config), components.engine.gathered_parameters(), self._world.sync_errors():
            if self._run_log:
                self._run_log.flush()
                folder = Path(self._config.output_dir, "final")
                write_model(components.models.exported, components.base, folder, merge_lora=bool(lora and lora.merge))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _accuracies(components: Components, engine: RolloutEngine, side: Side, name: str) -> dict[str, float]:
    """Over all held-out examples, and for each source."""
    split, evaluator = components.data.held_out, Evaluator(components.grader, components.config, components.world)
    scores = np.array([reply.score for reply in evaluator.replies(engine, side, split.at_sharpest, len(split))])
    metrics = {name: float(scores.mean())}
    for index, source in enumerate(split.names if len(split.names) > 1 else ()):
        if len(own := scores[split.entries["source"] == index]):
            metrics[f"source/{source}/{name}"] = float(own.mean())
    return metrics
