"""The run folder's records, mirrored to the console and W&B."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from opsd.atomic_io import flush, replace_text, writing_to
from opsd.config import Config
from opsd.errors import UserError
from opsd.reporting.console import ProgressBar
from opsd.reporting.health import Health
from opsd.reporting.page.render import REPORT_FILE, write_report
from opsd.reporting.records import METRICS_FILE, ROLLOUTS_FILE, Record, append_records
from opsd.reporting.sample_files import SampleRecord, write_samples
from opsd.reporting.wandb_run import WandbRun
from opsd.types import Rollout

log = logging.getLogger(__name__)


class RunLog:
    """Exists on the main rank only."""

    def __init__(self, config: Config, steps: int, wandb_id: str, history: Sequence[Record]) -> None:
        """`history` has the lines of metrics.jsonl that earlier jobs wrote."""
        self._folder = Path(config.output_dir)
        with writing_to(self._folder):
            settings = yaml.safe_dump(config.resolved(), sort_keys=False, allow_unicode=True)
            replace_text(self._folder / "config.yaml", settings)
            (self._folder / METRICS_FILE).touch()
        self._rollouts_every, self._has_several_sources = config.logging.rollouts_every, len(config.data.train) > 1
        self._wandb = WandbRun(config, wandb_id, history, steps)
        self._bar = ProgressBar(steps)
        self._history = list(history)
        self._health = Health(config)
        for line in history:
            if "loss" in line:
                self._health.new_warnings(line)  # an earlier job has said these

    def record_step(
        self, step: int, metrics: Mapping[str, float], rollouts: Sequence[Rollout], samples: SampleRecord | None
    ) -> None:
        with writing_to(self._folder):
            append_records(self._folder / ROLLOUTS_FILE, self._rollout_records(step, rollouts))
            if samples:
                write_samples(self._folder, samples, self._rollouts_every)
        self._record(step, metrics)
        if samples:
            self._wandb.log_samples(samples)
        self._bar.update(step, metrics)
        for warning in self._health.new_warnings(metrics):
            log.warning(warning)

    def record_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._record(step, metrics)
        self._history.append({"step": step, **metrics})
        teacher = (
            f", the teacher's {metrics['eval/teacher_accuracy']:.1%}" if "eval/teacher_accuracy" in metrics else ""
        )
        log.info(f"Held-out accuracy at step {step}: {metrics['eval/accuracy']:.1%}{teacher}")

    def record_skipped(self, rows: Sequence[str]) -> None:
        if rows:
            with writing_to(self._folder):
                replace_text(self._folder / "skipped_rows.txt", "".join(f"{row}\n" for row in rows))

    def flush(self) -> None:
        """Call before saving, or a power cut could keep the checkpoint and lose the lines of its steps."""
        with writing_to(self._folder):
            for path in self._folder.glob("*.jsonl"):
                flush(path)

    def close(self, failed: bool) -> None:
        self._bar.close()
        self._wandb.finish(failed)
        if not failed:
            try:
                write_report([self._folder])
            except UserError as error:  # the model is whole, and `opsd report` can try again
                log.warning(f"The report was not written. {error}")
            print_outcome(self._folder, self._history)

    def _rollout_records(self, step: int, rollouts: Sequence[Rollout]) -> Iterator[Record]:
        for rollout in rollouts:
            source = {"source": rollout.source} if self._has_several_sources else {}
            for sample, (ids, text) in enumerate(zip(rollout.completions, rollout.texts, strict=True)):
                line = {"step": step, "id": rollout.id, "completion_ids": ids, "text": text}
                yield line | source | rollout.verdict(sample)

    def _record(self, step: int, metrics: Mapping[str, float]) -> None:
        with writing_to(self._folder):
            append_records(self._folder / METRICS_FILE, [{"step": step, **metrics}])
        self._wandb.log(step, metrics)


def print_outcome(folder: Path, history: Sequence[Record]) -> None:
    log.info(f"The model is in {folder / 'final'}")
    if (folder / REPORT_FILE).exists():
        log.info(f"The report is {folder / REPORT_FILE}")
    if evaluations := [line for line in history if "eval/accuracy" in line]:
        before, after = evaluations[0], evaluations[-1]
        start = ""
        if before["step"] == 0:  # not so in a folder that was given only a checkpoint
            start = f"before {before['eval/accuracy']:.1%}, "
        if "eval/teacher_accuracy" in before:
            start += f"teacher {before['eval/teacher_accuracy']:.1%}, "
        log.info(f"Held-out accuracy: {start}after {after['eval/accuracy']:.1%}")
