"""A run's checked examples. Memory holds a few numbers for each, and the rest is read when it is needed."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opsd.atomic_io import writing_to
from opsd.config import Config, SourceSettings
from opsd.data import BUILTIN_CHARTS, Source, SplitName, write_chart_task
from opsd.distributed import World
from opsd.episodes import Environments
from opsd.errors import UserError
from opsd.plugins import STUDENT
from opsd.preprocessing.truncation import Truncation, at_resolution, truncated
from opsd.teacher import TeacherViews, choose_donors
from opsd.types import Example

ENTRY = np.dtype(
    [
        ("source", "u2"),
        ("row", "u4"),
        ("turn", "u4"),  # which of the row's examples
        ("fit", "u4", len(Truncation._fields)),  # a `Truncation`, under the name that checkpoints store
        ("student_length", "u4"),
        ("teacher_length", "u4"),
        ("answered", "?"),  # whether the answer check can grade it. Known only of rows that are or may be held out.
        ("digest", "<u8"),  # of the row as written
        ("media", "<u8"),  # of its image and video files
    ]
)


@dataclass(frozen=True, eq=False)
class Split:
    sources: Sequence[Source]
    entries: np.ndarray  # `ENTRY` records, in the order of the sources and their rows
    config: Config
    views: TeacherViews
    donors: np.ndarray | None = None  # whose privilege each example gets, in the shuffled control
    borrowers: Collection[str] = ()  # the teachers that get it

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Example:
        example, truncation = self._plain(index), Truncation(*self.entries[index]["fit"].tolist())
        donor = None if self.donors is None else self._plain(self.donors[index])
        return truncated(self.views.add(example, donor, self.borrowers), truncation)

    def at_sharpest(self, index: int) -> Example:
        """The example as evaluation shows it: at the largest image budget that training uses."""
        return at_resolution(self[index], max(self.config.data.image_token_budgets, default=None), self.config)

    def longest_for(self, role: str) -> Example | None:
        """Of the examples that `role` reads. Another teacher's may have media that this one cannot take."""
        lengths = self.entries["student_length" if role == STUDENT else "teacher_length"].astype(np.int64)
        order, plain = map(int, np.argsort(-lengths, kind="stable")), self.without_row_contexts()
        return next((self.at_sharpest(index) for index in order if role in plain[index].views), None)

    def without_row_contexts(self) -> "Split":
        return replace(self, views=self.views.without_row_contexts())

    def teacher_roles(self) -> list[str | None]:
        """Each example's own teacher."""
        if self.views.column is None:
            return [next(iter(self.views.choices), None)] * len(self)
        return [self.views.own_teacher(self._plain(index)) for index in range(len(self))]

    def shuffled(self, borrowers: Collection[str]) -> "Split":
        return replace(self, donors=choose_donors(len(self), self.config.seed), borrowers=borrowers)

    def _plain(self, index: int) -> Example:
        entry = self.entries[index]
        return self.sources[entry["source"]].examples(int(entry["row"]))[entry["turn"]]

    def origin(self, index: int) -> str:
        """Return an example's file and line."""
        entry = self.entries[index]
        return self.sources[entry["source"]].rows.origin(int(entry["row"]))

    def where(self, mask: np.ndarray) -> "Split":
        return Split(self.sources, self.entries[mask], self.config, self.views)

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @property
    def sizes(self) -> list[int]:
        """The number of examples of each source."""
        return np.bincount(self.entries["source"], minlength=len(self.sources)).tolist()

    def prompt_lengths(self, index: int) -> tuple[int, int]:
        """The lengths of the student's prompt, and of the longest teacher's."""
        return int(self.entries[index]["student_length"]), int(self.entries[index]["teacher_length"])

    def is_as_written(self, entry: np.void) -> bool:
        """Whether an entry's row is still there, and unchanged."""
        with suppress(UserError, IndexError):
            return bool(row_digest(self.sources[entry["source"]].raw_row(int(entry["row"]))) == entry["digest"])
        return False

    def fingerprint(self) -> str:
        """Checkpoints store it, so it must stay the same for the same files and settings."""
        digest = hashlib.sha256(repr([(each.weight, sorted(each.columns.items())) for each in self.sources]).encode())
        digest.update("".join(each.template_override or "" for each in self.sources).encode())
        for column in ("source", "turn", "fit", "digest"):
            digest.update(self.entries[column].tobytes())
        return digest.hexdigest()


def row_digest(written: Mapping[str, Any]) -> int:
    def plain(value: Any) -> Any:
        return short_hash(value) if isinstance(value, bytes) else str(value)

    return short_hash(json.dumps(written, sort_keys=True, default=plain).encode())


def short_hash(*pieces: bytes) -> int:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return int.from_bytes(digest.digest()[:8]) >> 1  # fits a signed integer


def open_retained_sources(config: Config, world: World) -> list[Source]:
    """Open `eval.retain`. Its prompts are from outside the task, so nothing that words the task's applies to them."""
    of_the_task: dict[str, Any] = {"columns": {}, "turns": "last"}
    of_the_task |= dict.fromkeys(("prompt_template", "instruction", "response_prefix"))
    settings = config.data.model_copy(update=of_the_task)
    with world.sync_errors():
        return [
            Source(source, "eval.retain", settings, dataset=config.objects.get(source.path))
            for source in config.eval.retain
        ]


def open_sources(
    split: SplitName, config: Config, charts: Path, world: World, environments: Environments | None = None
) -> list[Source]:
    """`charts` is the folder in which the built-in task is drawn, if it is used."""
    sources: list[SourceSettings] = list(getattr(config.data, split))
    for index, source in enumerate(sources):
        if source.path == BUILTIN_CHARTS:
            path = charts / f"{split}.jsonl"
            with world.sync_errors(), writing_to(charts):
                if world.is_main:
                    write_chart_task(path, split, config.seed)
            place = {"path": str(path), "name": source.name or "charts", "media_root": str(charts)}
            sources[index] = source.model_copy(update=place)
    with world.sync_errors():
        return [
            Source(
                source,
                f"data.{split}",
                config.data,
                dataset=config.objects.get(source.path),
                offer_tools=environments.offer if environments else None,
                has_environment=config.rollout.environment is not None,
            )
            for source in sources
        ]
