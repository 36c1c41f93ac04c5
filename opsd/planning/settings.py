"""The settings that a plan may choose, and which of them a config leaves to it."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from opsd.config import Config

BUDGET = "train.max_tokens_per_micro_batch"
CHECKPOINTING = "train.activation_checkpointing"
CACHE = "rollout.max_cache_tokens"
MERGING = "rollout.merge_weights"
CHUNK = "loss.chunk_tokens"

LEANEST: Mapping[str, Any] = {BUDGET: 256, CHECKPOINTING: True, CACHE: 1024, MERGING: False, CHUNK: 64}
# For a run that cannot be planned. Checkpointing stays off, since not every model has it.
UNPLANNED: Mapping[str, Any] = {BUDGET: 4096, CHECKPOINTING: False, CACHE: 65536, MERGING: False, CHUNK: 256}


def with_gpu_defaults(config: Config) -> Config:
    """Return the config as a GPU reads it, with `auto` for each of these settings that is not set."""
    unset = [key for key in LEANEST if attrgetter(key)(config) is None]
    if config.train.gradient_accumulation_steps is not None:
        unset.remove(BUDGET)
    return changed(config, dict.fromkeys(unset, "auto"))


def open_settings(config: Config, has_gpus: bool) -> list[str]:
    """Return the keys that a plan must choose. Merging is `auto` by default, which must not make a CPU plan."""
    keys = [key for key in LEANEST if has_gpus or key != MERGING]
    return [key for key in keys if attrgetter(key)(config) == "auto"]


def for_evaluation(config: Config) -> Config:
    """Return the config of a GPU job that trains nothing, in which only sampling's settings are left open."""
    return changed(with_gpu_defaults(config), {CHECKPOINTING: False, CHUNK: config.loss.chunk_size})


def leanest_of(choices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return, for each setting, the one of several ranks' values that takes least memory."""
    leanest = {}
    for key in choices[0]:
        values = [choice[key] for choice in choices]
        leanest[key] = max(values) if key == CHECKPOINTING else min(values)
    return leanest


def changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy with other values, by dotted key.

    They are not validated: a search makes thousands of copies, and vLLM is suggested before its address is known.
    """
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if section.startswith("teachers."):
            teacher = config.all_teachers[section].model_copy(update={name: value})
            teachers = config.teachers | {section.removeprefix("teachers."): teacher}
            config = config.model_copy(update={"teachers": teachers})
        else:
            config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config
