"""Collates a micro-batch for the loss, token by token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from opsd.batching import dummy_sequence, pack
from opsd.models import Head
from opsd.objectives.terms import Term
from opsd.plugins import TEACHER, Sample
from opsd.types import Example, MicroBatch, PackedSequence, PrefixCache, Target, TopK

Scores = tuple[Tensor, Head] | TopK  # a local teacher's hidden states and head, or a served one's answer
TeacherStates = Callable[[str | None, Sequence[Target]], Scores]  # from a role and completions


@dataclass(frozen=True, eq=False)
class Span:
    """Tokens that have the same objectives and the same teachers. Each tensor and list has an entry for each."""

    samples: Sequence[Sample]
    ids: Tensor
    positions: Tensor
    weights: dict[str, Tensor]  # by objective
    old_logprobs: Tensor | None
    scored: bool  # whether an objective reads the row's own teacher, which the metrics then compare with
    teacher: Callable[[str], Scores]  # by role

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, tokens: slice) -> Self:
        def teacher(role: str) -> Scores:
            scores = self.teacher(role)
            return scores[tokens] if isinstance(scores, TopK) else (scores[0][tokens], scores[1])

        return replace(self._map(lambda tensor: tensor[tokens]), samples=self.samples[tokens], teacher=teacher)

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        weights = {name: change(each) for name, each in self.weights.items()}
        old = None if self.old_logprobs is None else change(self.old_logprobs)
        return replace(self, ids=change(self.ids), positions=change(self.positions), weights=weights, old_logprobs=old)


class TokenOrigin(NamedTuple):
    example: Example
    sample: Sample
    position: int
    scored: bool


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens whose loss this rank takes."""

    spans: Sequence[Span]
    indices: Tensor  # of their hidden states among the packed sequence's
    origins: Sequence[TokenOrigin]


def collate(
    batch: MicroBatch,
    terms: Mapping[str, Term],
    teachers: TeacherStates,
    own: slice = slice(None),
    prefix_cache: PrefixCache | None = None,
) -> tuple[PackedSequence, Targets]:
    """`own` picks this rank's tokens of each span. An empty batch gives a dummy token, which has no loss."""
    entries = [(group.example, target) for group in batch for target in group.targets]
    starts = accumulate((len(target.sample.ids) for _, target in entries), initial=0)
    alike: dict[object, list[tuple[Example, Target, int]]] = {}
    for (example, target), start in zip(entries, starts, strict=False):
        kind = (*target.weights,), (*target.teachers,), example.teacher_role, target.sample.is_reference
        alike.setdefault(kind, []).append((example, target, start))

    spans, indices, origins = [], list[int](), list[TokenOrigin]()
    for members in alike.values():
        span = _span(members[0][0], [target for _, target, _ in members], terms, teachers)
        tokens = [(*member, at) for member in members for at in range(len(member[1].sample.ids))][own]
        spans.append(span[own])
        indices += [start + at for _, _, start, at in tokens]
        origins += [TokenOrigin(example, target.sample, at, span.scored) for example, target, _, at in tokens]
    packed = pack([(group.student, group.completions) for group in batch], prefix_cache) if batch else dummy_sequence()
    return packed, Targets(spans, torch.tensor(indices, dtype=torch.long), origins)


def _span(example: Example, targets: Sequence[Target], terms: Mapping[str, Term], teachers: TeacherStates) -> Span:
    old = [target.old_logprobs for target in targets if target.old_logprobs is not None]
    return Span(
        samples=[target.sample for target in targets for _ in target.sample.ids],
        ids=torch.tensor([token for target in targets for token in target.sample.ids]),
        positions=torch.cat([torch.arange(len(target.sample.ids)) for target in targets]),
        weights={name: torch.cat([target.weights[name] for target in targets]).float() for name in targets[0].weights},
        old_logprobs=torch.cat(old) if old else None,
        scored=any(TEACHER in terms[name].teachers for name in targets[0].weights),
        teacher=cache(lambda role: teachers(example.role_for(role), targets)),
    )
