"""The questions on which a pool's score, or its reply's divergence, differs from the baseline's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opsd import scores
from opsd.data import load_image
from opsd.errors import UserError
from opsd.reporting.comparison.pools import Pool, QuestionKey
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE
from opsd.reporting.records import Record
from opsd.reporting.samples import MAX_PICTURES, thumbnail
from opsd.types import ImageSource

MAX_SHOWN = 50  # how many of a pool's gains, and of its losses, the page shows
MAX_SHOWN_BY_DIVERGENCE = 10  # fewer, since nearly every reply's divergence changes


@dataclass(frozen=True)
class QuestionChange:
    """A question on which a pool differs from the baseline.

    Attributes:
        question: One of the question's verdicts, from which its text, images and gold answers are shown.
        before: The baseline's score or divergence.
        after: The pool's.
        replies: Each run's name and verdict, starting with the baseline's runs.
    """

    question: Record
    before: float
    after: float
    replies: list[tuple[str, Record]]

    @property
    def pictures(self) -> Iterator[str]:
        """Thumbnails of the question's first images, in base64, skipping any file that can no longer be read."""
        for path in self.question["images"][:MAX_PICTURES]:
            with suppress(UserError):
                yield thumbnail(load_image(ImageSource(Path(path))))


@dataclass(frozen=True)
class Changes:
    """The questions on which a pool did better and worse than the baseline, in one figure."""

    figure: str  # ACCURACY or DIVERGENCE
    paired: int  # how many questions both answered
    gained: Sequence[QuestionChange]  # the largest first
    lost: Sequence[QuestionChange]

    @property
    def max_shown(self) -> int:
        """How many of the gains, and of the losses, the page shows."""
        return MAX_SHOWN if self.figure == ACCURACY else MAX_SHOWN_BY_DIVERGENCE


def changes_from(baseline: Pool, pool: Pool) -> list[Changes]:
    """Return how a pool differs from the baseline in score, and in divergence on questions that have no score.

    A figure is left out if no question can be paired for it. So is a divergence that was measured differently.
    """
    score_pairs = pool.paired_with(baseline, ACCURACY)
    divergence_pairs = {}
    if not pool.is_scored_differently(baseline, scores.DIVERGENCE):
        for key, reply in pool.divergences.items():
            baseline_reply = baseline.divergences.get(key)
            if baseline_reply and key not in score_pairs:
                divergence_pairs[key] = (reply.total / reply.tokens, baseline_reply.total / baseline_reply.tokens)
    pairs_by_figure = {ACCURACY: score_pairs, DIVERGENCE: divergence_pairs}
    return [_split_changes(baseline, pool, figure, pairs) for figure, pairs in pairs_by_figure.items() if pairs]


def _split_changes(
    baseline: Pool, pool: Pool, figure: str, pairs: Mapping[QuestionKey, tuple[float, float]]
) -> Changes:
    """Sort the paired questions into gains and losses, with the largest changes first.

    `pairs` has the pool's value and the baseline's for each question. For a divergence, a fall is a gain.
    """

    def change_size(key: QuestionKey) -> float:
        """Return how far the pool's value for a question is from the baseline's."""
        after, before = pairs[key]
        return abs(after - before)

    gained = []
    lost = []
    for key in sorted(pairs, key=lambda key: -change_size(key)):
        after, before = pairs[key]
        replies = [(result.name, verdict) for result, verdict in baseline.questions[key] + pool.questions[key]]
        _, question = replies[0]
        change = QuestionChange(question, before, after, replies)
        gain = after - before if figure == ACCURACY else before - after
        if gain > 1e-9:
            gained.append(change)
        elif gain < -1e-9:
            lost.append(change)
    return Changes(figure, len(pairs), gained, lost)
