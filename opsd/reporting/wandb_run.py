"""W&B, which never prompts and never takes a run down."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from opsd.config import Config, hide_secrets
from opsd.errors import UserError, first_line
from opsd.reporting.sample_files import SampleRecord, read_samples
from opsd.reporting.wandb_samples import as_artifact, as_run_files
from opsd.reporting.wandb_session import WandbSession
from opsd.scores import is_evaluation

log = logging.getLogger(__name__)

# How long an unreachable server may hold up the start or the end of a job.
PATIENCE_SECONDS = 60
LOCAL_MODES = ("offline", "dryrun", "disabled")
_SAMPLES = "samples"  # among a step's metrics, its SampleRecord
_ROOM_BYTES = 2**16  # W&B's service writes in blocks of half this


class WandbRun:
    def __init__(
        self, config: Config, run_id: str, history: Sequence[Mapping[str, float]] = (), steps: int | None = None
    ) -> None:
        """`history` has the lines of earlier jobs. W&B is sent those that it lacks, since a kill loses its buffers."""
        self._config, self._steps = config, steps
        self._step, self._waits = -1, False
        self._unsent: dict[str, Any] = {}
        self._run: Any = None
        self._first_step = 0
        self._takes_tables = True
        mode: str = config.logging.wandb
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or mode
        self._session = None
        if mode != "disabled":
            self._session = WandbSession()
            self._open(self._session, mode, run_id)
        samples: dict[int, SampleRecord] = {}
        if self._run is not None:
            samples = _earlier_samples(Path(config.output_dir))
        for line in history:
            self.log(int(line["step"]), {name: value for name, value in line.items() if name != "step"})
            if record := samples.pop(int(line["step"]), None):
                self.log_samples(record)

    def _open(self, session: WandbSession, mode: str, run_id: str) -> None:
        with self._survive("cannot join the open run"):
            self._run = session.callers_run(run_id)
            if self._run is not None:
                self._first_step = self._run.step
                return
        if mode not in LOCAL_MODES:
            with self._survive("cannot go online", "Logging offline"):
                if _logged_in():
                    self._run = _start(session, self._config, "online", run_id)
                    self._first_step = self._run.step
                elif mode == "online":
                    log.warning("W&B is not logged in (run `wandb login`), or is in use offline. Logging offline.")
        if self._run is None:
            with self._survive("cannot start"):
                self._run = _start(session, self._config, "offline", run_id)
                log.info(f"W&B is offline. Upload the run later with: wandb sync {Path(self._run.dir).parent}")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """W&B cannot add to a step that an earlier job has sent, so a step waits here for its evaluation."""
        if step != self._step:
            self._send()
            self._step, self._waits = step, self._is_evaluated(step)
        self._unsent |= metrics
        self._waits &= not is_evaluation(metrics)
        if not self._waits:
            self._send()

    def log_samples(self, record: SampleRecord) -> None:
        if self._run is not None and self._takes_tables and record["step"] >= self._first_step:
            self.log(record["step"], {_SAMPLES: record})

    def finish(self, failed: bool) -> None:
        """After a failure, a step that still waits is left to the job that resumes."""
        if not failed:
            self._send()
        if self._session is not None:
            # If W&B has failed before, that has been said.
            with self._survive("cannot finish", quietly=self._run is None):
                self._session.close(failed)

    def _is_evaluated(self, step: int) -> bool:
        config = self._config
        every = config.train.eval_every
        evaluates = bool(config.data.eval or config.data.eval_fraction or config.eval.retain)
        return evaluates and (step == self._steps or (every > 0 and step % every == 0))

    def _send(self) -> None:
        metrics, self._unsent = self._unsent, {}
        record = metrics.pop(_SAMPLES, None)
        if self._run is None or self._step < self._first_step:
            return
        with self._survive("cannot log"):
            if metrics:
                _require_room(self._run)
                self._run.log(metrics, step=self._step)
            if record:
                self._send_samples(record)

    def _send_samples(self, record: SampleRecord) -> None:
        try:
            media = as_run_files(record, self._run) if self._run.offline else as_artifact(record)
            self._run.log(media, step=self._step)
        except Exception as error:  # tables pass through TMPDIR and the home folder, which may be full or read-only
            _require_room(self._run)  # if that is the cause, one message says it all
            self._takes_tables = False
            log.warning(f"W&B cannot take the table of samples: {first_line(error)}. `opsd report` shows them.")

    @contextmanager
    def _survive(
        self, failure: str, consequence: str = "metrics.jsonl has every metric", quietly: bool = False
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever is wrong with the dashboard, the training is worth more
            self._run = None
            if not quietly:
                log.warning(f"W&B {failure}: {first_line(error)}. {consequence}.")


def with_sweep_folder(config: Config) -> Config:
    """A sweep's agent starts every run with the same command, so each takes a folder named after its id."""
    run_id, folder = os.environ.get("WANDB_RUN_ID"), Path(config.output_dir)
    if not (os.environ.get("WANDB_SWEEP_ID") and run_id) or folder.name == run_id:
        return config
    return config.model_copy(update={"output_dir": str(folder / run_id)})


def project_name(given: str | None) -> str:
    return given or os.environ.get("WANDB_PROJECT", "opsd")


def _earlier_samples(folder: Path) -> dict[int, SampleRecord]:
    try:
        return {record["step"]: record for record in read_samples(folder)}
    except UserError as error:
        log.warning(f"W&B is not sent the earlier tables of samples. {error}")
        return {}


def _require_room(run: Any) -> None:
    """On a full disk, W&B's service drops records and tells nobody. A trial write also meets a quota."""
    with TemporaryFile(dir=run.dir) as trial:
        trial.write(bytes(_ROOM_BYTES))


def _logged_in() -> bool:
    import wandb

    if wandb.run is not None:  # `login` refuses to answer while a run is open
        return not (wandb.run.offline or wandb.run.disabled)
    return wandb.login(prompt=False, verify=False)


def _start(session: WandbSession, config: Config, mode: Any, run_id: str) -> Any:
    import wandb

    run = session.start(
        run_id,
        mode=mode,
        # Each job's offline folder holds the whole run so far, so it replaces the one before.
        resume="allow" if mode == "online" else None,
        dir=config.output_dir,
        project=project_name(config.logging.project),
        name=config.logging.run_name or os.environ.get("WANDB_NAME", Path(config.output_dir).name),
        config=hide_secrets(config.resolved()),
        settings=wandb.Settings(
            silent=True,
            console="off",
            init_timeout=PATIENCE_SECONDS,
            finish_timeout=PATIENCE_SECONDS,
            # The metadata has the command line, and the code has the calling script. Either may hold a key.
            x_disable_meta=True,
            save_code=False,
        ),
    )
    if mode == "online":
        log.info(f"W&B: {run.url}")
    return run
