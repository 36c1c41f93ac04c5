"""Where a fork comes from: the folder that `train.fork_from` names, and whether it goes with `output_dir`."""

from dataclasses import dataclass
from pathlib import Path

from opsd.checkpoints import RunIdentity, is_checkpoint, list_checkpoints
from opsd.config import Config
from opsd.errors import UserError, as_user_error
from opsd.identity import read_identity
from opsd.reporting import METRICS_FILE, ForkOrigin, read_fork_origin, read_metrics

_WEIGHTS_ALONE = "To start at step 0 from its weights alone, give it as student.model."


@dataclass(frozen=True)
class Parent:
    """What a fork needs to know of its parent run beside the checkpoint, until the fork has started."""

    origin: ForkOrigin
    scored_under: RunIdentity  # the inputs of the job that measured the parent's held-out scores


@dataclass(frozen=True)
class ForkSource:
    """The run, and perhaps the checkpoint, that `train.fork_from` names. They need not exist."""

    run: Path
    checkpoint: Path | None  # None stands for the run's newest intact one

    @classmethod
    def named(cls, name: str) -> "ForkSource":
        """Interpret a path as a run folder, its `checkpoints/` folder, or one checkpoint in or outside a run."""
        path = Path(name).expanduser().absolute()
        if "checkpoints" not in (path.name, path.parent.name):  # that folder may be a link to another disk
            path = path.resolve()
        if path.name == "checkpoints" and list_checkpoints(path):
            return cls(path.parent.resolve(), None)
        if path.parent.name == "checkpoints" and path.name.startswith("step-"):
            run = path.parent.parent.resolve()
            return cls(run, run / "checkpoints" / path.name)
        path = path.resolve()
        if is_checkpoint(path):
            return cls(path, path)  # a checkpoint outside its run stands for the run too
        return cls(path, None)

    def is_source_of(self, origin: ForkOrigin) -> bool:
        """Return whether this names the checkpoint, or else the run, that an existing fork has recorded as `origin`."""
        if self.checkpoint:
            return self.checkpoint == origin.checkpoint
        return self.run == origin.run


def is_new_fork(config: Config) -> bool:
    """Return whether the job starts from `train.fork_from`. Once a fork has a checkpoint, it resumes like any run."""
    return config.train.fork_from is not None and not _has_weights(Path(config.output_dir))


def check_fork_folders(config: Config) -> None:
    """Raise a `UserError` if `train.fork_from` and `output_dir` do not go together.

    A new fork needs a parent with a checkpoint, and a folder outside that parent. A folder that already has a run must
    be a fork of the same parent. This only reads, and runs before the folder is locked, so that no lock file lands in
    the parent.
    """
    folder = Path(config.output_dir)
    name = config.train.fork_from
    with as_user_error(f"output_dir {folder} cannot be read", OSError):
        origin = read_fork_origin(folder)
        has_weights = _has_weights(folder)
    if name is None:
        if origin and not has_weights:
            raise UserError(
                f"output_dir {folder} holds a fork of {origin.run} with no checkpoint. Set train.fork_from to start "
                "it again, or choose another --output_dir."
            )
        return

    with as_user_error(f"train.fork_from: cannot read {name}", OSError):
        source = ForkSource.named(name)
        if folder.resolve() == source.run:
            raise UserError(
                f"output_dir {folder} is the run that train.fork_from names. A fork leaves that run as it is, so "
                "choose another --output_dir."
            )
        last_inherited_step = origin.step if origin else 0
        has_trained = has_weights or any(line["step"] > last_inherited_step for line in read_metrics(folder))
        if has_trained:
            _require_same_origin(config, source, origin)
        if has_weights:
            return
        _require_checkpoint(name, source)
        if folder.resolve().is_relative_to(source.run):
            raise UserError(
                f"output_dir {folder} is inside {source.run}, which a fork leaves as it is. Choose an --output_dir "
                "outside it."
            )


def _has_weights(run_folder: Path) -> bool:
    """Return whether a run folder has a final model or any checkpoint."""
    return (run_folder / "final").exists() or bool(list_checkpoints(run_folder / "checkpoints"))


def _require_same_origin(config: Config, source: ForkSource, origin: ForkOrigin | None) -> None:
    """Raise a `UserError` unless the run in `output_dir`, which has recorded `origin`, is a fork of `source`."""
    folder = Path(config.output_dir)
    if origin is None:
        raise UserError(
            f"output_dir {folder} holds another run, which is no fork. Choose a new --output_dir for the fork, or "
            "leave train.fork_from out to go on with that run."
        )
    if source.is_source_of(origin):
        return
    # The same relative path leads elsewhere once the project's folder has moved.
    last_job = read_identity(folder)
    if last_job is None or last_job.settings["train"].get("fork_from") != config.train.fork_from:
        raise UserError(
            f"output_dir {folder} holds another run: a fork of {origin.checkpoint}, and not of "
            f"{config.train.fork_from}. Choose a new --output_dir, or set --train.fork_from null to go on with "
            "that run."
        )


def _require_checkpoint(name: str, source: ForkSource) -> None:
    """Raise a `UserError` unless `source` is a checkpoint or a run that has one. The message says what it is."""
    path = source.checkpoint or source.run
    checkpoints = list_checkpoints(source.run / "checkpoints")
    if not path.is_dir():
        problem = "is a file, and no checkpoint or run folder" if path.exists() else "does not exist"
        names = ", ".join(folder.name for folder in checkpoints.values())
        alternatives = f" That run has {names}." if checkpoints else ""
        raise UserError(f"train.fork_from: {name} {problem}.{alternatives}")
    if source.checkpoint or checkpoints:
        return
    if (path / "config.json").exists() or (path / "adapter_config.json").exists():
        has_run = bool(list_checkpoints(path.parent / "checkpoints"))
        fork_the_run = f" To fork its run, give {path.parent}." if has_run else ""
        raise UserError(
            f"train.fork_from: {name} is a model without the optimizer's state, and a fork needs a checkpoint."
            f"{fork_the_run} {_WEIGHTS_ALONE}"
        )
    if (path / "final").exists():
        raise UserError(f"train.fork_from: the run in {name} has finished and has no checkpoint. {_WEIGHTS_ALONE}")
    if (path / METRICS_FILE).exists() or (path / "config.yaml").exists():
        raise UserError(f"train.fork_from: the run in {name} has no checkpoint yet.")
    raise UserError(f"train.fork_from: {name} holds no checkpoint. Give a run folder, or one of its checkpoints.")
