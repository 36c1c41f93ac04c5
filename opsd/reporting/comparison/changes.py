"""The questions on which a pool's verdict, or its reply's divergence, differs from the first pool's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opsd import scores
from opsd.data import load_image
from opsd.errors import UserError
from opsd.reporting.comparison.pools import Key, Pool
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE
from opsd.reporting.records import Record
from opsd.reporting.samples import MOST_PICTURES, thumbnail
from opsd.types import ImageSource

MOST_SHOWN = 50  # of a pool's gains, and of its losses
MOST_SHOWN_BY_DIVERGENCE = 10  # nearly every reply changes in that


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
    figure: str  # ACCURACY or DIVERGENCE
    paired: int
    gained: Sequence[Change]  # the largest first
    lost: Sequence[Change]

    @property
    def most_shown(self) -> int:
        return MOST_SHOWN if self.figure == ACCURACY else MOST_SHOWN_BY_DIVERGENCE


def changes_from(first: Pool, pool: Pool) -> list[Changes]:
    """Return the changes of grade, and those of divergence on the questions that have no grade.

    A kind for which no question can be paired is left out.
    """
    grades = pool.paired_with(first, ACCURACY)
    divergences = {}
    if not pool.is_scored_otherwise(first, scores.DIVERGENCE):
        for key, reply in pool.divergences.items():
            if key not in grades and (first_reply := first.divergences.get(key)):
                divergences[key] = (reply.total / reply.tokens, first_reply.total / first_reply.tokens)
    pairs_by_figure = {ACCURACY: grades, DIVERGENCE: divergences}
    return [_changes(first, pool, figure, pairs) for figure, pairs in pairs_by_figure.items() if pairs]


def _changes(first: Pool, pool: Pool, figure: str, pairs: Mapping[Key, tuple[float, float]]) -> Changes:
    """Sort the questions into gains and losses. `pairs` has the pool's value and the first pool's for each."""
    gained = []
    lost = []
    for key, (after, before) in sorted(pairs.items(), key=lambda pair: -abs(pair[1][0] - pair[1][1])):
        replies = [(result.name, verdict) for result, verdict in first.questions[key] + pool.questions[key]]
        change = Change(replies[0][1], before, after, replies)
        gain = after - before if figure == ACCURACY else before - after
        if gain > 1e-9:
            gained.append(change)
        elif gain < -1e-9:
            lost.append(change)
    return Changes(figure, len(pairs), gained, lost)
