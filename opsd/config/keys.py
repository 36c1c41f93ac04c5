"""The dotted keys of all settings, such as `train.steps`, and helpers for nested mappings of settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from opsd.config.fields import Section
from opsd.config.schema import Config


def _walk_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the pydantic field of every setting in `section`, including nested ones."""
    for name, field in section.model_fields.items():
        key = prefix + name
        yield key, field
        subsection = section_in(field.annotation)
        # Named teachers have the keys of `teacher`, so they are not listed again.
        if subsection and name != "teachers":
            yield from _walk_fields(subsection, nested_prefix(key, field))


def nested_prefix(key: str, field: FieldInfo) -> str:
    """Return the prefix of the dotted keys nested under the setting `key`.

    Where the setting maps names of the user's choice to sections, `NAME` stands for the name.
    """
    if get_origin(field.annotation) is dict:
        return f"{key}.NAME."
    return f"{key}."


def section_in(annotation: Any) -> type[Section] | None:
    """Return the first `Section` class in a type annotation, looking inside unions and containers, or `None`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    for argument in get_args(annotation):
        if section := section_in(argument):
            return section
    return None


FIELDS = dict(_walk_fields(Config))  # every setting, by dotted key
# The top-level keys that have settings nested under them.
SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key} | {"teachers"}
# For each setting that maps the user's names to sections, the key in `FIELDS` that stands for any of its entries.
_GENERIC_ENTRIES = {
    "teachers": "teacher",
    "loss.objectives": "loss.objectives.NAME",
    "reward.cases": "reward.cases.NAME",
}


def generic_key(key: str) -> str:
    """Return a dotted key as `FIELDS` spells it, without the names that the user chose.

    `teachers.big.model` becomes `teacher.model`, and `loss.objectives.mine.reduction` becomes
    `loss.objectives.NAME.reduction`, as for `reward.cases`. Any other key is returned unchanged.
    """
    for mapping_key, generic_entry in _GENERIC_ENTRIES.items():
        entry_prefix = f"{generic_entry}."
        subkeys = [known.removeprefix(entry_prefix) for known in FIELDS if known.startswith(entry_prefix)]
        any_subkey = "|".join(subkeys)
        # The user's name may contain dots, so it runs up to the first known subkey, or to the end.
        key = re.sub(rf"^{mapping_key}\..+?(?=\.({any_subkey})(\.|$)|$)", generic_entry, key)
    return key


def with_value(node: Any, path: Sequence[str], value: Any) -> Any:
    """Return a copy of the nested mappings `node` with `value` stored under the sequence of keys `path`.

    Only the mappings along `path` are copied. One that is missing, or is not a mapping, starts out empty.
    """
    if not path:
        return value
    children = dict(node) if isinstance(node, Mapping) else {}
    children[path[0]] = with_value(children.get(path[0]), path[1:], value)
    return children


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested dictionaries with its dotted key. An empty dictionary counts as a leaf."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
