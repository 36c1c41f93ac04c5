"""The settings in which runs differ."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from opsd.config.keys import generic_key, with_value
from opsd.config.schema import Config
from opsd.config.secrets import hide_secrets, without_credentials


def differing_settings(configs: Sequence[Config], ignored: Collection[str], absent: Any = None) -> dict[str, list[Any]]:
    """Return each key that differs, with its value in each run. The values hold no secret.

    Another credential is no difference. The routing is one value, as is a mapping that only some runs have.
    """

    def walk(key: str, compared: list[Any], shown: list[Any]) -> Iterator[tuple[str, list[Any]]]:
        if generic_key(key) in ignored:
            return
        if all(isinstance(value, dict) for value in compared):
            for name in dict.fromkeys(name for value in compared for name in value):
                yield from walk(f"{key}.{name}" if key else name, children(compared, name), children(shown, name))
            return
        first, *others = map(set, compared) if key == "student.freeze" else compared
        if any(other != first for other in others):
            yield key, shown

    def children(mappings: list[Any], name: str) -> list[Any]:
        return [mapping.get(name, absent) for mapping in mappings]

    settings = [with_value(config.resolved(), ("loss", "routing"), config.loss.routing.as_text) for config in configs]
    return dict(walk("", without_credentials(settings), hide_secrets(settings)))
