"""The dotted keys of all settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from opsd.config.fields import Section
from opsd.config.schema import Config


def _walk(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if (inner := section_in(field.annotation)) and name != "teachers":  # those have the keys of `teacher`
            yield from _walk(inner, f"{prefix}{name}.{'NAME.' * (get_origin(field.annotation) is dict)}")


def section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


FIELDS = dict(_walk(Config))
SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key} | {"teachers"}
_NAMED = {"teachers": "teacher", "loss.objectives": "loss.objectives.NAME", "reward.cases": "reward.cases.NAME"}


def generic_key(key: str) -> str:
    """A named teacher's setting as that of `teacher`, and an objective's or a reward case's with NAME for its name."""
    for prefix, generic in _NAMED.items():
        # A name may hold dots, so it ends where a known key begins.
        keys = "|".join(each.removeprefix(f"{generic}.") for each in FIELDS if each.startswith(f"{generic}."))
        key = re.sub(rf"^{prefix}\..+?(?=\.({keys})(\.|$)|$)", generic, key)
    return key


def with_value(node: Any, path: Sequence[str], value: Any) -> Any:
    """A copy of nested mappings with `value` at `path`."""
    if not path:
        return value
    children = dict(node) if isinstance(node, Mapping) else {}
    children[path[0]] = with_value(children.get(path[0]), path[1:], value)
    return children


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested mappings under dotted keys. An empty one is a value."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
