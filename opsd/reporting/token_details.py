"""Per-token probabilities and losses, gathered during training on the steps that the report explains."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:  # `opsd report` needs no torch
    from opsd.objectives import TokenOrigin, TokenStats


class TokenDetail(NamedTuple):
    """What training computed for one sampled token.

    Attributes:
        student: The student's probability of the token.
        teacher: The teacher's probability of it, or None if the teacher did not score it.
        divergence: The divergence at its position, or None likewise.
        preferred: The teacher's likeliest token ids with their probabilities, if it gave any.
    """

    student: float
    teacher: float | None
    divergence: float | None
    preferred: list[tuple[int, float]]


class _TokenSlice(NamedTuple):
    """Per-token values for the part of a completion that one rank trained on."""

    scored: bool  # whether a teacher scored them
    positions: np.ndarray  # [tokens], among the sample's ids
    student: np.ndarray  # [tokens], probabilities
    teacher: np.ndarray  # [tokens], probabilities
    top_ids: np.ndarray  # [tokens, k], the teacher's likeliest
    top_probabilities: np.ndarray  # [tokens, k]
    divergence: np.ndarray  # [tokens]

    def detail(self, row: int) -> TokenDetail:
        """Return the values of the token in one row of these arrays."""
        student = float(self.student[row])
        if not self.scored:
            return TokenDetail(student, None, None, [])
        preferred = []
        if self.top_probabilities[row].any():  # a served teacher with another vocabulary has no top tokens
            preferred = list(zip(self.top_ids[row].tolist(), self.top_probabilities[row].tolist(), strict=True))
        return TokenDetail(student, float(self.teacher[row]), float(self.divergence[row]), preferred)


@dataclass(eq=False)
class TokenDetails:
    """A collector of one step's per-token values for the report.

    Attributes:
        shown_groups: How many of the step's first groups the report shows. Only their tokens are kept singly.
        parts: The values of those groups' tokens, by `Sample.index`.
        loss: The absolute loss summed for each token id, over all examples. It ends at the highest id seen.
        count: How often each token id was trained on, with the same shape.
    """

    shown_groups: int
    parts: dict[int, list[_TokenSlice]] = field(default_factory=dict)
    loss: np.ndarray = field(default_factory=lambda: np.zeros(0))
    count: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, stats: "TokenStats", origins: Sequence["TokenOrigin"]) -> None:
        """Record the tokens of one micro-batch.

        `stats` has an entry for each token, and `origins` lists in the same order which sample each run of tokens
        belongs to.
        """
        assert stats.probabilities is not None
        if not origins:
            return
        ids = np.concatenate([np.array(origin.sample.ids)[origin.positions] for origin in origins])  # [tokens]
        # A loss that is weighted by a reward can be negative, so its size is what counts.
        objective_losses = [values.abs().cpu().numpy() for values in stats.losses.values()]
        losses = np.sum(objective_losses, axis=0)  # [tokens]
        self._add_totals(np.bincount(ids, weights=losses), np.bincount(ids))

        columns = [values.cpu().numpy() for values in (*stats.probabilities, stats.divergence)]
        start = 0
        for _, sample, scored, positions in origins:
            end = start + len(positions)
            if sample.group < self.shown_groups:
                arrays = [column[start:end].copy() for column in columns]
                self.parts.setdefault(sample.index, []).append(_TokenSlice(scored, positions, *arrays))
            start = end

    @classmethod
    def merged(cls, pieces: Sequence["TokenDetails | None"]) -> "TokenDetails | None":
        """Combine the details of several ranks or updates into one, or return None if the step is not explained."""
        if pieces[0] is None:
            return None
        combined = cls(pieces[0].shown_groups)
        for details in pieces:
            if details is None:
                continue
            combined._add_totals(details.loss, details.count)
            for index, parts in details.parts.items():
                combined.parts.setdefault(index, []).extend(parts)
        return combined

    def of_samples(self, indices: Sequence[int], start: int, count: int) -> dict[int, TokenDetail]:
        """Return the details of up to `count` tokens from position `start`, keyed by their offset from `start`.

        `indices` names samples that have the same tokens, so a detail may come from any of them.
        """
        details: dict[int, TokenDetail] = {}
        for index in indices:
            for part in self.parts.get(index, []):
                offsets = part.positions - start
                rows_in_range = np.flatnonzero((offsets >= 0) & (offsets < count))
                for row in rows_in_range.tolist():
                    offset = int(offsets[row])
                    # A sample can have the same ids as the demonstration. The one that a teacher scored wins.
                    if part.scored or offset not in details:
                        details[offset] = part.detail(row)
        return details

    def heaviest(self, max_ids: int) -> list[tuple[int, float, int]]:
        """Return (token id, summed loss, count) for the `max_ids` token ids with the most loss, largest first."""
        trained_ids = np.flatnonzero(self.count)
        order = np.argsort(-self.loss[trained_ids], kind="stable")
        ids = trained_ids[order[:max_ids]]
        return list(zip(ids.tolist(), self.loss[ids].tolist(), self.count[ids].tolist(), strict=True))

    def _add_totals(self, loss: np.ndarray, count: np.ndarray) -> None:
        """Add losses and counts, both indexed by token id, to the running totals."""
        self.loss = _add_padded(self.loss, loss)
        self.count = _add_padded(self.count, count)


def _add_padded(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Add two arrays that are indexed by token id, padding the shorter one with zeros."""
    length = max(len(first), len(second))
    return np.pad(first, (0, length - len(first))) + np.pad(second, (0, length - len(second)))
