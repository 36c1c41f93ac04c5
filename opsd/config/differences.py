"""The settings in which runs differ."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from opsd.config.keys import generic_key, with_value
from opsd.config.schema import Config


def differing_settings(configs: Sequence[Config], ignored: Collection[str], absent: Any = None) -> dict[str, list[Any]]:
    """Each such key, with its value in each run. The routing is one value, as is a mapping that only some have."""

    def walk(key: str, values: list[Any]) -> Iterator[tuple[str, list[Any]]]:
        if generic_key(key) in ignored:
            return
        if all(isinstance(value, dict) for value in values):
            for name in dict.fromkeys(name for value in values for name in value):
                yield from walk(f"{key}.{name}" if key else name, [value.get(name, absent) for value in values])
            return
        first, *others = map(set, values) if key == "student.freeze" else values
        if any(other != first for other in others):
            yield key, values

    settings = [with_value(each.resolved(), ("loss", "routing"), each.loss.routing.as_text) for each in configs]
    return dict(walk("", settings))
