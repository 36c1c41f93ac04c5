"""What TRL, verl and ms-swift call our settings. The names are in other_trainers.yaml."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

TRAINERS = ("TRL", "verl", "ms-swift")


@dataclass(frozen=True)
class Counterpart:
    topic: str
    ours: str | None
    theirs: dict[str, list[str]]  # by trainer
    note: str

    def trainers_with(self, key: str) -> list[str]:
        return [trainer for trainer, keys in self.theirs.items() if key in keys]


@cache
def counterparts() -> list[Counterpart]:
    def keys(entry: dict[str, str], trainer: str) -> list[str]:
        shared = "" if trainer == "verl" else entry.get("both", "")
        return f"{shared} {entry.get(trainer, '')}".replace("~", "actor_rollout_ref").split()

    topics = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return [
        Counterpart(topic, entry.get("ours"), {each: keys(entry, each) for each in TRAINERS}, entry.get("note", ""))
        for topic, entries in topics.items()
        for entry in entries
    ]


@cache
def by_their_key() -> dict[str, Counterpart]:
    return {key: each for each in counterparts() for keys in each.theirs.values() for key in keys}
