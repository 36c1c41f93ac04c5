"""What to say of an unknown setting: a near name of ours, or our name for another trainer's setting."""

import re
from collections.abc import Mapping
from typing import Any

from opsd.config.keys import FIELDS, flatten, generic_key
from opsd.config.other_trainers import by_their_key
from opsd.errors import nearest

# Keys that lie deeper, such as `name` and `path`, are too common to tell where a misplaced one belongs.
_MAIN_KEYS = [key for key in FIELDS if key.count(".") <= 1 and not key.startswith("callbacks.")]
_PARENTS = {key.rpartition(".")[0] for key in FIELDS}


def is_another_trainers(key: str) -> bool:
    return key not in FIELDS and key in by_their_key()


def describe_unknown(key: str, value: Any = None) -> str:
    """A section of another trainer's, such as verl's `trainer`, is taken key by key."""
    within = [name for name, _ in flatten(value, f"{key}.")] if isinstance(value, Mapping) else []
    names = within if any(map(is_another_trainers, within)) and not is_another_trainers(key) else [key]
    return "\n".join(f"Unknown setting {name}.{_hint(name)}" for name in names)


def _hint(key: str) -> str:
    if is_another_trainers(key):
        return _counterpart(key)
    section, _, leaf = key.rpartition(".")
    if generic_key(section) not in _PARENTS:
        section = re.sub(r"\.\d+$", "", section)  # a list's entries have the list's keys
    found = _ending_in(leaf)
    if not found and (theirs := _their_key_in(key)):
        return _counterpart(theirs)
    beside = [_leaf(each) for each in FIELDS if each.rpartition(".")[0] == generic_key(section)]
    longer = [each for each in beside if each.startswith(f"{leaf}_")]
    found = found or [f"{section}.{each}".lstrip(".") for each in longer or filter(None, [nearest(leaf, beside)])]
    found = found or _ending_in(nearest(leaf, map(_leaf, _MAIN_KEYS)))
    return f" Did you mean {' or '.join(found)}?" if found else " docs/settings.md lists them all."


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _ending_in(leaf: str | None) -> list[str]:
    return [key for key in _MAIN_KEYS if _leaf(key) == leaf]


def _their_key_in(key: str) -> str | None:
    """Another trainer's name under one of our sections, as in `train.max_steps` or `rollout.n`."""
    parts, known = key.split("."), by_their_key()
    for ending in (parts[start:] for start in range(len(parts))):
        if (flat := "_".join(ending)) in known:
            return flat
        for theirs, counterpart in known.items():
            # A last word such as `path` means many things, so it counts only in the section of its counterpart.
            is_in_place = len(parts) == 1 or (counterpart.ours or "").startswith(f"{parts[0]}.")
            if is_in_place and theirs.endswith((f".{flat}", f".{'.'.join(ending)}")):
                return theirs
    return None


def _counterpart(key: str) -> str:
    found = by_their_key()[key]
    trainers = " and ".join(found.trainers_with(key))
    if found.ours:
        return f" Did you mean {found.ours}? It stands for {key} of {trainers}. {found.note}".rstrip()
    return f" opsd has nothing like {key} of {trainers}. {found.note}"
