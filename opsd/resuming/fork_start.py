"""Starts a fork: copies what it needs of its parent, and makes that the beginning of its own folder.

The copy comes first, since a parent that is still running may delete the checkpoint while the fork loads its models.
It waits in a staging folder until all inputs are checked. From then on the fork needs its parent no more.
"""

import json
import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from opsd.atomic_io import PARTIAL, flush, replace_text, writing_to
from opsd.checkpoints import (
    Damaged,
    Manifest,
    RunIdentity,
    copy_checkpoint,
    list_checkpoints,
    publish_copy,
    read_shared_manifest,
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
from opsd.resuming.fork_checks import refuse_fork_settings
from opsd.resuming.fork_origin import ForkSource, Parent
from opsd.resuming.resume_point import ResumePoint, new_wandb_id, refuse_others_files
from opsd.scores import is_evaluation

log = logging.getLogger(__name__)

_COPY = "checkpoint"
_LOG_FOLDERS = (VERDICTS_FOLDER, "samples")


def stage_fork(config: Config, world: World) -> ResumePoint:
    """Copy the parent's checkpoint and logs into the staging folder, and return the point to start from."""
    folder = Path(config.output_dir)
    staging = folder / STAGING_FOLDER
    source = world.run_on_main(lambda: _source_of(config))
    checkpoint, manifest = _copy_last_whole(source, staging, config, world)
    history = world.run_on_main(lambda: [line for line in read_metrics(source.run) if line["step"] <= manifest.step])
    world.run_on_main(lambda: _copy_logs(source.run, staging))
    scored_under = world.run_on_main(lambda: read_identity(source.run)) or manifest.run
    origin = ForkOrigin(run=source.run, checkpoint=checkpoint, step=manifest.step)
    return ResumePoint(
        wandb_id=world.run_on_main(lambda: new_wandb_id(taken=manifest.run.wandb_id)),
        history=history,
        checkpoint=staging / _COPY,
        manifest=manifest,
        fork_step=manifest.step,
        parent=Parent(origin, scored_under),
    )


def begin_fork(start: ResumePoint, identity: RunIdentity, files: Mapping[str, bytes], config: Config) -> ResumePoint:
    """Move what is staged into the run folder, and return the point to start from there. Only the main rank calls it.

    The checkpoint comes last. After a kill before it, the next job stages the fork again.
    """
    assert start.parent and start.manifest
    folder = Path(config.output_dir)
    staging = folder / STAGING_FOLDER
    with writing_to(folder):
        write_fork_origin(folder, start.parent.origin)
        if not any(map(is_evaluation, start.history)):
            rewind_verdicts(staging, -1)
        (staging / ROLLOUTS_FILE).replace(folder / ROLLOUTS_FILE)
        for name in _LOG_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
            if any((staging / name).iterdir()):
                (staging / name).rename(folder / name)
        replace_text(folder / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in start.history))
        for leftover in (folder / "checkpoints").glob(f"step-*{PARTIAL}"):
            shutil.rmtree(leftover)
    manifest = start.manifest.model_copy(update={"run": identity})
    checkpoint, manifest = publish_copy(staging / _COPY, manifest, files, folder / "checkpoints")
    return replace(start, checkpoint=checkpoint, manifest=manifest, parent=None)


def _source_of(config: Config) -> ForkSource:
    """Return what to copy. A fork that was killed as it began takes the same checkpoint again, if it can."""
    assert config.train.fork_from
    folder = Path(config.output_dir)
    source = ForkSource.named(config.train.fork_from)
    origin = read_fork_origin(folder)
    if origin is None:
        refuse_others_files(folder)
        for name in _LOG_FOLDERS:
            if (folder / name).exists() and not (folder / METRICS_FILE).exists():
                raise UserError(
                    f"output_dir {folder} holds {name}, which opsd did not write and would overwrite. Move it, or "
                    "choose another --output_dir."
                )
    elif source.is_source_of(origin) and origin.checkpoint.exists():
        return replace(source, checkpoint=origin.checkpoint)
    return source


def _copy_last_whole(source: ForkSource, staging: Path, config: Config, world: World) -> tuple[Path, Manifest]:
    """Copy the source's checkpoint. Of a run's, one that is damaged or was pruned meanwhile gives way to another."""
    failed: list[Path] = []
    while checkpoint := source.checkpoint or world.run_on_main(lambda: _last_checkpoint(source.run, but=failed)):
        world.run_on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
        try:
            manifest = read_shared_manifest(checkpoint, world)
            refuse_fork_settings(manifest, config)
            teachers = _teachers_sources(manifest, config)
            return checkpoint, copy_checkpoint(checkpoint, manifest, staging / _COPY, teachers, world)
        except Damaged as damage:
            is_there = world.run_on_main(checkpoint.exists)
            if source.checkpoint:
                problem = str(damage) if is_there else f"{checkpoint} was deleted while it was being copied."
                raise UserError(f"train.fork_from: {problem}") from None
            if is_there:
                log.warning(damage)
            failed.append(checkpoint)
    raise UserError(f"train.fork_from: each checkpoint in {source.run} is damaged.")


def _last_checkpoint(run: Path, but: Collection[Path]) -> Path | None:
    saved = list_checkpoints(run / "checkpoints").values()
    return next((checkpoint for checkpoint in reversed(saved) if checkpoint not in but), None)


def _teachers_sources(manifest: Manifest, config: Config) -> dict[str, str | None]:
    """Map each of the fork's teachers that checkpoints keep to the role under which the parent kept its weights.

    None stands for a teacher that begins as the student, since it is new or was of another kind.
    """
    earlier = build_config(manifest.run.settings, {}).all_teachers
    # Teachers that move alike are kept once, under the role of the first.
    saved_as = {(earlier[role].update_rate, earlier[role].update_every): role for role in saved_teachers(manifest)}
    sources: dict[str, str | None] = {}
    for role, teacher in config.all_teachers.items():
        if teacher.model == "ema" or teacher.update_every > 1:
            before = earlier.get(role)
            sources[role] = None
            if before is not None and before.model == teacher.model:
                sources[role] = saved_as.get((before.update_rate, before.update_every))
    return sources


def _copy_logs(run: Path, staging: Path) -> None:
    """Copy the parent's samples and verdicts. `rewind_folder` cuts off those that follow the fork's step."""
    with as_user_error(f"train.fork_from: cannot copy the logs of {run}", OSError):
        (staging / ROLLOUTS_FILE).touch()
        paths = [run / ROLLOUTS_FILE]
        for name in _LOG_FOLDERS:
            (staging / name).mkdir()
            paths += [path for path in (run / name).glob("step-*") if not path.name.endswith(PARTIAL)]
        for path in paths:
            try:
                flush(shutil.copyfile(path, staging / path.relative_to(run)))
            except FileNotFoundError:  # the parent logs no samples, or has just thinned them out
                continue
