"""What the training pass found of single tokens, gathered on the steps that the report explains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from opsd.types import Completion, Example

if TYPE_CHECKING:  # `opsd report` needs no torch
    from opsd.objectives import TokenOrigin, TokenStats

Name = tuple[str, str | int]  # an example's source and id


class TokenDetail(NamedTuple):
    student: float  # its probability of the token
    teacher: float | None  # this and the rest are absent where the teacher did not score the token
    divergence: float | None
    preferred: list[tuple[int, float]]  # the teacher's likeliest ids, with their probabilities


@dataclass
class TokenDetails:
    shown: set[Name]
    tokens: dict[tuple[Name, Completion], dict[int, TokenDetail]] = field(default_factory=dict)  # by position
    loss: dict[int, float] = field(default_factory=dict)  # by id, over all examples. A reward's sign is dropped.
    count: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "TokenDetails":
        return cls({(example.source, example.id) for example in examples})

    def add(self, stats: "TokenStats", origins: Sequence["TokenOrigin"]) -> None:
        assert stats.probabilities is not None
        losses = zip(*(each.abs().tolist() for each in stats.losses.values()), strict=True)
        student, teacher, top_ids, top_probabilities = (each.tolist() for each in stats.probabilities)
        divergence = stats.divergence.tolist()
        for at, (origin, loss) in enumerate(zip(origins, losses, strict=True)):
            token, name = origin.sample.ids[origin.position], (origin.example.source, origin.example.id)
            self.loss[token] = self.loss.get(token, 0.0) + sum(loss)
            self.count[token] += 1
            if name in self.shown:
                preferred = list(zip(top_ids[at], top_probabilities[at], strict=True))
                scored = (teacher[at], divergence[at], preferred) if origin.scored else (None, None, [])
                self._note((name, origin.sample.ids), origin.position, TokenDetail(student[at], *scored))

    @classmethod
    def merged(cls, shares: Sequence["TokenDetails | None"]) -> "TokenDetails | None":
        if shares[0] is None:
            return None
        whole = cls(shares[0].shown)
        for share in filter(None, shares):
            whole.count.update(share.count)
            for token, loss in share.loss.items():
                whole.loss[token] = whole.loss.get(token, 0.0) + loss
            for key, by_position in share.tokens.items():
                for position, detail in by_position.items():
                    whole._note(key, position, detail)
        return whole

    def _note(self, key: tuple[Name, Completion], position: int, detail: TokenDetail) -> None:
        """A sample can have the same ids as the demonstration. The sample's detail wins: the teacher scored it."""
        if detail.teacher is not None or position not in self.tokens.get(key, {}):
            self.tokens.setdefault(key, {})[position] = detail
