"""The settings in which runs differ, and whether two runs are seeds of one experiment."""

from collections.abc import Sequence
from typing import Any

from opsd.config import Config, differing_settings
from opsd.reporting.run_record import RunRecord, is_run_folder

# These name a run, or say where it logs. A fork's origin is told below the table.
_LABELS = ("output_dir", "logging", "train.fork_from")


def differences(runs: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """Return each setting that differs, with its value in each run."""
    differing = differing_settings([run.config for run in runs], _LABELS, absent="")
    unplanned = [_without_a_plan(run.config) for run in runs]
    return {
        key: values
        for key, values in differing.items()
        if key not in unplanned[0] or len({settings[key] for settings in unplanned}) > 1
    }


def differ_only_in_seed(first: RunRecord, second: RunRecord) -> bool:
    """Return whether the seed is all that differs, also in the steps that a fork took from its parent."""
    return differences([first, second]).keys() == {"seed"} and _have_like_origins(first, second)


def _have_like_origins(first: RunRecord, second: RunRecord) -> bool:
    if first.fork is None or second.fork is None:
        return not (first.config.train.fork_from or second.config.train.fork_from)
    if first.fork == second.fork:
        return True
    step = first.fork.step
    folders = (first.fork.run, second.fork.run)
    if step != second.fork.step or not all(map(is_run_folder, folders)):
        return False
    parents = [RunRecord.read(folder, str(folder), with_samples=False) for folder in folders]
    # A folder that was used again may now hold a later fork, which is no parent of these.
    if any(parent.fork and parent.fork.step >= step for parent in parents):
        return False
    return differ_only_in_seed(*parents)


def _without_a_plan(config: Config) -> dict[str, Any]:
    """Return the settings that a planner may choose, with null as the value that applies where none does."""
    stated = {
        "train.max_tokens_per_micro_batch": (config.train.max_tokens_per_micro_batch, config.train.token_budget),
        "train.activation_checkpointing": (config.train.activation_checkpointing, False),
        "rollout.max_cache_tokens": (config.rollout.max_cache_tokens, config.rollout.cache_tokens),
        "loss.chunk_tokens": (config.loss.chunk_tokens, config.loss.chunk_size),
    }
    return {key: default if value is None else value for key, (value, default) in stated.items()}
