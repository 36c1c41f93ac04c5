"""The built-in callbacks that log a run to its folder, TensorBoard, W&B and the console, on the main rank only."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from opsd.atomic_io import explaining_write_errors, flush, replace_text
from opsd.config import Config, hide_secrets
from opsd.episode_records import episode_record
from opsd.errors import UserError
from opsd.plugins import Callback, Event
from opsd.reporting.console import ProgressBar
from opsd.reporting.evaluation_text import describe_evaluation, describe_outcome
from opsd.reporting.health import HealthMonitor
from opsd.reporting.page.report import REPORT_FILE, write_report
from opsd.reporting.records import METRICS_FILE, ROLLOUTS_FILE, Record, append_records
from opsd.reporting.sample_files import write_samples
from opsd.reporting.score_notes import lack_of_gain
from opsd.reporting.tensorboard_events import EventFile
from opsd.reporting.verdict_files import write_verdicts
from opsd.reporting.wandb_run import WandbRun
from opsd.scores import ACCURACY, HeldOutScores
from opsd.types import Rollout

log = logging.getLogger(__name__)


def start_loggers(
    config: Config, steps: int, wandb_id: str, history: Sequence[Record], skipped: Sequence[str]
) -> list[Callback]:
    """Create the built-in logging callbacks for a job, in the order in which they should be called.

    Args:
        config: The run's settings.
        steps: The number of steps in the whole run.
        wandb_id: The run's id in W&B.
        history: The lines of metrics.jsonl that earlier jobs of the run wrote.
        skipped: A description of each bad row that was left out of the data.
    """
    loggers: list[Callback] = [FileLogger(config, skipped)]
    if config.logging.tensorboard:
        loggers.append(TensorBoardLogger(Path(config.output_dir), history))
    loggers.append(WandbLogger(WandbRun(config, wandb_id, history, steps)))
    loggers.append(ConsoleLogger(config, steps, history))
    return loggers


class FileLogger(Callback):
    """The callback that writes the run folder: settings, metrics, rollouts, samples, verdicts and the report."""

    def __init__(self, config: Config, skipped: Sequence[str]) -> None:
        self._rollouts_every = config.logging.rollouts_every
        folder = Path(config.output_dir)
        settings = config.resolved()
        if hide_secrets(settings) != settings:
            log.warning(
                "The settings seem to hold a secret. The report and W&B hide it, but config.yaml and the checkpoints "
                "keep it. A plug-in's argument can be given as {from_env: VARIABLE} instead."
            )
        with explaining_write_errors(folder):
            replace_text(folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
            (folder / METRICS_FILE).touch()
            if skipped:
                replace_text(folder / "skipped_rows.txt", "".join(f"{row}\n" for row in skipped))

    def on_step_end(self, event: Event) -> None:
        """Append the step's metrics, after writing its rollouts and its explained samples if they are due."""
        with explaining_write_errors(event.output_dir):
            if self._rollouts_every and event.step % self._rollouts_every == 0:
                append_records(event.output_dir / ROLLOUTS_FILE, event.rollouts)
            if event.explanation:
                write_samples(event.output_dir, event.explanation, self._rollouts_every)
        self._append_metrics(event)

    def on_evaluate(self, event: Event) -> None:
        """Write the evaluation's verdicts, and then append its metrics, whose line marks it as done."""
        if event.verdicts:
            with explaining_write_errors(event.output_dir):
                write_verdicts(event.output_dir, event.step, event.verdicts)
        self._append_metrics(event)

    def on_train_end(self, event: Event) -> None:
        """Write the HTML report if the run has finished. A failure only warns, since the model is already saved."""
        try:
            if event.finished:
                write_report([event.output_dir])
        except UserError as error:
            log.warning(f"The report was not written, and `opsd report` can try again. {error}")

    def _append_metrics(self, event: Event) -> None:
        """Append the event's step and metrics to metrics.jsonl."""
        with explaining_write_errors(event.output_dir):
            append_records(event.output_dir / METRICS_FILE, [{"step": event.step, **event.metrics}])


class TensorBoardLogger(Callback):
    """The callback that mirrors metrics.jsonl in a TensorBoard event file."""

    def __init__(self, folder: Path, history: Sequence[Record]) -> None:
        with explaining_write_errors(folder):
            self._file = EventFile(folder, history)

    def on_step_end(self, event: Event) -> None:
        """Append the event's metrics to the event file."""
        with explaining_write_errors(event.output_dir):
            self._file.add({"step": event.step, **event.metrics})

    on_evaluate = on_step_end


class WandbLogger(Callback):
    """The callback that sends metrics and explained samples to W&B."""

    def __init__(self, run: WandbRun) -> None:
        self._run = run

    def on_step_end(self, event: Event) -> None:
        """Log the step's metrics, and its table of samples if it has one."""
        self._run.log(event.step, event.metrics)
        if event.explanation:
            self._run.log_samples(event.explanation)

    def on_evaluate(self, event: Event) -> None:
        """Log the evaluation's metrics."""
        self._run.log(event.step, event.metrics)

    def on_train_end(self, event: Event) -> None:
        """Finish the W&B run, as failed if training did not finish."""
        self._run.finish(failed=not event.finished)


class ConsoleLogger(Callback):
    """The callback that prints progress, health warnings, evaluations and the run's outcome."""

    def __init__(self, config: Config, steps: int, history: Sequence[Record]) -> None:
        self._bar = ProgressBar(steps)
        self._health = HealthMonitor(config)
        self._history = list(history)
        # Replay the earlier training steps, so that warnings which an earlier job has printed are not repeated.
        for line in history:
            if "loss" in line:
                self._health.new_warnings(line)

    def on_step_end(self, event: Event) -> None:
        """Advance the progress bar, and print any new health warnings."""
        self._bar.update(event.step, event.metrics)
        for warning in self._health.new_warnings(event.metrics):
            log.warning(warning)

    def on_evaluate(self, event: Event) -> None:
        """Print a line about the evaluation, and warn if the untrained student already gets every row right."""
        metrics = event.metrics
        self._history.append({"step": event.step, **metrics})
        log.info(describe_evaluation(event.step, metrics, event.verdicts))
        if event.step == 0 and metrics.get(ACCURACY) == 1:
            log.warning("The student is already right on every held-out row, so no gain can show. Use harder ones.")

    def on_train_end(self, event: Event) -> None:
        """Close the progress bar. If the run has finished, print the remaining warnings and the outcome."""
        self._bar.close()
        if event.finished:
            for warning in self._health.closing_warnings():
                log.warning(warning)
            print_outcome(event.output_dir, self._history)


def rollout_records(step: int, rollouts: Sequence[Rollout], config: Config) -> Iterator[Record]:
    """Yield a line of rollouts.jsonl for each sample of a step.

    A line has a `loss_mask` only for an episode or if some token has no loss, and a `source` only if the run trains on
    several data sets.
    """
    for rollout in rollouts:
        source_field = {"source": rollout.source} if len(config.data.train) > 1 else {}
        for sample_index, (trajectory, text) in enumerate(zip(rollout.trajectories, rollout.texts, strict=True)):
            line: dict[str, Any] = {"step": step, "id": rollout.id, "completion_ids": trajectory.ids, "text": text}
            if trajectory.episode or not all(trajectory.loss_mask):
                line["loss_mask"] = [int(has_loss) for has_loss in trajectory.loss_mask]
            if trajectory.episode:
                line["episode"] = episode_record(trajectory)
            yield line | source_field | rollout.verdict(sample_index)


def flush_records(folder: Path) -> None:
    """Flush a run folder's JSONL files to disk.

    Call it before saving a checkpoint, or a power cut could keep the checkpoint and lose the lines of its steps.
    """
    with explaining_write_errors(folder):
        for path in folder.glob("*.jsonl"):
            flush(path)


def print_outcome(folder: Path, history: Sequence[Record]) -> None:
    """Print where a finished run's model and report are, and its held-out scores. Warn if they never improved."""
    log.info(f"The model is in {folder / 'final'}")
    if (folder / REPORT_FILE).exists():
        log.info(f"The report is {folder / REPORT_FILE}")
    for line in describe_outcome(history):
        log.info(line)
    note = lack_of_gain(HeldOutScores.of(history))
    if note:
        log.warning(note)
