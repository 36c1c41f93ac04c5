"""What the training pass found of single tokens, gathered on the steps that the report explains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from opsd.objectives.chunked_loss import PREFERRED, ROWS
from opsd.objectives.divergence import METRICS
from opsd.objectives.targets import Place
from opsd.types import Completion, Example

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

    def add(self, by_token: Tensor, places: Sequence[Place]) -> None:
        """`by_token` is the loss's, for explained targets."""
        for column, place in zip(by_token.T.tolist(), places, strict=True):
            token, name = place.completion[place.position], (place.example.source, place.example.id)
            self.loss[token] = self.loss.get(token, 0.0) + sum(map(abs, column[len(METRICS) : len(ROWS)]))
            self.count[token] += 1
            if name in self.shown:
                student, teacher, *rest = column[len(ROWS) :]
                preferred = list(zip(map(int, rest[:PREFERRED]), rest[PREFERRED:], strict=True))
                scored = (teacher, column[0], preferred) if place.weights.needs_teacher else (None, None, [])
                self._note((name, place.completion), place.position, TokenDetail(student, *scored))

    @classmethod
    def merged(cls, shares: Sequence["TokenDetails"]) -> "TokenDetails":
        whole = cls(shares[0].shown)
        for share in shares:
            whole.count.update(share.count)
            for token, loss in share.loss.items():
                whole.loss[token] = whole.loss.get(token, 0.0) + loss
            for key, by_position in share.tokens.items():
                for position, detail in by_position.items():
                    whole._note(key, position, detail)
        return whole

    def _note(self, key: tuple[Name, Completion], position: int, detail: TokenDetail) -> None:
        """A sample can equal the reference, which the teacher does not score."""
        if detail.teacher is not None or position not in self.tokens.get(key, {}):
            self.tokens.setdefault(key, {})[position] = detail
