"""The error for an unknown setting, which suggests a similar key, or opsd's key for another trainer's setting."""

import re
from collections.abc import Mapping
from typing import Any

from opsd.config.keys import FIELDS, flatten, generic_key
from opsd.config.other_trainers import counterparts_by_key
from opsd.errors import nearest

# The keys to suggest for one in the wrong section. Deeper ones, such as `name` and `path`, occur in too many places.
_MAIN_KEYS = [key for key in FIELDS if key.count(".") <= 1 and not key.startswith("callbacks.")]
_PARENT_KEYS = {key.rpartition(".")[0] for key in FIELDS}


def is_other_trainers_key(key: str) -> bool:
    """Return whether `key` is a setting of TRL, verl or ms-swift, and not one of opsd."""
    return key not in FIELDS and key in counterparts_by_key()


def describe_unknown(key: str, value: Any = None) -> str:
    """Return the error message for the unknown setting `key`, with a suggestion of what was meant.

    If `value` is a whole section of another trainer's config, such as verl's `trainer`, each of its keys gets a line.
    """
    unknown_keys = [key]
    if isinstance(value, Mapping):
        nested_keys = [nested_key for nested_key, _ in flatten(value, f"{key}.")]
        has_foreign_keys = any(is_other_trainers_key(nested_key) for nested_key in nested_keys)
        if has_foreign_keys and not is_other_trainers_key(key):
            unknown_keys = nested_keys
    return "\n".join(f"Unknown setting {name}.{_suggest(name)}" for name in unknown_keys)


def _suggest(key: str) -> str:
    """Return the sentence, with a leading space, that suggests what the unknown dotted `key` should have been."""
    if is_other_trainers_key(key):
        return _suggest_counterpart(key)

    section, _, leaf = key.rpartition(".")
    if generic_key(section) not in _PARENT_KEYS:
        section = re.sub(r"\.\d+$", "", section)  # drop a list index: the entries have the list's keys

    # Try the right name in the wrong section, another trainer's name, a misspelling, and a misplaced misspelling.
    candidates = _main_keys_named(leaf)
    if not candidates:
        foreign_key = _find_other_trainers_key(key)
        if foreign_key:
            return _suggest_counterpart(foreign_key)
        candidates = _similar_keys_in_section(section, leaf)
    if not candidates:
        main_leaves = [_leaf(main_key) for main_key in _MAIN_KEYS]
        candidates = _main_keys_named(nearest(leaf, main_leaves))

    if not candidates:
        return " docs/settings.md lists them all."
    return f" Did you mean {' or '.join(candidates)}?"


def _similar_keys_in_section(section: str, leaf: str) -> list[str]:
    """Return the dotted keys in `section` whose names start with the word `leaf`, or else the one spelled like it."""
    generic_section = generic_key(section)
    section_leaves = [_leaf(key) for key in FIELDS if key.rpartition(".")[0] == generic_section]
    similar_leaves = [name for name in section_leaves if name.startswith(f"{leaf}_")]
    if not similar_leaves:
        nearest_leaf = nearest(leaf, section_leaves)
        similar_leaves = [nearest_leaf] if nearest_leaf else []
    return [f"{section}.{name}".lstrip(".") for name in similar_leaves]


def _leaf(key: str) -> str:
    """Return the last component of a dotted key."""
    return key.rpartition(".")[2]


def _main_keys_named(leaf: str | None) -> list[str]:
    """Return the top-level and section-level settings whose dotted key ends in the component `leaf`."""
    return [key for key in _MAIN_KEYS if _leaf(key) == leaf]


def _find_other_trainers_key(key: str) -> str | None:
    """Return another trainer's key that the dotted `key` ends with, or `None` if there is none.

    This recognises their names when they are written under opsd's sections, as in `train.max_steps` or `rollout.n`.
    """
    parts = key.split(".")
    counterparts = counterparts_by_key()
    for start in range(len(parts)):
        underscored_ending = "_".join(parts[start:])
        dotted_ending = ".".join(parts[start:])
        if underscored_ending in counterparts:
            return underscored_ending
        for foreign_key, counterpart in counterparts.items():
            # An ending such as `path` means many things, so it counts only in the section of its counterpart.
            opsd_key = counterpart.opsd_key or ""
            is_in_right_section = len(parts) == 1 or opsd_key.startswith(f"{parts[0]}.")
            if is_in_right_section and foreign_key.endswith((f".{underscored_ending}", f".{dotted_ending}")):
                return foreign_key
    return None


def _suggest_counterpart(key: str) -> str:
    """Return the sentences that give opsd's setting for another trainer's `key`, or say that there is none."""
    counterpart = counterparts_by_key()[key]
    trainers = " and ".join(counterpart.trainers_with(key))
    if counterpart.opsd_key:
        return f" Did you mean {counterpart.opsd_key}? It stands for {key} of {trainers}. {counterpart.note}".rstrip()
    return f" opsd has nothing like {key} of {trainers}. {counterpart.note}"
