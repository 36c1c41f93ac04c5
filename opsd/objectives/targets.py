"""Collates a micro-batch for the loss, token by token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from opsd.batching import dummy_sequence, pack
from opsd.models import Head
from opsd.objectives.terms import Term
from opsd.plugins import TEACHER, Sample
from opsd.types import Example, MicroBatch, PackedSequence, PrefixCache, Target, TopK

TeacherOutput = tuple[Tensor, Head] | TopK  # a local teacher's hidden states and head, or a served one's answer
ReadTeacher = Callable[[str | None, Sequence[Target]], TeacherOutput]  # from a role and completions


@dataclass(frozen=True, eq=False)
class Span:
    """Tokens that have the same objectives and the same teachers. Each tensor and list has an entry for each."""

    samples: Sequence[Sample]
    ids: Tensor
    positions: Tensor
    weights: dict[str, Tensor]  # by objective
    old_logprobs: Tensor | None
    scored: bool  # whether an objective reads the row's own teacher, which the metrics then compare with
    teacher: Callable[[str], TeacherOutput]  # by role

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, tokens: slice) -> Self:
        def teacher(role: str) -> TeacherOutput:
            output = self.teacher(role)
            if isinstance(output, TopK):
                return output[tokens]
            hidden, head = output
            return hidden[tokens], head

        return replace(self._map(lambda tensor: tensor[tokens]), samples=self.samples[tokens], teacher=teacher)

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        weights = {name: change(tensor) for name, tensor in self.weights.items()}
        old = None if self.old_logprobs is None else change(self.old_logprobs)
        return replace(self, ids=change(self.ids), positions=change(self.positions), weights=weights, old_logprobs=old)


class TokenOrigin(NamedTuple):
    example: Example
    sample: Sample
    position: int  # in `sample.ids`
    scored: bool


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens whose loss this rank takes."""

    spans: Sequence[Span]
    indices: Tensor  # of their hidden states among the packed sequence's
    origins: Sequence[TokenOrigin]


class _Member(NamedTuple):
    """A completion of a span."""

    example: Example
    target: Target
    start: int  # the index of its first token's hidden state among the packed sequence's


def collate(
    batch: MicroBatch,
    terms: Mapping[str, Term],
    read_teacher: ReadTeacher,
    rank_tokens: slice = slice(None),
    prefix_cache: PrefixCache | None = None,
) -> tuple[PackedSequence, Targets]:
    """Pack a micro-batch for the student, and pick out the tokens that carry loss.

    `rank_tokens` is this rank's share of each span. An empty batch gives a dummy token, which has no loss.
    """
    spans = []
    indices: list[int] = []
    origins: list[TokenOrigin] = []
    for members in _members_by_span(batch):
        span = _span(members[0].example, [member.target for member in members], terms, read_teacher)
        span_indices = []
        span_origins = []
        for example, target, start in members:
            for position, position_in_trajectory in enumerate(target.trajectory.loss_positions):
                span_indices.append(start + position_in_trajectory)
                span_origins.append(TokenOrigin(example, target.sample, position, span.scored))
        spans.append(span[rank_tokens])
        indices += span_indices[rank_tokens]
        origins += span_origins[rank_tokens]
    packed = pack([(group.student, group.completions) for group in batch], prefix_cache) if batch else dummy_sequence()
    return packed, Targets(spans, torch.tensor(indices, dtype=torch.long), origins)


def _members_by_span(batch: MicroBatch) -> list[list[_Member]]:
    """Sort the completions into those that the loss treats alike."""
    members: dict[object, list[_Member]] = {}
    start = 0
    for group in batch:
        example = group.example
        for target in group.targets:
            kind = (tuple(target.weights), group.teachers_of(target), example.teacher_role, target.sample.is_reference)
            members.setdefault(kind, []).append(_Member(example, target, start))
            start += len(target.trajectory.ids)
    return list(members.values())


def _span(example: Example, targets: Sequence[Target], terms: Mapping[str, Term], read_teacher: ReadTeacher) -> Span:
    old = [target.old_logprobs for target in targets if target.old_logprobs is not None]
    return Span(
        samples=[target.sample for target in targets for _ in target.sample.ids],
        ids=torch.tensor([token for target in targets for token in target.sample.ids]),
        positions=torch.cat([torch.arange(len(target.sample.ids)) for target in targets]),
        weights={name: torch.cat([target.weights[name] for target in targets]).float() for name in targets[0].weights},
        old_logprobs=torch.cat(old) if old else None,
        scored=any(TEACHER in terms[name].teachers for name in targets[0].weights),
        teacher=cache(lambda role: read_teacher(example.role_for(role), targets)),
    )
