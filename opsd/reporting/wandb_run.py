"""W&B, which never prompts and never takes a run down."""

import base64
import io
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from opsd.config.schema import Config
from opsd.errors import UserError, first_line
from opsd.reporting.panels import SAMPLES_TABLE
from opsd.reporting.sample_files import SampleRecord, read_samples

log = logging.getLogger(__name__)

# How long an unreachable server may hold up the start or the end of a job.
PATIENCE_SECONDS = 60
LOCAL_MODES = ("offline", "dryrun", "disabled")


class WandbRun:
    def __init__(self, config: Config, run_id: str, history: Sequence[Mapping[str, float]] = ()) -> None:
        """`history` has the lines of earlier jobs. W&B is sent those that it lacks, since a kill loses its buffers."""
        self._run: Any = None
        self._first_step = 0
        self._takes_tables = True
        mode: str = config.logging.wandb
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or mode
        if mode not in LOCAL_MODES:
            with self._survive("cannot go online", "Logging offline"):
                if _logged_in():
                    self._run = _start(config, "online", run_id)
                    self._first_step = self._run.step
                elif mode == "online":
                    log.warning("W&B is not logged in (run `wandb login`). Logging offline.")
        if self._run is None and mode != "disabled":
            with self._survive("cannot start"):
                self._run = _start(config, "offline", run_id)
                log.info(f"W&B is offline. Upload the run later with: wandb sync {Path(self._run.dir).parent}")
        samples = _earlier_samples(Path(config.output_dir)) if self._run is not None else {}
        for line in history:
            self.log(int(line["step"]), {name: value for name, value in line.items() if name != "step"})
            if record := samples.pop(int(line["step"]), None):
                self.log_samples(record)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._run is not None and step >= self._first_step:
            with self._survive("cannot log"):
                self._run.log(dict(metrics), step=step)

    def log_samples(self, record: SampleRecord) -> None:
        if self._run is not None and self._takes_tables and record["step"] >= self._first_step:
            try:
                self._run.log({SAMPLES_TABLE: _table(record)}, step=record["step"])
            except Exception as error:  # tables are staged in the home folder, which a cluster may not let us write
                self._takes_tables = False
                log.warning(f"W&B cannot take the table of samples: {first_line(error)}. `opsd report` shows them.")

    def finish(self, failed: bool) -> None:
        if self._run is not None:
            with self._survive("cannot finish"):
                self._run.finish(exit_code=int(failed))

    @contextmanager
    def _survive(self, failure: str, consequence: str = "metrics.jsonl has every metric") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever is wrong with the dashboard, the training is worth more
            self._run = None
            log.warning(f"W&B {failure}: {first_line(error)}. {consequence}.")


def project_name(given: str | None) -> str:
    return given or os.environ.get("WANDB_PROJECT", "opsd")


def _earlier_samples(folder: Path) -> dict[int, SampleRecord]:
    try:
        return {record["step"]: record for record in read_samples(folder)}
    except UserError as error:
        log.warning(f"W&B is not sent the earlier tables of samples. {error}")
        return {}


def _table(record: SampleRecord) -> Any:
    import wandb

    pictures = [
        wandb.Image(Image.open(io.BytesIO(base64.b64decode(each))), file_type="jpg") for each in record["pictures"]
    ]
    sides = [f"{side}_{part}" for side in ("student", "teacher") for part in ("images", "prompt")]
    columns: list[str | int] = ["step", "id", *sides, "completion", "answer", "correct", "mean_divergence"]
    table = wandb.Table(columns=columns, allow_mixed_types=True)
    for example in record["examples"]:
        seen: list[Any] = []
        for side in (example["student"], example["teacher"]):
            seen += (
                [[pictures[number] for number in side["pictures"]] or None, side["prompt"]] if side else [None, None]
            )
        for completion in example["completions"]:
            text = "".join(token["text"] for token in completion["tokens"])
            divergences = [token["divergence"] for token in completion["tokens"] if "divergence" in token]
            judged = example["answer"], completion.get("correct"), fmean(divergences) if divergences else None
            table.add_data(record["step"], example["id"], *seen, text, *judged)
    return table


def _logged_in() -> bool:
    import wandb

    return wandb.login(prompt=False, verify=False)


def _start(config: Config, mode: Any, run_id: str) -> Any:
    import wandb

    wandb.teardown()  # after a failed attempt to go online, W&B's service would say that the id is in use
    run = wandb.init(
        mode=mode,
        id=run_id,
        # Each job's offline folder holds the whole run so far, so it replaces the one before.
        resume="allow" if mode == "online" else None,
        dir=config.output_dir,
        project=project_name(config.logging.project),
        name=config.logging.run_name or os.environ.get("WANDB_NAME", Path(config.output_dir).name),
        config=config.resolved(),
        settings=wandb.Settings(
            silent=True, console="off", init_timeout=PATIENCE_SECONDS, finish_timeout=PATIENCE_SECONDS
        ),
    )
    if mode == "online":
        log.info(f"W&B: {run.url}")
    return run
