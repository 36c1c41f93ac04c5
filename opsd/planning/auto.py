"""Settles the settings that are `auto`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opsd.config import Config
from opsd.planning.cluster import Cluster
from opsd.planning.memory import estimate
from opsd.planning.workload import Workload

BUDGET = "train.max_tokens_per_micro_batch"
CACHE = "rollout.max_cache_tokens"
CHECKPOINTING = "train.activation_checkpointing"
BUDGETS = [2**power for power in range(15, 7, -1)]
CACHES = [2**power for power in range(22, 9, -1)]
BUSY_TOKENS = 4096  # a smaller micro-batch leaves a GPU idle, which costs more than checkpointing does


def leanest(config: Config) -> dict[str, Any]:
    """For each setting that is `auto`, the value that takes least memory."""
    options = (
        (BUDGET, config.train.max_tokens_per_micro_batch, BUDGETS[-1]),
        (CACHE, config.rollout.max_cache_tokens, CACHES[-1]),
        (CHECKPOINTING, config.train.activation_checkpointing, True),
    )
    return {key: lean for key, value, lean in options if value == "auto"}


def leanest_of(choices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: (max if key == CHECKPOINTING else min)(each[key] for each in choices) for key in choices[0]}


def has_auto(config: Config) -> bool:
    return bool(leanest(config))


def settle_auto(workload: Workload, config: Config, cluster: Cluster) -> tuple[Config, dict[str, Any]]:
    """The largest budget and cache that fit, or else the smallest. Checkpointing is for when the budget would be poor.

    Nothing depends on what is free at the moment, so the same devices always get the same values.
    """
    chosen = leanest(config)
    # A group that is split reads its prompt again, which matters where the prompt is much of it.
    good = max(BUSY_TOKENS, min(workload.longest_group, 4 * workload.longest_prompt))

    def fits(settings: Mapping[str, Any]) -> bool:
        return estimate(workload, changed(config, {**chosen, **settings}), cluster).fits

    if CHECKPOINTING in chosen:
        trial = {BUDGET: min(BUDGETS[0], 2 ** math.ceil(math.log2(good)))} if BUDGET in chosen else {}
        chosen[CHECKPOINTING] = not fits({CHECKPOINTING: False, **trial})
    for key, values in ((BUDGET, BUDGETS), (CACHE, CACHES)):
        if key in chosen:
            chosen[key] = next((value for value in values if fits({key: value})), values[-1])
    return changed(config, chosen), chosen


def changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """Without validation: a search makes thousands, and vLLM is suggested before its address is known."""
    for key, value in settings.items():
        owner, _, name = key.rpartition(".")
        if owner.startswith("teachers."):
            teacher = config.all_teachers[owner].model_copy(update={name: value})
            config = config.model_copy(
                update={"teachers": config.teachers | {owner.removeprefix("teachers."): teacher}}
            )
        else:
            config = config.model_copy(update={owner: getattr(config, owner).model_copy(update={name: value})})
    return config
