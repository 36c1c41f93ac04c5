"""The run folder's records, mirrored to the console and W&B."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from opsd.config.schema import Config
from opsd.errors import UserError
from opsd.reporting.console import ProgressBar
from opsd.reporting.wandb_run import WandbRun

log = logging.getLogger(__name__)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}.") from None


def claim_output_dir(folder: Path) -> None:
    """Refuses a folder that holds training results. One whose run failed before its first step is used again."""
    metrics = folder / "metrics.jsonl"
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "final").exists() or (metrics.exists() and b'"loss"' in metrics.read_bytes()):
            raise UserError(f"output_dir {folder} already holds a run. Choose another with --output_dir, or delete it.")
        metrics.write_text("")


class RunLog:
    """Exists on the main rank only."""

    def __init__(self, config: Config, steps: int) -> None:
        self._folder = Path(config.output_dir)
        with writing_to(self._folder):
            settings = yaml.safe_dump(config.resolved(), sort_keys=False, allow_unicode=True)
            (self._folder / "config.yaml").write_text(settings, encoding="utf-8")
        self._wandb = WandbRun(config)
        self._bar = ProgressBar(steps)
        self._evaluations: list[Mapping[str, float]] = []

    def record_step(self, step: int, metrics: Mapping[str, float], rollouts: Iterable[Mapping[str, Any]]) -> None:
        self._append("rollouts.jsonl", rollouts)
        self._record(step, metrics)
        self._bar.update(step, metrics)

    def record_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._record(step, metrics)
        self._evaluations.append(metrics)
        teacher = f", the teacher's {metrics['eval/teacher_accuracy']:.1%}" if step == 0 else ""
        log.info(f"Held-out accuracy at step {step}: {metrics['eval/accuracy']:.1%}{teacher}")

    def close(self, failed: bool) -> None:
        self._bar.close()
        self._wandb.finish(failed)
        if not failed:
            log.info(f"The model is in {self._folder / 'final'}")
        if not failed and self._evaluations:
            before, after = self._evaluations[0], self._evaluations[-1]
            log.info(
                f"Held-out accuracy: before {before['eval/accuracy']:.1%}, "
                f"teacher {before['eval/teacher_accuracy']:.1%}, after {after['eval/accuracy']:.1%}"
            )

    def _record(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", [{"step": step, **metrics}])
        self._wandb.log(step, metrics)

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        if lines := "".join(json.dumps(record) + "\n" for record in records):
            with writing_to(self._folder), (self._folder / name).open("a") as file:
                file.write(lines)
