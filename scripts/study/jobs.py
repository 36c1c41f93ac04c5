"""The study's folder, and the opsd commands that fill it. A job whose result is there is not run again."""

import json
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opsd.atomic_io import explaining_write_errors, replace_text
from opsd.errors import UserError
from opsd.reporting import PREDICTIONS_FILE, read_evaluation
from scripts.study.splits import Row

RECIPE = "smolvlm_chartqa.yaml"

Settings = dict[str, Any]  # by dotted key

# The study's tables in docs/measurements.md were graded this way, which is more lenient than the recipe's own.
GRADING: Settings = {"data.answer_match": "relaxed", "reward.extract": None}


@dataclass(frozen=True)
class Study:
    folder: Path  # absolute
    overrides: Sequence[str]  # the user's, which change the recipe for every job

    def prepare(self, sets: Mapping[str, Sequence[Row]]) -> None:
        """Results are kept by their names alone, so a folder is tied to its first data and arguments."""
        texts = {self.rows(name): "".join(json.dumps(row) + "\n" for row in rows) for name, rows in sets.items()}
        for path, text in (texts | {self.folder / "overrides.json": json.dumps(self.overrides)}).items():
            with explaining_write_errors(self.folder):
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    replace_text(path, text)
                elif path.read_text(encoding="utf-8") != text:
                    raise UserError(
                        f"The study in {self.folder} began with other data or arguments: see {path}. "
                        "Give the same again, or choose another --folder."
                    )

    def rows(self, name: str) -> Path:
        return self.folder / "data" / f"{name}.jsonl"

    def probe(self, name: str, settings: Settings) -> str:
        """Returns the verdict."""
        result = self.folder / "probes" / name / "probe.json"
        self._make(result, "probe", {"data.eval": self.rows("tuning"), **settings})
        return json.loads(result.read_bytes())["verdict"]

    def train(self, name: str, settings: Settings) -> Path:
        """Training is given no held-out rows, so that it cannot look at them."""
        model = self.folder / "runs" / name / "final"
        self._make(model, "train", settings)
        return model

    def score(self, rows: str, name: str, model: Path | str) -> float:
        """Returns the accuracy."""
        result = self.folder / rows / name / PREDICTIONS_FILE
        self._make(result, "eval", {"data.eval": self.rows(rows), "checkpoint": model})
        return read_evaluation(result, step=None, source=None).figures["accuracy"]

    def compare(self, rows: str, names: Sequence[str], title: str) -> str:
        """Returns the table, and leaves it and its page in the study's folder."""
        page = self.folder / f"{title}.html"
        arguments = ["compare", *names, "--no-settings", f"--output={page}"]
        table = _opsd(arguments, cwd=self.folder / rows, stdout=subprocess.PIPE)
        replace_text(page.with_suffix(".md"), table)
        return table

    def _make(self, result: Path, command: str, settings: Settings) -> None:
        if not result.exists():
            print(f"\n== {command}: {result.parent.relative_to(self.folder)}", flush=True)
            shared = {"train.vision_cache_dir": self.folder / "towers", "logging.wandb": "disabled", **GRADING}
            own = {"data.train": self.rows("training"), **settings, "output_dir": result.parent}
            _opsd([command, f"--config={RECIPE}", *flags(shared), *self.overrides, *flags(own)])


def flags(settings: Settings) -> list[str]:
    """Text is taken as typed, and any other value as YAML, of which JSON is a part."""
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in settings.items()
    ]


def _opsd(arguments: Sequence[str], **options: Any) -> str:
    """A process for each job, since that frees its models."""
    with subprocess.Popen([sys.executable, "-m", "opsd", *arguments], text=True, **options) as job:
        try:
            printed = job.communicate()[0]
        except KeyboardInterrupt:
            job.terminate()  # and wait, since training saves its last step first
            job.wait()
            raise
    if job.returncode:
        raise UserError(f"This job ended with status {job.returncode}: opsd {shlex.join(arguments)}")
    return printed
