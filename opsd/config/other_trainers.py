"""The names that TRL, verl and ms-swift use for opsd's settings, read from other_trainers.yaml."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

TRAINERS = ("TRL", "verl", "ms-swift")


@dataclass(frozen=True)
class Counterpart:
    """One setting under its names in opsd and in the other trainers.

    Attributes:
        topic: The heading under which docs/switching.md lists it.
        opsd_key: opsd's dotted key, or `None` if opsd has no such setting.
        keys_by_trainer: The keys that each of `TRAINERS` has for it, which may be none.
        note: Advice to show with it, or an empty string.
    """

    topic: str
    opsd_key: str | None
    keys_by_trainer: dict[str, list[str]]
    note: str

    def trainers_with(self, key: str) -> list[str]:
        """Return the trainers that call this setting `key`."""
        return [trainer for trainer, keys in self.keys_by_trainer.items() if key in keys]


@cache
def counterparts() -> list[Counterpart]:
    """Return every entry of other_trainers.yaml, in the file's order."""
    entries_by_topic = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    all_counterparts = []
    for topic, entries in entries_by_topic.items():
        for entry in entries:
            keys_by_trainer = {trainer: _trainer_keys(entry, trainer) for trainer in TRAINERS}
            all_counterparts.append(Counterpart(topic, entry.get("ours"), keys_by_trainer, entry.get("note", "")))
    return all_counterparts


def _trainer_keys(entry: dict[str, str], trainer: str) -> list[str]:
    """Return one trainer's keys in an entry of other_trainers.yaml, with the file's abbreviations expanded.

    The keys under `both` belong to TRL and ms-swift, and `~` stands for verl's `actor_rollout_ref`.
    """
    shared_keys = "" if trainer == "verl" else entry.get("both", "")
    specific_keys = entry.get(trainer, "")
    return f"{shared_keys} {specific_keys}".replace("~", "actor_rollout_ref").split()


@cache
def counterparts_by_key() -> dict[str, Counterpart]:
    """Return a mapping from each key of TRL, verl and ms-swift to the entry that has opsd's key for it."""
    index = {}
    for counterpart in counterparts():
        for keys in counterpart.keys_by_trainer.values():
            for key in keys:
                index[key] = counterpart
    return index
