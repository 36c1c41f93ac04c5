"""The questions on which a pool's verdict differs from the first pool's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opsd.data import load_image
from opsd.errors import UserError
from opsd.reporting.comparison.pools import Pool
from opsd.reporting.comparison.results import ACCURACY
from opsd.reporting.records import Record
from opsd.reporting.samples import MOST_PICTURES, thumbnail
from opsd.types import ImageSource

MOST_SHOWN = 50  # of a pool's gains, and of its losses


@dataclass(frozen=True)
class Change:
    question: Record
    before: float
    after: float
    replies: list[tuple[str, Record]]  # each run's name and verdict, the first pool's first

    @property
    def pictures(self) -> Iterator[str]:
        """Of the files that are still where the run read them."""
        for path in self.question["images"][:MOST_PICTURES]:
            with suppress(UserError):
                yield thumbnail(load_image(ImageSource(Path(path))))


@dataclass(frozen=True)
class Changes:
    paired: int
    gained: Sequence[Change]  # the largest first
    lost: Sequence[Change]


def changes_from(first: Pool, pool: Pool) -> Changes:
    pairs, changed = pool.paired_with(first, ACCURACY), []
    for key, (after, before) in sorted(pairs.items(), key=lambda pair: -abs(pair[1][0] - pair[1][1])):
        replies = [(result.name, verdict) for each in (first, pool) for result, verdict in each.questions[key]]
        changed.append(Change(replies[0][1], before, after, replies))
    gained, lost = ([each for each in changed if sign * (each.after - each.before) > 1e-9] for sign in (1, -1))
    return Changes(len(pairs), gained, lost)
