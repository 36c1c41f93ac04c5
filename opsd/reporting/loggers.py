"""The built-in callbacks: the run folder's records, TensorBoard, W&B and the console. Only the main rank has them."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from opsd.atomic_io import flush, replace_text, writing_to
from opsd.config import Config, hide_secrets
from opsd.episode_records import episode_record
from opsd.errors import UserError
from opsd.plugins import Callback, Event
from opsd.reporting.console import ProgressBar
from opsd.reporting.evaluation_text import describe_evaluation, describe_outcome
from opsd.reporting.health import Health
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
    """`history` has the lines of metrics.jsonl that earlier jobs wrote, and `skipped` the bad rows."""
    loggers: list[Callback] = [FileLogger(config, skipped)]
    if config.logging.tensorboard:
        loggers.append(TensorBoardLogger(Path(config.output_dir), history))
    loggers.append(WandbLogger(WandbRun(config, wandb_id, history, steps)))
    loggers.append(ConsoleLogger(config, steps, history))
    return loggers


class FileLogger(Callback):
    def __init__(self, config: Config, skipped: Sequence[str]) -> None:
        self._every, folder = config.logging.rollouts_every, Path(config.output_dir)
        settings = config.resolved()
        if hide_secrets(settings) != settings:
            log.warning(
                "The settings seem to hold a secret. The report and W&B hide it, but config.yaml and the checkpoints "
                "keep it. A plug-in's argument can be given as {from_env: VARIABLE} instead."
            )
        with writing_to(folder):
            replace_text(folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
            (folder / METRICS_FILE).touch()
            if skipped:
                replace_text(folder / "skipped_rows.txt", "".join(f"{row}\n" for row in skipped))

    def on_step_end(self, event: Event) -> None:
        with writing_to(event.output_dir):
            if self._every and event.step % self._every == 0:
                append_records(event.output_dir / ROLLOUTS_FILE, event.rollouts)
            if event.explanation:
                write_samples(event.output_dir, event.explanation, self._every)
        self._add_line(event)

    def on_evaluate(self, event: Event) -> None:
        if event.verdicts:
            with writing_to(event.output_dir):  # ahead of the line, which marks the evaluation as done
                write_verdicts(event.output_dir, event.step, event.verdicts)
        self._add_line(event)

    def on_train_end(self, event: Event) -> None:
        try:
            if event.finished:
                write_report([event.output_dir])
        except UserError as error:  # the model is whole
            log.warning(f"The report was not written, and `opsd report` can try again. {error}")

    def _add_line(self, event: Event) -> None:
        with writing_to(event.output_dir):
            append_records(event.output_dir / METRICS_FILE, [{"step": event.step, **event.metrics}])


class TensorBoardLogger(Callback):
    def __init__(self, folder: Path, history: Sequence[Record]) -> None:
        with writing_to(folder):
            self._file = EventFile(folder, history)

    def on_step_end(self, event: Event) -> None:
        with writing_to(event.output_dir):
            self._file.add({"step": event.step, **event.metrics})

    on_evaluate = on_step_end


class WandbLogger(Callback):
    def __init__(self, run: WandbRun) -> None:
        self._run = run

    def on_step_end(self, event: Event) -> None:
        self._run.log(event.step, event.metrics)
        if event.explanation:
            self._run.log_samples(event.explanation)

    def on_evaluate(self, event: Event) -> None:
        self._run.log(event.step, event.metrics)

    def on_train_end(self, event: Event) -> None:
        self._run.finish(failed=not event.finished)


class ConsoleLogger(Callback):
    def __init__(self, config: Config, steps: int, history: Sequence[Record]) -> None:
        self._bar, self._health, self._history = ProgressBar(steps), Health(config), list(history)
        for line in history:
            if "loss" in line:
                self._health.new_warnings(line)  # an earlier job has said these

    def on_step_end(self, event: Event) -> None:
        self._bar.update(event.step, event.metrics)
        for warning in self._health.new_warnings(event.metrics):
            log.warning(warning)

    def on_evaluate(self, event: Event) -> None:
        metrics = event.metrics
        self._history.append({"step": event.step, **metrics})
        log.info(describe_evaluation(event.step, metrics, event.verdicts))
        if event.step == 0 and metrics.get(ACCURACY) == 1:
            log.warning("The student is already right on every held-out row, so no gain can show. Use harder ones.")

    def on_train_end(self, event: Event) -> None:
        self._bar.close()
        if event.finished:
            for warning in self._health.closing_warnings():
                log.warning(warning)
            print_outcome(event.output_dir, self._history)


def rollout_records(step: int, rollouts: Sequence[Rollout], config: Config) -> Iterator[Record]:
    for rollout in rollouts:
        source = {"source": rollout.source} if len(config.data.train) > 1 else {}
        for sample, (trajectory, text) in enumerate(zip(rollout.trajectories, rollout.texts, strict=True)):
            line: dict[str, Any] = {"step": step, "id": rollout.id, "completion_ids": trajectory.ids, "text": text}
            if trajectory.episode or not all(trajectory.loss_mask):
                line["loss_mask"] = [int(has_loss) for has_loss in trajectory.loss_mask]
            if trajectory.episode:
                line["episode"] = episode_record(trajectory)
            yield line | source | rollout.verdict(sample)


def flush_records(folder: Path) -> None:
    """Call before saving, or a power cut could keep the checkpoint and lose the lines of its steps."""
    with writing_to(folder):
        for path in folder.glob("*.jsonl"):
            flush(path)


def print_outcome(folder: Path, history: Sequence[Record]) -> None:
    log.info(f"The model is in {folder / 'final'}")
    if (folder / REPORT_FILE).exists():
        log.info(f"The report is {folder / REPORT_FILE}")
    for line in describe_outcome(history):
        log.info(line)
    if note := lack_of_gain(HeldOutScores.of(history)):
        log.warning(note)
