"""Collates a micro-batch for the loss. Python works for each completion, and arrays do the work for each token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from opsd.alignment import LocalScores
from opsd.batching import dummy_sequence, pack
from opsd.objectives.routing import trained_tokens
from opsd.objectives.terms import Term
from opsd.plugins import TEACHER, Reading, Sample, not_prepared
from opsd.types import Example, Group, MicroBatch, PackedSequence, PrefixCache, Target, TopK

TeacherOutput = LocalScores | TopK  # the latter from a served teacher
ReadTeacher = Callable[[str, Sequence[Target]], TeacherOutput]  # from a role and completions


@dataclass(frozen=True, eq=False)
class Span:
    """Tokens that have the same objectives and the same teachers. Each tensor and list has an entry for each."""

    samples: Sequence[Sample]
    ids: Tensor
    positions: Tensor
    weights: dict[str, Tensor]  # by objective
    old_logprobs: Tensor | None
    scored: bool  # whether an objective reads the logits of the row's own teacher, which the metrics compare with
    teacher: Callable[[str], TeacherOutput]  # by role

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, tokens: slice) -> Self:
        def teacher(role: str) -> TeacherOutput:
            return self.teacher(role)[tokens]

        return replace(self._map(lambda tensor: tensor[tokens]), samples=self.samples[tokens], teacher=teacher)

    def to(self, device: torch.device) -> Self:
        """Send the tensors from the host without waiting, so that a GPU's queue stays full."""

        def send(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        @cache
        def teacher(role: str) -> TeacherOutput:
            output = self.teacher(role)
            return output.to(device) if isinstance(output, TopK) else output

        return replace(self._map(send), teacher=teacher)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        weights = {name: change(tensor) for name, tensor in self.weights.items()}
        old = None if self.old_logprobs is None else change(self.old_logprobs)
        return replace(self, ids=change(self.ids), positions=change(self.positions), weights=weights, old_logprobs=old)


class TokenOrigin(NamedTuple):
    """The tokens that a rank takes of one completion. They are neighbours in the loss's figures."""

    example: Example
    sample: Sample
    scored: bool
    positions: np.ndarray  # in `sample.ids`


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens whose loss this rank takes."""

    spans: Sequence[Span]
    indices: Tensor  # of their hidden states among the packed sequence's
    origins: Sequence[TokenOrigin]  # in the order of the tokens


class _Member(NamedTuple):
    """A completion of a span, or a stretch of one in which no teacher's span begins or ends."""

    example: Example
    target: Target
    start: int  # the index of the completion's first hidden state among the packed sequence's
    tokens: slice  # among `sample.ids`
    objectives: tuple[str, ...]  # that have a loss on these tokens
    teachers: tuple[str, ...]  # the roles of those that have read these tokens

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.tokens.start, self.tokens.stop)

    def among_tokens_of(self, role: str) -> slice:
        """Return the place of these tokens among those that a teacher has read of the completion."""
        first = self.target.teacher_span(role).start
        return slice(self.tokens.start - first, self.tokens.stop - first)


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
    indices = [np.empty(0, np.int64)]
    origins: list[TokenOrigin] = []
    for members in _members_by_span(batch, terms):
        span = _span(members, terms, read_teacher)
        spans.append(span[rank_tokens])
        state_indices = [member.start + _loss_positions(member.target)[member.tokens] for member in members]
        indices.append(np.concatenate(state_indices)[rank_tokens])
        origins += _origins(members, span.scored, rank_tokens)
    packed = pack([(group.student, group.completions) for group in batch], prefix_cache) if batch else dummy_sequence()
    return packed, Targets(spans, torch.from_numpy(np.concatenate(indices)), origins)


def loss_ids(targets: Sequence[Target]) -> Tensor:
    """Return the targets' ids that carry loss, end to end."""
    return torch.from_numpy(np.fromiter(chain.from_iterable(target.sample.ids for target in targets), np.int64))


def _loss_positions(target: Target) -> np.ndarray:
    """Return the index of each of a target's ids that carry loss, among all of its ids."""
    trajectory = target.trajectory
    if len(target.sample.ids) == len(trajectory.ids):
        return np.arange(len(trajectory.ids))
    return np.flatnonzero(trajectory.loss_mask)


def _origins(members: Sequence[_Member], scored: bool, rank_tokens: slice) -> list[TokenOrigin]:
    """Describe this rank's share of each member of a span."""
    lengths = [len(member.positions) for member in members]
    is_taken = np.zeros(sum(lengths), bool)
    is_taken[rank_tokens] = True
    origins = []
    for member, member_is_taken in zip(members, np.split(is_taken, np.cumsum(lengths[:-1], dtype=int)), strict=True):
        origins.append(TokenOrigin(member.example, member.target.sample, scored, member.positions[member_is_taken]))
    return origins


def _members_by_span(batch: MicroBatch, terms: Mapping[str, Term]) -> list[list[_Member]]:
    """Sort the completions' tokens into those that the loss treats alike."""
    members: dict[object, list[_Member]] = {}
    start = 0
    for group in batch:
        for target in group.targets:
            for member in _members_of(group, target, start, terms):
                # A teacher's outputs are joined whole, so a stretch that needs only a part of one stays by itself.
                is_part = any(target.teacher_span(role) != member.tokens for role in member.teachers)
                kind = (member.objectives, member.teachers, group.example.teacher_role, target.sample.is_reference)
                members.setdefault((start, member.tokens.start) if is_part else kind, []).append(member)
            start += len(target.trajectory.ids)
    return list(members.values())


def _members_of(group: Group, target: Target, start: int, terms: Mapping[str, Term]) -> Iterator[_Member]:
    """Cut a completion at the ends of its teachers' spans, and yield the stretches that have an objective."""
    length = len(target.sample.ids)
    trained = {name: trained_tokens(terms[name], target.spans, length) for name in target.weights}
    read = {role: target.teacher_span(role) for role in group.teachers_of(target)}
    cuts = {0, length}.union(*((span.start, span.stop) for span in read.values()))
    cuts = cuts.union(*((span.start, span.stop) for span in trained.values()))
    for first, stop in pairwise(sorted(cuts)):
        objectives = tuple(name for name, span in trained.items() if span.start <= first < span.stop)
        teachers = tuple(role for role, span in read.items() if span.start <= first < span.stop)
        if objectives:
            yield _Member(group.example, target, start, slice(first, stop), objectives, teachers)


def _span(members: Sequence[_Member], terms: Mapping[str, Term], read_teacher: ReadTeacher) -> Span:
    first = members[0]

    def teacher(name: str) -> TeacherOutput:
        role = first.example.resolve_role(name)
        if role is None or role not in first.teachers:
            raise not_prepared(Reading("logits", role or TEACHER))
        output = read_teacher(role, [member.target for member in members])
        is_whole = first.target.teacher_span(role) == first.tokens
        return output if is_whole else output[first.among_tokens_of(role)]

    weights = {
        name: torch.cat([member.target.weights[name][member.tokens] for member in members]).float()
        for name in first.objectives
    }
    old = [member.target.old_logprobs[member.tokens] for member in members if member.target.old_logprobs is not None]
    ids = chain.from_iterable(member.target.sample.ids[member.tokens] for member in members)
    return Span(
        samples=list(chain.from_iterable([member.target.sample] * len(member.positions) for member in members)),
        ids=torch.from_numpy(np.fromiter(ids, np.int64)),
        positions=torch.from_numpy(np.concatenate([member.positions for member in members])),
        weights=weights,
        old_logprobs=torch.cat(old) if old else None,
        scored=any(Reading("logits", TEACHER) in terms[name].reads for name in first.objectives),
        teacher=cache(teacher),
    )
