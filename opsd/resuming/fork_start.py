"""The start of a fork: copying what it needs of its parent run, and making that the beginning of its own folder.

The copy comes first, since a parent that is still running may delete the checkpoint while the fork loads its models.
It stays in a staging folder until all inputs are checked. From then on the fork does not need its parent.
"""

import json
import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from opsd.atomic_io import PARTIAL, explaining_write_errors, flush, replace_text
from opsd.checkpoints import (
    DamagedCheckpoint,
    Manifest,
    RunIdentity,
    copy_checkpoint,
    list_checkpoints,
    publish_copy,
    read_manifest_on_all_ranks,
    saved_teachers,
)
from opsd.config import Config, build_config
from opsd.distributed import World
from opsd.errors import UserError, as_user_error
from opsd.identity import read_identity
from opsd.reporting import (
    METRICS_FILE,
    ROLLOUTS_FILE,
    VERDICTS_FOLDER,
    ForkOrigin,
    read_fork_origin,
    read_metrics,
    rewind_verdicts,
    write_fork_origin,
)
from opsd.resuming.folder_claim import STAGING_FOLDER
from opsd.resuming.fork_checks import validate_fork_settings
from opsd.resuming.fork_origin import ForkSource, Parent
from opsd.resuming.resume_point import ResumePoint, new_wandb_id, reject_foreign_files
from opsd.scores import is_evaluation

log = logging.getLogger(__name__)

_STAGED_CHECKPOINT = "checkpoint"
_LOG_FOLDERS = (VERDICTS_FOLDER, "samples")


def stage_fork(config: Config, world: World) -> ResumePoint:
    """Copy the parent's checkpoint and logs into the fork's staging folder, and return the point to start from.

    Every rank must call it.
    """
    folder = Path(config.output_dir)
    staging = folder / STAGING_FOLDER
    source = world.run_on_main(lambda: _choose_source(config))
    checkpoint, manifest = _copy_newest_intact(source, staging, config, world)
    history = world.run_on_main(lambda: [line for line in read_metrics(source.run) if line["step"] <= manifest.step])
    world.run_on_main(lambda: _copy_logs(source.run, staging))
    scored_under = world.run_on_main(lambda: read_identity(source.run)) or manifest.run
    origin = ForkOrigin(run=source.run, checkpoint=checkpoint, step=manifest.step)
    return ResumePoint(
        wandb_id=world.run_on_main(lambda: new_wandb_id(taken=manifest.run.wandb_id)),
        history=history,
        checkpoint=staging / _STAGED_CHECKPOINT,
        manifest=manifest,
        fork_step=manifest.step,
        parent=Parent(origin, scored_under),
    )


def begin_fork(start: ResumePoint, identity: RunIdentity, files: Mapping[str, bytes], config: Config) -> ResumePoint:
    """Move a fork's staged checkpoint and logs into its run folder, and return `start` with the checkpoint's new place.

    The checkpoint gets the fork's `identity`, and `files` in place of the parent's. It moves last, so after a kill
    before that, the next job stages the fork again. Only the main rank calls it.
    """
    assert start.parent and start.manifest
    folder = Path(config.output_dir)
    staging = folder / STAGING_FOLDER
    with explaining_write_errors(folder):
        write_fork_origin(folder, start.parent.origin)
        if not any(is_evaluation(line) for line in start.history):
            rewind_verdicts(staging, -1)  # the fork keeps none of its parent's scores, so it keeps no verdicts
        (staging / ROLLOUTS_FILE).replace(folder / ROLLOUTS_FILE)
        for name in _LOG_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
            if any((staging / name).iterdir()):
                (staging / name).rename(folder / name)
        replace_text(folder / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in start.history))
        for leftover in (folder / "checkpoints").glob(f"step-*{PARTIAL}"):
            shutil.rmtree(leftover)
    manifest = start.manifest.model_copy(update={"run": identity})
    checkpoint, manifest = publish_copy(staging / _STAGED_CHECKPOINT, manifest, files, folder / "checkpoints")
    return replace(start, checkpoint=checkpoint, manifest=manifest, parent=None)


def _choose_source(config: Config) -> ForkSource:
    """Return the run or checkpoint to fork from, after checking that the fork would overwrite none of the user's files.

    A fork that was killed as it began takes the same checkpoint again, if that still exists.
    """
    assert config.train.fork_from
    folder = Path(config.output_dir)
    source = ForkSource.named(config.train.fork_from)
    origin = read_fork_origin(folder)
    if origin is None:
        reject_foreign_files(folder)
        for name in _LOG_FOLDERS:
            if (folder / name).exists() and not (folder / METRICS_FILE).exists():
                raise UserError(
                    f"output_dir {folder} holds {name}, which opsd did not write and would overwrite. Move it, or "
                    "choose another --output_dir."
                )
    elif source.is_source_of(origin) and origin.checkpoint.exists():
        return replace(source, checkpoint=origin.checkpoint)
    return source


def _copy_newest_intact(source: ForkSource, staging: Path, config: Config, world: World) -> tuple[Path, Manifest]:
    """Copy the checkpoint to fork from into `staging`, and return its original folder and the copy's manifest.

    If `source` is a whole run, its checkpoints are tried newest first, since one may be damaged or be deleted during
    the copy. Every rank must call it.
    """
    failed: list[Path] = []
    while True:
        checkpoint = source.checkpoint or world.run_on_main(lambda: _last_checkpoint(source.run, excluding=failed))
        if checkpoint is None:
            raise UserError(f"train.fork_from: each checkpoint in {source.run} is damaged.")
        world.run_on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
        try:
            manifest = read_manifest_on_all_ranks(checkpoint, world)
            validate_fork_settings(manifest, config)
            teachers = _teacher_weight_sources(manifest, config)
            return checkpoint, copy_checkpoint(checkpoint, manifest, staging / _STAGED_CHECKPOINT, teachers, world)
        except DamagedCheckpoint as damage:
            still_exists = world.run_on_main(checkpoint.exists)
            if source.checkpoint:
                problem = str(damage) if still_exists else f"{checkpoint} was deleted while it was being copied."
                raise UserError(f"train.fork_from: {problem}") from None
            if still_exists:
                log.warning(damage)
            failed.append(checkpoint)


def _last_checkpoint(run: Path, excluding: Collection[Path]) -> Path | None:
    """Return a run's newest checkpoint that is not in `excluding`, or None."""
    for checkpoint in reversed(list_checkpoints(run / "checkpoints").values()):
        if checkpoint not in excluding:
            return checkpoint
    return None


def _teacher_weight_sources(manifest: Manifest, config: Config) -> dict[str, str | None]:
    """Map each of the fork's teachers that checkpoints keep to the role under which the parent saved its weights.

    Checkpoints keep EMA teachers, and live ones that lag behind the student. None stands for a teacher that starts as
    a copy of the student, since it is new or was of another kind.
    """
    parent_teachers = build_config(manifest.run.settings, {}).all_teachers
    # Teachers with the same update rule are saved once, under the role of the first.
    role_by_rule = {}
    for role in saved_teachers(manifest):
        saved_teacher = parent_teachers[role]
        role_by_rule[saved_teacher.update_rate, saved_teacher.update_every] = role

    sources: dict[str, str | None] = {}
    for role, teacher in config.all_teachers.items():
        if teacher.model == "ema" or teacher.update_every > 1:
            parent_teacher = parent_teachers.get(role)
            sources[role] = None
            if parent_teacher is not None and parent_teacher.model == teacher.model:
                sources[role] = role_by_rule.get((parent_teacher.update_rate, parent_teacher.update_every))
    return sources


def _copy_logs(run: Path, staging: Path) -> None:
    """Copy a parent run's rollouts, samples and verdicts into `staging`.

    All steps are copied. `rewind_folder` later removes those after the fork's step.
    """
    with as_user_error(f"train.fork_from: cannot copy the logs of {run}", OSError):
        (staging / ROLLOUTS_FILE).touch()
        paths = [run / ROLLOUTS_FILE]
        for name in _LOG_FOLDERS:
            (staging / name).mkdir()
            paths += [path for path in (run / name).glob("step-*") if not path.name.endswith(PARTIAL)]
        for path in paths:
            try:
                copy = shutil.copyfile(path, staging / path.relative_to(run))
                flush(copy)
            except FileNotFoundError:  # the parent logs no samples, or has just thinned them out
                continue
