"""Works out from the run folder where a job starts, and clears away what a killed one left."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from opsd.atomic_io import PARTIAL, exclusive_use, replace_text, writing_to
from opsd.checkpoints import Damaged, Manifest, latest_checkpoint, list_checkpoints, read_manifest
from opsd.config import Config, build_config, generic_key, load_config
from opsd.data import DataOrder
from opsd.distributed import World
from opsd.errors import UserError
from opsd.identity import IDENTITY_FILE
from opsd.reporting import (
    METRICS_FILE,
    ROLLOUTS_FILE,
    Record,
    read_metrics,
    rewind_records,
    rewind_samples,
    rewind_verdicts,
)
from opsd.resuming.earlier_scores import set_scores_aside
from opsd.resuming.run_settings import FREE_SETTINGS, LENGTH_SETTINGS, SOURCE_SETTINGS, changed_settings, refuse_changes

log = logging.getLogger(__name__)

_LOCK_FILE, _WANDB_ID_FILE = ".lock", "wandb/run-id"
_CONFIG_FILE = "config.yaml"
_OUTPUTS = (_CONFIG_FILE, METRICS_FILE, ROLLOUTS_FILE, "skipped_rows.txt", "report.html", IDENTITY_FILE)


@dataclass(frozen=True)
class ResumePoint:
    wandb_id: str
    history: Sequence[Record] = ()  # the lines of metrics.jsonl that stay
    checkpoint: Path | None = None
    manifest: Manifest | None = None
    finished_at: int | None = None  # the step that final/ is of, if a finished run is being made longer
    has_outdated_scores: bool = False  # whether the folder's evaluations were measured in another way

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0


@contextmanager
def claim_output_dir(config: Config, world: World) -> Iterator[None]:
    lock = Path(config.output_dir, _LOCK_FILE)
    with ExitStack() as held:
        world.run_on_main(lambda: held.enter_context(exclusive_use(lock)))
        with world.sync_errors():
            if not lock.exists():
                raise UserError(f"output_dir: rank {world.rank} cannot see {lock.parent}. All nodes must share it.")
        yield


def is_finished(config: Config) -> bool:
    """A finished run that is now asked for more steps does not count as finished."""
    if not Path(config.output_dir, "final").exists():
        return False
    earlier, may_differ = _last_jobs_config(config), [*FREE_SETTINGS]
    if not changed_settings(earlier, config) and (trained := _final_checkpoints_config(Path(config.output_dir))):
        # config.yaml may be the very file that this job was started with, so compare with the checkpoint's settings.
        earlier, may_differ = trained, [*FREE_SETTINGS, *SOURCE_SETTINGS]
    changes = changed_settings(earlier, config, may_differ)
    if changes.keys() & set(LENGTH_SETTINGS):
        return False
    refuse_changes(changes.values(), config)
    if idle := "".join(f"\n  {each}" for each in changed_settings(earlier, config, ["output_dir"]).values()):
        log.warning(f"These settings differ from the finished run's:{idle}")
    return True


def find_resume_point(config: Config, world: World) -> ResumePoint:
    """Only reads. `rewind_folder` changes the files, once the job is sure to start."""
    folder = Path(config.output_dir)
    history = world.run_on_main(lambda: read_metrics(folder))
    logged_steps = max((line["step"] for line in history), default=0)
    finished_at = logged_steps if world.run_on_main((folder / "final").exists) else None

    if newest := latest_checkpoint(folder / "checkpoints", world):
        checkpoint, manifest = newest
        refuse_changes(_changes_that_forbid_resuming(manifest, config), config)
        kept = [line for line in history if line["step"] <= manifest.step]
        return ResumePoint(manifest.run.wandb_id, kept, checkpoint, manifest, finished_at)
    if finished_at is not None:
        raise UserError(f"output_dir {folder} holds a finished run with no checkpoint, so it cannot be made longer.")
    world.run_on_main(lambda: _refuse_others_files(folder))
    return ResumePoint(world.run_on_main(lambda: _wandb_id(config, restarted=logged_steps > 0)))


def plan_order(config: Config, sizes: Sequence[int], start: ResumePoint) -> DataOrder:
    drawn = start.manifest.rows_drawn if start.manifest else 0
    order = DataOrder.from_config(config, sizes, start.step, drawn)
    if order.draws < drawn or (start.finished_at is not None and order.steps <= start.finished_at):
        length = "train.steps" if config.train.epochs is None else "train.epochs"
        raise UserError(
            f"output_dir {config.output_dir} holds a run of {start.finished_at or start.step} steps, and {length} "
            f"now gives {order.steps}. Raise it to go on, or choose another --output_dir."
        )
    return order


def rewind_folder(config: Config, start: ResumePoint) -> None:
    """Puts the folder as it was at `start`. A kill at any point in here leaves one that the next job can rewind."""
    folder = Path(config.output_dir)
    with writing_to(folder):
        for leftover in (folder / "checkpoints").glob(f"step-*{PARTIAL}"):
            shutil.rmtree(leftover)
        for step, damaged in list_checkpoints(folder / "checkpoints").items():
            if step > start.step:
                log.warning(f"The damaged checkpoint is set aside as {_set_aside(damaged, 'damaged')}.")
        if start.finished_at is not None:
            log.info(f"The earlier result is now {_set_aside(folder / 'final', f'step-{start.finished_at}')}.")
        for name in (METRICS_FILE, ROLLOUTS_FILE):
            rewind_records(folder / name, start.step if start.manifest else -1)
        rewind_samples(folder, start.step)
        rewind_verdicts(folder, start.step if start.manifest else -1)
        if start.has_outdated_scores:
            target = _free_name(folder / "scores", f"step-{start.step}")
            set_scores_aside(folder, target)
            log.info(f"The earlier scores, their verdicts and their best checkpoint are now in {target}.")
        if config.logging.wandb != "disabled":
            (folder / _WANDB_ID_FILE).parent.mkdir(exist_ok=True)
            replace_text(folder / _WANDB_ID_FILE, start.wandb_id)


def _changes_that_forbid_resuming(manifest: Manifest, config: Config) -> Iterator[str]:
    earlier, schedule = build_config(manifest.run.settings, {}), config.train.lr_schedule
    # `live` and `ema` are methods, not paths. A served teacher's weights cannot be compared.
    teachers = [each for settings in (earlier, config) for each in settings.all_teachers.items()]
    follow = {f"{role}.model" for role, own in teachers if own.update_rate or own.url}
    for key, change in changed_settings(earlier, config).items():
        if generic_key(key) not in SOURCE_SETTINGS + LENGTH_SETTINGS or key in follow:
            yield change
        elif key in LENGTH_SETTINGS and schedule != "constant":
            yield f"{change}, which changes the {schedule} train.lr_schedule"


def _last_jobs_config(config: Config) -> Config:
    path = Path(config.output_dir, _CONFIG_FILE)
    if not path.is_file():
        raise UserError(f"output_dir {path.parent} holds results, but no config.yaml. Choose another --output_dir.")
    return load_config(str(path.absolute()))


def _final_checkpoints_config(folder: Path) -> Config | None:
    last = max((line["step"] for line in read_metrics(folder)), default=0)
    with suppress(Damaged):
        if checkpoint := list_checkpoints(folder / "checkpoints").get(last):
            return build_config(read_manifest(checkpoint).run.settings, {})
    return None


def _refuse_others_files(folder: Path) -> None:
    """A job's first file is config.yaml. It is told from a user's by having every setting and no comment."""
    found = [name for name in _OUTPUTS if (folder / name).exists()]
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        settings = yaml.safe_load(text := (folder / _CONFIG_FILE).read_text(encoding="utf-8"))
        is_whole = "logging" in settings and "adam_epsilon" in settings["train"]
        if is_whole and text == yaml.safe_dump(settings, sort_keys=False, allow_unicode=True):
            return
    if found:
        raise UserError(
            f"output_dir {folder} holds {' and '.join(found)}, which opsd did not write and would overwrite. "
            "Move what is yours, or choose another --output_dir."
        )


def _wandb_id(config: Config, restarted: bool) -> str:
    """A job that was killed before its first checkpoint starts again, as the same run."""
    if restarted:
        refuse_changes(changed_settings(_last_jobs_config(config), config).values(), config)
        log.warning("The last job left no checkpoint, so training starts again from step 1.")
        if (path := Path(config.output_dir, _WANDB_ID_FILE)).is_file():
            return path.read_text().strip()
    return os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)


def _set_aside(folder: Path, label: str) -> Path:
    return folder.rename(_free_name(folder, label))


def _free_name(folder: Path, label: str) -> Path:
    target = folder.with_name(f"{folder.name}.{label}")
    while target.exists():
        target = target.with_name(f"{target.name}_")
    return target
