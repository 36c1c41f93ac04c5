"""The settings in which runs differ, and whether two runs are seeds of one experiment."""

from collections.abc import Sequence
from typing import Any

from opsd.config import Config, differing_settings
from opsd.reporting.run_record import RunRecord, is_run_folder

# These only name a run or say where it logs, so they do not count. A fork's origin is given below the table.
_IGNORED_SETTINGS = ("output_dir", "logging", "train.fork_from")


def differences(runs: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """Return each setting that differs among the runs, with its value in each of them.

    A null that is left to the planner does not differ from the value that it falls back to.
    """
    differing_values = differing_settings([run.config for run in runs], _IGNORED_SETTINGS, absent="")
    effective_settings = [_plannable_settings(run.config) for run in runs]
    real_differences = {}
    for key, values in differing_values.items():
        is_plannable = key in effective_settings[0]
        if not is_plannable or len({settings[key] for settings in effective_settings}) > 1:
            real_differences[key] = values
    return real_differences


def differ_only_in_seed(first: RunRecord, second: RunRecord) -> bool:
    """Return whether two runs differ in their seed and nothing else, including the parents of any forks."""
    return differences([first, second]).keys() == {"seed"} and _have_like_origins(first, second)


def _have_like_origins(first: RunRecord, second: RunRecord) -> bool:
    """Return whether two runs have equivalent origins.

    They do if neither is a fork, or if both fork at the same step, from one parent or from two that differ only in
    seed.
    """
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


def _plannable_settings(config: Config) -> dict[str, Any]:
    """Return the settings that the planner may choose, with each null replaced by its value when nothing is planned."""
    values_and_fallbacks = {
        "train.max_tokens_per_micro_batch": (config.train.max_tokens_per_micro_batch, config.train.token_budget),
        "train.activation_checkpointing": (config.train.activation_checkpointing, False),
        "rollout.max_cache_tokens": (config.rollout.max_cache_tokens, config.rollout.cache_tokens),
        "loss.chunk_tokens": (config.loss.chunk_tokens, config.loss.chunk_size),
    }
    return {key: fallback if value is None else value for key, (value, fallback) in values_and_fallbacks.items()}
