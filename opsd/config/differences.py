"""Comparison of the settings of several runs."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from opsd.config.keys import generic_key, with_value
from opsd.config.schema import Config
from opsd.config.secrets import hide_secrets, without_credentials


def differing_settings(configs: Sequence[Config], ignored: Collection[str], absent: Any = None) -> dict[str, list[Any]]:
    """Return the dotted key of each setting that differs between the configs, with its value in each of them.

    A changed credential does not count as a difference, and secrets are hidden in the returned values. `loss.routing`
    is compared as a single value, and so is a mapping that only some configs have.

    Args:
        ignored: Settings or whole sections to leave out, in the form that `generic_key` returns.
        absent: The value to report for a config that lacks a key, such as a named teacher.
    """

    def find_differences(key: str, compared: list[Any], displayed: list[Any]) -> Iterator[tuple[str, list[Any]]]:
        """Yield the differences at or below `key`. Both lists have one value for each config."""
        if generic_key(key) in ignored:
            return

        if all(isinstance(value, dict) for value in compared):
            names = dict.fromkeys(name for mapping in compared for name in mapping)
            for name in names:
                child_key = f"{key}.{name}" if key else name
                yield from find_differences(child_key, values_at(compared, name), values_at(displayed, name))
            return

        if key == "student.freeze":  # its order does not matter
            compared = [set(frozen_parts) for frozen_parts in compared]
        if any(value != compared[0] for value in compared[1:]):
            yield key, displayed

    def values_at(mappings: list[Any], name: str) -> list[Any]:
        """Return each mapping's value for `name`, or `absent` where it has none."""
        return [mapping.get(name, absent) for mapping in mappings]

    settings = [with_value(config.resolved(), ("loss", "routing"), config.loss.routing.as_text) for config in configs]
    return dict(find_differences("", without_credentials(settings), hide_secrets(settings)))
