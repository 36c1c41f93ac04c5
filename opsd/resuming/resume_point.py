"""The point at which a job starts, as the run folder shows it, and the removal of what a killed job has left."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from opsd.atomic_io import PARTIAL, explaining_write_errors, replace_text
from opsd.checkpoints import (
    OBJECTIVES_FILE,
    DamagedCheckpoint,
    Manifest,
    latest_checkpoint,
    list_checkpoints,
    read_manifest,
)
from opsd.config import Config, build_config, generic_key, load_config
from opsd.data import DataOrder
from opsd.distributed import World
from opsd.errors import UserError
from opsd.identity import IDENTITY_FILE
from opsd.reporting import (
    METRICS_FILE,
    ROLLOUTS_FILE,
    Record,
    read_fork_origin,
    read_metrics,
    rewind_records,
    rewind_samples,
    rewind_verdicts,
)
from opsd.resuming.earlier_scores import set_scores_aside
from opsd.resuming.folder_claim import STAGING_FOLDER
from opsd.resuming.fork_origin import Parent
from opsd.resuming.run_settings import (
    FREE_SETTINGS,
    LENGTH_SETTINGS,
    SOURCE_SETTINGS,
    changed_settings,
    changes_held_out_share,
    fork_advice,
    reject_changed_settings,
)
from opsd.version import VERSION

log = logging.getLogger(__name__)

_WANDB_ID_FILE = "wandb/run-id"
_CONFIG_FILE = "config.yaml"
_OUTPUTS = (
    _CONFIG_FILE,
    METRICS_FILE,
    ROLLOUTS_FILE,
    "skipped_rows.txt",
    "report.html",
    IDENTITY_FILE,
    OBJECTIVES_FILE,
)


@dataclass(frozen=True)
class ResumePoint:
    """The state that a job starts from. Without a `checkpoint` and its `manifest`, that is step 0."""

    wandb_id: str
    history: Sequence[Record] = ()  # the lines of metrics.jsonl that stay
    checkpoint: Path | None = None
    manifest: Manifest | None = None
    finished_at: int | None = None  # the step that final/ is of, if a finished run is being made longer
    has_outdated_scores: bool = False  # whether the folder's evaluations were measured in another way
    patience_from: int = 0  # `train.patience` counts only the evaluations after this step
    fork_step: int | None = None  # the step after which the run went on from its parent, if it is a fork
    parent: Parent | None = None  # of a fork that has not begun, whose `manifest` is still the parent's

    @property
    def step(self) -> int:
        """The last step that is already complete."""
        return self.manifest.step if self.manifest else 0

    @property
    def is_extended_or_forked(self) -> bool:
        """Whether the user has extended a finished run or forked at this step, which overrides a callback's stop."""
        return self.finished_at is not None or self.step == self.fork_step

    def checkpoint_with_rows(self, config: Config) -> Path | None:
        """Return the checkpoint whose record of rows applies to this job, or None if there is none.

        The parent's record does not apply to a new fork that holds out another share of the rows.
        """
        if self.parent and self.manifest:
            earlier = build_config(self.manifest.run.settings, {})
            if changes_held_out_share(earlier, config):
                return None
        return self.checkpoint

    @property
    def version_notice(self) -> str:
        """A sentence that names the version of opsd that wrote the checkpoint, and the current one."""
        assert self.manifest is not None
        written_by = self.manifest.run.version or "0.2.0 or earlier"
        return f"The checkpoint was written by opsd {written_by}, and this is version {VERSION}."


def is_finished(config: Config) -> bool:
    """Return whether `output_dir` has a finished run that needs no more training under these settings.

    That is false if `train.steps` or `train.epochs` has changed. Any other change that affects the result raises a
    `UserError`, and a harmless one gets a warning.
    """
    folder = Path(config.output_dir)
    if not (folder / "final").exists():
        return False
    earlier = _last_job_config(config)
    ignored_keys = [*FREE_SETTINGS]
    if not changed_settings(earlier, config):
        # config.yaml may be the very file that this job was started with, so compare with the checkpoint's settings.
        checkpoint_config = _final_checkpoint_config(folder)
        if checkpoint_config:
            earlier = checkpoint_config
            ignored_keys = [*FREE_SETTINGS, *SOURCE_SETTINGS]

    changes = changed_settings(earlier, config, ignored_keys)
    if changes.keys() & set(LENGTH_SETTINGS):
        return False
    last_step = max(list_checkpoints(folder / "checkpoints"), default=None)
    reject_changed_settings(changes.values(), config, fork_advice(earlier, config, last_step))

    harmless_changes = changed_settings(earlier, config, ["output_dir"])
    if harmless_changes:
        lines = "".join(f"\n  {change}" for change in harmless_changes.values())
        log.warning(f"These settings differ from the finished run's:{lines}")
    return True


def find_resume_point(config: Config, world: World) -> ResumePoint:
    """Return where the job starts: at the newest intact checkpoint in `output_dir`, or else at step 0.

    Raise a `UserError` if the settings have changed in a way that forbids resuming. Every rank must call it. It only
    reads: `rewind_folder` changes the files, once the job is sure to start.
    """
    folder = Path(config.output_dir)
    history = world.run_on_main(lambda: read_metrics(folder))
    logged_steps = max((line["step"] for line in history), default=0)
    has_final_model = world.run_on_main((folder / "final").exists)
    finished_at = logged_steps if has_final_model else None

    if newest := latest_checkpoint(folder / "checkpoints", world):
        checkpoint, manifest = newest
        earlier = build_config(manifest.run.settings, {})
        advice = fork_advice(earlier, config, manifest.step)
        reject_changed_settings(_changes_that_forbid_resuming(earlier, config), config, advice)
        origin = world.run_on_main(lambda: read_fork_origin(folder))
        return ResumePoint(
            wandb_id=manifest.run.wandb_id,
            history=[line for line in history if line["step"] <= manifest.step],
            checkpoint=checkpoint,
            manifest=manifest,
            finished_at=finished_at,
            patience_from=manifest.run.patience_from,
            fork_step=origin.step if origin else None,
        )

    if finished_at is not None:
        raise UserError(f"output_dir {folder} holds a finished run with no checkpoint, so it cannot be made longer.")
    world.run_on_main(lambda: reject_foreign_files(folder))
    wandb_id = world.run_on_main(lambda: _wandb_id(config, restarted=logged_steps > 0))
    return ResumePoint(wandb_id)


def plan_order(config: Config, sizes: Sequence[int], start: ResumePoint) -> DataOrder:
    """Return the order in which the job draws its training rows, continuing from `start`.

    `sizes` has the number of examples of each source. Raise a `UserError` if the settings make the run shorter than it
    already is, or leave a fork or a finished run nothing more to train on.
    """
    drawn = start.manifest.rows_drawn if start.manifest else 0
    order = DataOrder.from_config(config, sizes, start.step, drawn)
    if start.parent and order.draws <= drawn:
        raise UserError(
            f"train.fork_from goes on after step {start.step}, by which {drawn} rows were drawn, and train.epochs "
            f"gives {order.draws}. It counts the parent's epochs too, so raise it, or fork an earlier checkpoint."
        )
    adds_no_steps = start.finished_at is not None and order.steps <= start.finished_at
    if order.draws < drawn or adds_no_steps:
        length_setting = "train.steps" if config.train.epochs is None else "train.epochs"
        raise UserError(
            f"output_dir {config.output_dir} holds a run of {start.finished_at or start.step} steps, and "
            f"{length_setting} now gives {order.steps}. Raise it to go on, or choose another --output_dir."
        )
    return order


def rewind_folder(config: Config, start: ResumePoint) -> None:
    """Put the run folder back as it was at `start`, so that the job can append to it.

    Partial files and later log lines are deleted. Damaged checkpoints, an earlier `final/` and outdated scores are
    kept under other names. A kill at any point leaves a folder that the next job can rewind. Only the main rank calls
    it.
    """
    folder = Path(config.output_dir)
    with explaining_write_errors(folder):
        for leftover in (folder / "checkpoints").glob(f"step-*{PARTIAL}"):
            shutil.rmtree(leftover)
        shutil.rmtree(folder / STAGING_FOLDER, ignore_errors=True)
        for step, checkpoint in list_checkpoints(folder / "checkpoints").items():
            if step > start.step:  # the job would have started from it, if it were intact
                renamed = _set_aside(checkpoint, "damaged")
                log.warning(f"The damaged checkpoint is set aside as {renamed}.")
        if start.finished_at is not None:
            renamed = _set_aside(folder / "final", f"step-{start.finished_at}")
            log.info(f"The earlier result is now {renamed}.")

        # Without a checkpoint, even the evaluation of step 0 is removed.
        last_kept_step = start.step if start.manifest else -1
        for name in (METRICS_FILE, ROLLOUTS_FILE):
            rewind_records(folder / name, last_kept_step)
        rewind_samples(folder, start.step)
        rewind_verdicts(folder, last_kept_step)
        if start.has_outdated_scores:
            target = _free_name(folder / "scores", f"step-{start.step}")
            set_scores_aside(folder, target)
            log.info(f"The earlier scores, their verdicts and their best checkpoint are now in {target}.")

        if config.logging.wandb != "disabled":
            (folder / _WANDB_ID_FILE).parent.mkdir(exist_ok=True)
            replace_text(folder / _WANDB_ID_FILE, start.wandb_id)


def _changes_that_forbid_resuming(earlier: Config, config: Config) -> Iterator[str]:
    """Yield a sentence about each changed setting with which the `earlier` run cannot be resumed.

    The paths of models and data may change, since their content is compared instead. So may the run's length, under a
    constant learning rate.
    """
    # These models cannot be compared by content: `live` and `ema` are not paths, and a server's weights are not here.
    unhashed_models = set()
    for settings in (earlier, config):
        for role, teacher in settings.all_teachers.items():
            if teacher.update_rate or teacher.url:
                unhashed_models.add(f"{role}.model")

    schedule = config.train.lr_schedule
    for key, change in changed_settings(earlier, config).items():
        may_change = generic_key(key) in SOURCE_SETTINGS + LENGTH_SETTINGS and key not in unhashed_models
        if not may_change:
            yield change
        elif key in LENGTH_SETTINGS and schedule != "constant":
            yield f"{change}, which changes the {schedule} train.lr_schedule"


def _last_job_config(config: Config) -> Config:
    """Load the config.yaml that the last job wrote to `output_dir`, or raise a `UserError` if there is none."""
    path = Path(config.output_dir, _CONFIG_FILE)
    if not path.is_file():
        raise UserError(f"output_dir {path.parent} holds results, but no config.yaml. Choose another --output_dir.")
    return load_config(str(path.absolute()))


def _final_checkpoint_config(folder: Path) -> Config | None:
    """Return the settings in the checkpoint of a run's last logged step, or None if that is missing or damaged."""
    last_step = max((line["step"] for line in read_metrics(folder)), default=0)
    with suppress(DamagedCheckpoint):
        if checkpoint := list_checkpoints(folder / "checkpoints").get(last_step):
            return build_config(read_manifest(checkpoint).run.settings, {})
    return None


def reject_foreign_files(folder: Path) -> None:
    """Raise a `UserError` if `folder` has files that a run would overwrite, and opsd did not write them."""
    existing_outputs = [name for name in _OUTPUTS if (folder / name).exists()]
    # config.yaml is the first file that a job writes, so it shows whose the others are.
    if existing_outputs and not _is_written_by_opsd(folder / _CONFIG_FILE):
        names = " and ".join(existing_outputs)
        raise UserError(
            f"output_dir {folder} holds {names}, which opsd did not write and would overwrite. "
            "Move what is yours, or choose another --output_dir."
        )


def _is_written_by_opsd(config_file: Path) -> bool:
    """Return whether a config.yaml is a job's own. Unlike a user's, that has every setting and no comment."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        text = config_file.read_text(encoding="utf-8")
        settings = yaml.safe_load(text)
        has_all_settings = "logging" in settings and "adam_epsilon" in settings["train"]
        return has_all_settings and text == yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return False


def _wandb_id(config: Config, restarted: bool) -> str:
    """Return the W&B run id for a job that starts at step 0.

    `restarted` means that the last job was killed before its first checkpoint. This job then keeps that one's id, and
    a `UserError` is raised if the settings differ.
    """
    if restarted:
        changes = changed_settings(_last_job_config(config), config)
        reject_changed_settings(changes.values(), config)
        log.warning("The last job left no checkpoint, so training starts again from step 1.")
        id_file = Path(config.output_dir, _WANDB_ID_FILE)
        if id_file.is_file():
            return id_file.read_text().strip()
    return new_wandb_id()


def new_wandb_id(taken: str | None = None) -> str:
    """Return `$WANDB_RUN_ID`, or a random id if that is unset or is `taken`, as by a fork's parent."""
    requested_id = os.environ.get("WANDB_RUN_ID")
    if requested_id and requested_id != taken:
        return requested_id
    return secrets.token_hex(6)


def _set_aside(folder: Path, label: str) -> Path:
    """Rename a folder to the unused name `FOLDER.LABEL`, and return its new path."""
    return folder.rename(_free_name(folder, label))


def _free_name(folder: Path, label: str) -> Path:
    """Return the path `FOLDER.LABEL`, with underscores appended until nothing has that name."""
    target = folder.with_name(f"{folder.name}.{label}")
    while target.exists():
        target = target.with_name(f"{target.name}_")
    return target
