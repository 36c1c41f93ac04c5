"""Logging to Weights & Biases, in a way that never prompts the user and never fails a run."""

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
TIMEOUT_SECONDS = 60
WANDB_LOCAL_MODES = ("offline", "dryrun", "disabled")
_SAMPLES_KEY = "samples"  # under which a step's `SampleRecord` is buffered among its metrics
_TRIAL_WRITE_BYTES = 2**16  # W&B's service writes in blocks of half this


class WandbRun:
    """A job's run in W&B. Any failure of W&B becomes a warning, after which logging falls back or stops."""

    def __init__(
        self, config: Config, run_id: str, history: Sequence[Mapping[str, float]] = (), steps: int | None = None
    ) -> None:
        """Start or resume the W&B run, and send it whatever it lacks of the run's history.

        Args:
            config: The run's settings.
            run_id: The run's id in W&B.
            history: The lines of metrics.jsonl that earlier jobs wrote. W&B may lack some, since a kill loses its
                buffers.
            steps: The number of steps in the whole run, whose last is always evaluated.
        """
        self._config = config
        self._steps = steps
        self._step = -1  # the step whose metrics are in `_unsent`
        self._awaits_evaluation = False
        self._unsent: dict[str, Any] = {}
        self._run: Any = None  # None while W&B is disabled, or once it has failed
        self._first_step = 0  # W&B already has the steps before this one
        self._accepts_tables = True

        mode: str = config.logging.wandb
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or mode
        self._session = None
        if mode != "disabled":
            self._session = WandbSession()
            self._open(self._session, mode, run_id)

        samples_by_step: dict[int, SampleRecord] = {}
        if self._run is not None:
            samples_by_step = _earlier_samples(Path(config.output_dir))
        for line in history:
            step = int(line["step"])
            self.log(step, {name: value for name, value in line.items() if name != "step"})
            record = samples_by_step.pop(step, None)
            if record:
                self.log_samples(record)

    def _open(self, session: WandbSession, mode: str, run_id: str) -> None:
        """Join the caller's open W&B run with this id, or else start one: online if possible, and otherwise offline."""
        with self._warn_on_failure("cannot join the open run"):
            self._run = session.callers_run(run_id)
            if self._run is not None:
                self._first_step = self._run.step
                return
        if mode not in WANDB_LOCAL_MODES:
            with self._warn_on_failure("cannot go online", "Logging offline"):
                if _logged_in():
                    self._run = _start_run(session, self._config, "online", run_id)
                    self._first_step = self._run.step
                elif mode == "online":
                    log.warning("W&B is not logged in (run `wandb login`), or is in use offline. Logging offline.")
        if self._run is None:
            with self._warn_on_failure("cannot start"):
                self._run = _start_run(session, self._config, "offline", run_id)
                log.info(f"W&B is offline. Upload the run later with: wandb sync {Path(self._run.dir).parent}")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Log metrics for a step. If the step is to be evaluated, they are buffered until its evaluation arrives.

        W&B cannot add to a step that an earlier job has sent, so a job that dies before the evaluation must leave the
        whole step to the next job.
        """
        if step != self._step:
            self._send()
            self._step = step
            self._awaits_evaluation = self._is_evaluated(step)
        self._unsent |= metrics
        if is_evaluation(metrics):
            self._awaits_evaluation = False
        if not self._awaits_evaluation:
            self._send()

    def log_samples(self, record: SampleRecord) -> None:
        """Log an explained step's samples as a table, unless W&B already has that step or has rejected a table."""
        if self._run is not None and self._accepts_tables and record["step"] >= self._first_step:
            self.log(record["step"], {_SAMPLES_KEY: record})

    def finish(self, failed: bool) -> None:
        """Send what is buffered and close the run. After a failure, the buffer is left to the job that resumes."""
        if not failed:
            self._send()
        if self._session is not None:
            # If W&B has failed before, the user has been warned already.
            with self._warn_on_failure("cannot finish", quietly=self._run is None):
                self._session.close(failed)

    def _is_evaluated(self, step: int) -> bool:
        """Return whether the settings call for an evaluation after this step."""
        config = self._config
        every = config.train.eval_every
        has_eval_data = bool(config.data.eval or config.data.eval_fraction or config.eval.retain)
        return has_eval_data and (step == self._steps or (every > 0 and step % every == 0))

    def _send(self) -> None:
        """Empty the buffer and send its metrics and samples to W&B, unless W&B is off or already has that step."""
        metrics = self._unsent
        self._unsent = {}
        record = metrics.pop(_SAMPLES_KEY, None)
        if self._run is None or self._step < self._first_step:
            return
        with self._warn_on_failure("cannot log"):
            if metrics:
                _require_disk_space(self._run)
                self._run.log(metrics, step=self._step)
            if record:
                self._send_samples(record)

    def _send_samples(self, record: SampleRecord) -> None:
        """Send a step's table of samples. If that fails, warn and send no more tables, but keep logging metrics."""
        try:
            media = as_run_files(record, self._run) if self._run.offline else as_artifact(record)
            self._run.log(media, step=self._step)
        except Exception as error:  # tables pass through TMPDIR and the home folder, which may be full or read-only
            _require_disk_space(self._run)  # if the run's own disk is full too, report only that
            self._accepts_tables = False
            log.warning(f"W&B cannot take the table of samples: {first_line(error)}. `opsd report` shows them.")

    @contextmanager
    def _warn_on_failure(
        self, failure: str, consequence: str = "metrics.jsonl has every metric", quietly: bool = False
    ) -> Iterator[None]:
        """Turn any exception in the block into a warning of `failure` and its `consequence`, and drop the W&B run."""
        try:
            yield
        except Exception as error:  # whatever is wrong with the dashboard, the training is worth more
            self._run = None
            if not quietly:
                log.warning(f"W&B {failure}: {first_line(error)}. {consequence}.")


def with_sweep_folder(config: Config) -> Config:
    """In a W&B sweep, return the config with the run's id appended to `output_dir`, and otherwise unchanged.

    A sweep's agent starts every run with the same command, so the runs would otherwise share one folder.
    """
    run_id = os.environ.get("WANDB_RUN_ID")
    folder = Path(config.output_dir)
    if not (os.environ.get("WANDB_SWEEP_ID") and run_id) or folder.name == run_id:
        return config
    return config.model_copy(update={"output_dir": str(folder / run_id)})


def wandb_project_name(configured_name: str | None) -> str:
    """Return the W&B project to use: the configured one, or else `WANDB_PROJECT`, or else "opsd"."""
    return configured_name or os.environ.get("WANDB_PROJECT", "opsd")


def _earlier_samples(folder: Path) -> dict[int, SampleRecord]:
    """Read the samples that earlier jobs recorded, by step. If they are damaged, warn and return none."""
    try:
        return {record["step"]: record for record in read_samples(folder)}
    except UserError as error:
        log.warning(f"W&B is not sent the earlier tables of samples. {error}")
        return {}


def _require_disk_space(run: Any) -> None:
    """Raise an `OSError` if a trial write to the W&B run's folder fails, from a full disk or a quota.

    W&B's service would drop the records silently.
    """
    with TemporaryFile(dir=run.dir) as trial:
        trial.write(bytes(_TRIAL_WRITE_BYTES))


def _logged_in() -> bool:
    """Return whether W&B has credentials with which to go online, without prompting or contacting the server."""
    import wandb

    if wandb.run is not None:  # `login` refuses to answer while a run is open
        return not (wandb.run.offline or wandb.run.disabled)
    return wandb.login(prompt=False, verify=False)


def _start_run(session: WandbSession, config: Config, mode: Any, run_id: str) -> Any:
    """Start a W&B run, "online" or "offline", that records the settings without secrets, and no code or console."""
    import wandb

    run = session.start(
        run_id,
        mode=mode,
        # Each job's offline folder holds the whole run so far, so it replaces the one before.
        resume="allow" if mode == "online" else None,
        dir=config.output_dir,
        project=wandb_project_name(config.logging.project),
        name=config.logging.run_name or os.environ.get("WANDB_NAME", Path(config.output_dir).name),
        config=hide_secrets(config.resolved()),
        settings=wandb.Settings(
            silent=True,
            console="off",
            init_timeout=TIMEOUT_SECONDS,
            finish_timeout=TIMEOUT_SECONDS,
            # The metadata has the command line, and the code has the calling script. Either may hold a key.
            x_disable_meta=True,
            save_code=False,
        ),
    )
    if mode == "online":
        log.info(f"W&B: {run.url}")
    return run
