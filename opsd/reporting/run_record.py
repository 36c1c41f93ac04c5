"""A run as read back from its folder, finished or not, for the report and for `opsd compare`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from opsd.config import Config, TeacherSettings, flatten, hide_secrets, load_config
from opsd.errors import UserError
from opsd.reporting.fork_origin import ForkOrigin, read_fork_origin
from opsd.reporting.health import HealthMonitor
from opsd.reporting.records import METRICS_FILE, Record, read_metrics
from opsd.reporting.sample_files import SampleRecord, read_samples
from opsd.reporting.verdict_files import stored_verdicts

_HEAVIEST_SHOWN = 15
_REQUIRED_FILES = (METRICS_FILE, "config.yaml")


def is_run_folder(folder: Path) -> bool:
    """Return whether a folder has the metrics.jsonl and config.yaml of a run that has begun to train."""
    return all((folder / file).is_file() for file in _REQUIRED_FILES)


@dataclass(frozen=True)
class RunRecord:
    """The contents of a run's folder.

    Attributes:
        name: The name under which the run is shown.
        finished: Whether the run has saved its final model.
        config: Its settings.
        lines: The lines of its metrics.jsonl.
        samples: The record of each step whose samples are explained token by token.
        folder: Where it was read from.
        fork: Where it was forked from, or None if it is not a fork.
    """

    name: str
    finished: bool
    config: Config
    lines: list[Record]
    samples: list[SampleRecord]
    folder: Path
    fork: ForkOrigin | None = None

    @classmethod
    def read(cls, folder: Path, name: str, with_samples: bool = True) -> "RunRecord":
        """Read a run's folder, or raise a `UserError` if it is not one. `with_samples=False` skips samples/."""
        if not folder.exists():
            raise UserError(f"{folder} does not exist. Give the output_dir of a run.")
        for file in _REQUIRED_FILES:
            if not (folder / file).is_file():
                raise UserError(f"{folder} has no {file}. Give the output_dir of a run that has begun to train.")
        config = load_config(str((folder / "config.yaml").absolute()))
        samples = read_samples(folder) if with_samples else []
        finished = (folder / "final").is_dir()
        return cls(name, finished, config, read_metrics(folder), samples, folder, read_fork_origin(folder))

    def series(self, metric: str) -> list[tuple[int, float]]:
        """Return a metric's (step, value) points, leaving out values that are not finite numbers."""
        points = ((line["step"], line.get(metric)) for line in self.lines)
        return [(step, value) for step, value in points if isinstance(value, int | float) and math.isfinite(value)]

    def last_shared_step(self, runs: Iterable["RunRecord"]) -> int:
        """Return the step at which this run was forked from one of `runs`, or 0 if its parent is not among them."""
        if self.fork is None:
            return 0
        parent_folder = self.fork.run.resolve()
        has_parent = any(run.folder.resolve() == parent_folder for run in runs)
        return self.fork.step if has_parent else 0

    def questions(self, step: int) -> list[str]:
        """Return the sorted keys of the questions evaluated at a step. Runs of version 0.1.0 recorded none."""
        return sorted(verdict.get("key", "") for verdict in stored_verdicts(self.folder, step))

    def count_graded(self, step: int) -> int:
        """Count the questions evaluated at a step that have a gold answer, and so a score."""
        return sum("score" in verdict for verdict in stored_verdicts(self.folder, step))

    @property
    def steps(self) -> int:
        """The last step that the run has logged."""
        return max((line["step"] for line in self.lines), default=0)

    @property
    def teachers(self) -> dict[str, str]:
        """The model of each teacher that the run used, by the teacher's name.

        The `teacher` section has defaults, so its settings do not show whether the run used that teacher. It is left
        out if no teacher scored any tokens, or if it has only defaults while `data.teacher_column` selects teachers.
        """
        config = self.config
        named_teachers = {name: settings.model for name, settings in config.teachers.items()}
        is_main_unused = config.data.teacher_column and config.teacher == TeacherSettings()
        has_scored = self.series("kl/forward") or self.series("alignment/log_ratio")
        if has_scored and not is_main_unused:
            return {"teacher": config.teacher.model, **named_teachers}
        return named_teachers

    @cached_property
    def warnings(self) -> list[tuple[int, str]]:
        """The health warnings that the console gave, as (step, message), found by replaying the metrics."""
        health = HealthMonitor(self.config)
        warnings = []
        for line in self.lines:
            if "loss" in line:  # a training step, and not an evaluation
                warnings += [(line["step"], warning) for warning in health.new_warnings(line)]
        warnings += [(self.steps, warning) for warning in health.closing_warnings()]
        return warnings

    @property
    def settings(self) -> dict[str, Any]:
        """All of the run's settings by dotted key, with secrets hidden."""
        return dict(flatten(hide_secrets(self.config.resolved())))

    @cached_property
    def heaviest(self) -> list[dict[str, Any]]:
        """The tokens with the largest shares of the loss over the explained steps, as `text`, `share` and `count`."""
        total_loss = sum(record["loss"] for record in self.samples)
        totals_by_id: dict[int, dict[str, Any]] = {}
        for record in self.samples:
            for token in record["heaviest"]:
                if not token["loss"]:
                    continue
                totals = totals_by_id.setdefault(token["id"], {"text": token["text"], "share": 0.0, "count": 0})
                totals["share"] += token["loss"] / total_loss
                totals["count"] += token["count"]
        return sorted(totals_by_id.values(), key=lambda token: -token["share"])[:_HEAVIEST_SHOWN]
