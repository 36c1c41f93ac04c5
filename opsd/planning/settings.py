"""The settings that may be `auto`, so that the planner chooses them, and helpers to change them in a config."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from opsd.config import Config

BUDGET = "train.max_tokens_per_micro_batch"
CHECKPOINTING = "train.activation_checkpointing"
CACHE = "rollout.max_cache_tokens"
MERGING = "rollout.merge_weights"
CHUNK = "loss.chunk_tokens"

# The values that take least memory, from which the planner starts.
LEANEST: Mapping[str, Any] = {BUDGET: 256, CHECKPOINTING: True, CACHE: 1024, MERGING: False, CHUNK: 64}
# The values for a run that cannot be planned. Checkpointing stays off, since not every model supports it.
FALLBACK_SETTINGS: Mapping[str, Any] = {BUDGET: 4096, CHECKPOINTING: False, CACHE: 65536, MERGING: False, CHUNK: 256}


def with_gpu_defaults(config: Config) -> Config:
    """Return the config with `auto` for each plannable setting that is unset, which is their default on a GPU.

    The micro-batch's token budget stays unset if `train.gradient_accumulation_steps` takes its place.
    """
    unset_keys = [key for key in LEANEST if attrgetter(key)(config) is None]
    if config.train.gradient_accumulation_steps is not None:
        unset_keys.remove(BUDGET)
    return override_settings(config, dict.fromkeys(unset_keys, "auto"))


def auto_keys(config: Config, has_gpus: bool) -> list[str]:
    """Return the dotted keys of the settings that are `auto`, whose values the planner must choose.

    Without GPUs, `rollout.merge_weights` is left out: it is `auto` by default, so every CPU run would need a plan.
    """
    keys = [key for key in LEANEST if has_gpus or key != MERGING]
    return [key for key in keys if attrgetter(key)(config) == "auto"]


def with_eval_defaults(config: Config) -> Config:
    """Return the config for a GPU job that only evaluates.

    As in `with_gpu_defaults`, unset settings become `auto`. Checkpointing and the loss's chunk get fixed values
    instead, so that the planner does not tune them for a training step.
    """
    training_values = {CHECKPOINTING: False, CHUNK: config.loss.chunk_size}
    return override_settings(with_gpu_defaults(config), training_values)


def leanest_settings(choices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Combine the values that several ranks chose for the `auto` settings, taking the one that needs least memory."""
    leanest = {}
    for key in choices[0]:
        values = [choice[key] for choice in choices]
        leanest[key] = max(values) if key == CHECKPOINTING else min(values)  # only checkpointing saves when it is on
    return leanest


def override_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy of the config with new values for some settings, given by dotted key.

    The values are not validated: a search makes thousands of copies, and vLLM is suggested before its URL is known.
    """
    for key, value in settings.items():
        section_name, _, name = key.rpartition(".")
        if section_name.startswith("teachers."):
            teacher = config.all_teachers[section_name].model_copy(update={name: value})
            teachers = config.teachers | {section_name.removeprefix("teachers."): teacher}
            config = config.model_copy(update={"teachers": teachers})
        else:
            section = getattr(config, section_name).model_copy(update={name: value})
            config = config.model_copy(update={section_name: section})
    return config
