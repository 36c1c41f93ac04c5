"""A run's validated examples, and the opening of their sources.

Memory holds only a small record for each example. The example itself is read from its file again when it is needed.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opsd.atomic_io import explaining_write_errors
from opsd.config import Config, SourceSettings
from opsd.data import BUILTIN_CHARTS, Source, SplitName, write_chart_task
from opsd.distributed import World
from opsd.episodes import Environments
from opsd.errors import UserError
from opsd.plugins import STUDENT
from opsd.preprocessing.truncation import Truncation, apply_truncation, with_image_budget
from opsd.teacher import TeacherViews, choose_donors
from opsd.types import Example

# The record that is kept for each example. Checkpoints store these, so the names and types must not change.
EXAMPLE_RECORD = np.dtype(
    [
        ("source", "u2"),  # the index of its source
        ("row", "u4"),  # the index of its row in that source
        ("turn", "u4"),  # which of the row's examples it is
        ("fit", "u4", len(Truncation._fields)),  # its `Truncation`
        ("student_length", "u4"),  # the tokens in the student's prompt
        ("teacher_length", "u4"),  # the tokens in the longest teacher's prompt
        ("answered", "?"),  # whether the answer check can grade it. Known only for rows that are or may be held out.
        ("digest", "<u8"),  # the hash of its row, as the file has it
        ("media", "<u8"),  # the hash of its image and video files
    ]
)


@dataclass(frozen=True, eq=False)
class Split:
    """A sequence of validated examples: the training set, the held-out set, or the prompts of `eval.retain`.

    Attributes:
        sources: The files and datasets that the examples come from.
        entries: An `EXAMPLE_RECORD` for each example, in the order of the sources and their rows.
        views: Builds the teachers' prompts for an example.
        donors: Under `shuffle_privilege`, the index of the example whose privileged context each example gets.
        borrowers: The roles of the teachers that get the donor's context.
    """

    sources: Sequence[Source]
    entries: np.ndarray
    config: Config
    views: TeacherViews
    donors: np.ndarray | None = None
    borrowers: Collection[str] = ()

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Example:
        """Read an example from its source, add its teachers' prompts, and shorten it as validation decided."""
        example = self._read_example(index)
        donor = None if self.donors is None else self._read_example(self.donors[index])
        example = self.views.add(example, donor, self.borrowers)
        truncation = Truncation(*self.entries[index]["fit"].tolist())
        return apply_truncation(example, truncation)

    def at_largest_image_budget(self, index: int) -> Example:
        """Return an example as evaluation uses it: with its images at the largest of `data.image_token_budgets`."""
        largest_budget = max(self.config.data.image_token_budgets, default=None)
        return with_image_budget(self[index], largest_budget, self.config)

    def longest_for(self, role: str) -> Example | None:
        """Return the longest example that the model `role` has a prompt for, at its largest image budget, or `None`.

        Other examples are skipped, since they may have media that this model cannot take. For a teacher, the length is
        that of the example's longest teacher's prompt.
        """
        column = "student_length" if role == STUDENT else "teacher_length"
        lengths = self.entries[column].astype(np.int64)
        quick_split = self.without_row_contexts()
        for index in np.argsort(-lengths, kind="stable"):
            if role in quick_split[int(index)].views:
                return self.at_largest_image_budget(int(index))
        return None

    def without_row_contexts(self) -> "Split":
        """Return a copy whose examples are built without calling the teachers' `context` functions on their rows.

        Those can be slow, and some callers need only the student's prompt, or the roles of an example's teachers.
        """
        return replace(self, views=self.views.without_row_contexts())

    def teacher_roles(self) -> list[str | None]:
        """Return the role of each example's teacher, or `None` for an example that has none.

        Under `data.teacher_column`, this reads every row.
        """
        if self.views.column is None:
            role = next(iter(self.views.choices), None)
            return [role] * len(self)
        return [self.views.primary_teacher_role(self._read_example(index)) for index in range(len(self))]

    def with_shuffled_privilege(self, borrowers: Collection[str]) -> "Split":
        """Return a copy in which the teachers `borrowers` get another example's privileged context, as a control.

        The order of the examples does not change.
        """
        return replace(self, donors=choose_donors(len(self), self.config.seed), borrowers=borrowers)

    def _read_example(self, index: int) -> Example:
        """Read an example from its source, before the teachers' prompts are added and before any truncation."""
        entry = self.entries[index]
        row_examples = self.sources[entry["source"]].examples(int(entry["row"]))
        return row_examples[entry["turn"]]

    def origin(self, index: int) -> str:
        """Return the file and line of an example's row, for messages."""
        entry = self.entries[index]
        return self.sources[entry["source"]].rows.origin(int(entry["row"]))

    def where(self, mask: np.ndarray) -> "Split":
        """Return a split of only the examples that `mask` selects. Any shuffling of privileged context is dropped."""
        return Split(self.sources, self.entries[mask], self.config, self.views)

    @property
    def names(self) -> list[str]:
        """The name of each source."""
        return [source.name for source in self.sources]

    @property
    def sizes(self) -> list[int]:
        """The number of examples from each source."""
        return np.bincount(self.entries["source"], minlength=len(self.sources)).tolist()

    def prompt_lengths(self, index: int) -> tuple[int, int]:
        """Return the number of tokens in an example's prompt for the student, and in its longest for a teacher."""
        entry = self.entries[index]
        return int(entry["student_length"]), int(entry["teacher_length"])

    def is_row_unchanged(self, entry: np.void) -> bool:
        """Return whether the row of an `EXAMPLE_RECORD`, such as a checkpoint's, still has the same content."""
        try:
            raw_row = self.sources[entry["source"]].raw_row(int(entry["row"]))
        except (UserError, IndexError):
            return False
        return bool(row_digest(raw_row) == entry["digest"])

    def fingerprint(self) -> str:
        """Return a hash of the examples' rows and truncations, and of their sources' weights, columns and templates.

        Checkpoints store it to detect changed data, so it must stay the same for the same files and settings.
        """
        source_settings = [(source.weight, sorted(source.columns.items())) for source in self.sources]
        templates = "".join(source.template_override or "" for source in self.sources)
        digest = hashlib.sha256(repr(source_settings).encode())
        digest.update(templates.encode())
        for column in ("source", "turn", "fit", "digest"):
            digest.update(self.entries[column].tobytes())
        return digest.hexdigest()


def row_digest(raw_row: Mapping[str, Any]) -> int:
    """Return a 63-bit hash of a row's content, including embedded media, that ignores the order of its columns."""

    def as_json_value(value: Any) -> Any:
        """Return a stand-in for a value that JSON lacks: the hash of bytes, or the text of anything else."""
        return short_hash(value) if isinstance(value, bytes) else str(value)

    return short_hash(json.dumps(raw_row, sort_keys=True, default=as_json_value).encode())


def short_hash(*pieces: bytes) -> int:
    """Return the first 63 bits of the SHA-256 hash of the concatenated `pieces`, as an integer."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return int.from_bytes(digest.digest()[:8]) >> 1  # fits a signed integer


def open_retained_sources(config: Config, world: World) -> list[Source]:
    """Open the sources of `eval.retain`. Every rank must call this.

    Their prompts are from outside the task, so the `data` settings that shape the task's prompts do not apply.
    """
    task_settings_off: dict[str, Any] = {
        "columns": {},
        "turns": "last",
        "prompt_template": None,
        "instruction": None,
        "response_prefix": None,
    }
    settings = config.data.model_copy(update=task_settings_off)
    with world.sync_errors():
        return [
            Source(source, "eval.retain", settings, dataset=config.objects.get(source.path))
            for source in config.eval.retain
        ]


def open_sources(
    split: SplitName, config: Config, charts: Path, world: World, environments: Environments | None = None
) -> list[Source]:
    """Open the sources of `data.train` or `data.eval`, as `split` says. Every rank must call this.

    If one is the built-in task, the main rank first draws it into the folder `charts`. In a run with episodes,
    `environments` adds its tools to the examples.
    """
    sources: list[SourceSettings] = list(getattr(config.data, split))
    for index, source in enumerate(sources):
        if source.path == BUILTIN_CHARTS:
            path = charts / f"{split}.jsonl"
            with world.sync_errors(), explaining_write_errors(charts):
                if world.is_main:
                    write_chart_task(path, split, config.seed)
            location = {"path": str(path), "name": source.name or "charts", "media_root": str(charts)}
            sources[index] = source.model_copy(update=location)

    with world.sync_errors():
        return [
            Source(
                source,
                f"data.{split}",
                config.data,
                dataset=config.objects.get(source.path),
                offer_tools=environments.add_tools if environments else None,
                has_environment=config.rollout.environment is not None,
            )
            for source in sources
        ]
