"""The collation of a micro-batch into the student's input and the loss's per-token targets.

The loss handles tokens in `LossSpan`s, within which all tokens have the same objectives and teachers. Python code here
runs once for each completion, and everything that is done for each token is left to arrays.
"""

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
from opsd.plugins import TEACHER, PluginInput, Sample, unprepared_input_error
from opsd.types import Example, Group, MicroBatch, PackedSequence, PrefixCache, Target, TopK

TeacherOutput = LocalScores | TopK  # from a local teacher, or from a served one
TeacherOutputGetter = Callable[[str, Sequence[Target]], TeacherOutput]  # takes a teacher's role and the targets


@dataclass(frozen=True, eq=False)
class LossSpan:
    """The tokens of a micro-batch that have the same objectives and teachers. They may come from several samples.

    Attributes:
        samples: The sample that each token belongs to.
        ids: [tokens], the sampled ids.
        positions: [tokens], each token's index in its sample's `ids`.
        weights: [tokens] for each objective, each token's weight in the loss.
        old_logprobs: [tokens], the student's logprobs before the step's first update, if they are needed.
        scored: Whether an objective uses the logits of the row's primary teacher, which the metrics compare with.
        teacher: Returns a teacher's output for these tokens, by role.
    """

    samples: Sequence[Sample]
    ids: Tensor
    positions: Tensor
    weights: dict[str, Tensor]
    old_logprobs: Tensor | None
    scored: bool
    teacher: Callable[[str], TeacherOutput]

    def __len__(self) -> int:
        """Return the number of tokens."""
        return len(self.samples)

    def __getitem__(self, tokens: slice) -> Self:
        """Select a slice of the tokens. A teacher's output is sliced only when it is asked for."""

        def sliced_teacher(role: str) -> TeacherOutput:
            return self.teacher(role)[tokens]

        sliced = self._map_tensors(lambda tensor: tensor[tokens])
        return replace(sliced, samples=self.samples[tokens], teacher=sliced_teacher)

    def to(self, device: torch.device) -> Self:
        """Copy the tensors to a device, without blocking, so that a GPU's queue stays full.

        A served teacher's output is copied when it is first asked for. A local teacher's is on that device already.
        """

        @cache
        def teacher_on_device(role: str) -> TeacherOutput:
            output = self.teacher(role)
            return output.to(device) if isinstance(output, TopK) else output

        moved = self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))
        return replace(moved, teacher=teacher_on_device)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to each of the per-token tensors."""
        return replace(
            self,
            weights={name: function(weights) for name, weights in self.weights.items()},
            old_logprobs=None if self.old_logprobs is None else function(self.old_logprobs),
            ids=function(self.ids),
            positions=function(self.positions),
        )


class TokenOrigin(NamedTuple):
    """The source of a run of consecutive tokens in the loss's `TokenStats`: one sample, and the positions in it."""

    example: Example
    sample: Sample
    scored: bool  # whether the divergence from the row's primary teacher is known for these tokens
    positions: np.ndarray  # [tokens], the indices in `sample.ids`


@dataclass(frozen=True, eq=False)
class LossTargets:
    """The tokens of a micro-batch whose loss this rank computes. All fields have them in the same order."""

    spans: Sequence[LossSpan]
    indices: Tensor  # [tokens], the index of each token's hidden state in the backbone's output
    origins: Sequence[TokenOrigin]


class _Stretch(NamedTuple):
    """Consecutive tokens of one sample that have the same objectives and teachers. Usually it is the whole sample."""

    example: Example
    target: Target
    hidden_start: int  # the index of the sample's first hidden state in the backbone's output
    tokens: slice  # of `sample.ids`
    objectives: tuple[str, ...]  # those that have a loss on these tokens
    teachers: tuple[str, ...]  # the roles of the teachers that can score these tokens

    @property
    def positions(self) -> np.ndarray:
        """[tokens], the index of each token in `sample.ids`."""
        return np.arange(self.tokens.start, self.tokens.stop)

    @property
    def hidden_indices(self) -> np.ndarray:
        """[tokens], the index of each token's hidden state in the backbone's output, which includes observations."""
        trajectory = self.target.trajectory
        has_observations = len(self.target.sample.ids) != len(trajectory.ids)
        loss_positions = np.flatnonzero(trajectory.loss_mask) if has_observations else np.arange(len(trajectory.ids))
        return self.hidden_start + loss_positions[self.tokens]

    def covers_teacher_span(self, role: str) -> bool:
        """Return whether these tokens are exactly those that a teacher scores in this sample."""
        return self.target.teacher_span(role) == self.tokens

    def slice_of_teacher_span(self, role: str) -> slice:
        """Return where these tokens lie within those that a teacher scores in this sample."""
        span_start = self.target.teacher_span(role).start
        return slice(self.tokens.start - span_start, self.tokens.stop - span_start)


def collate(
    batch: MicroBatch,
    terms: Mapping[str, Term],
    read_teacher: TeacherOutputGetter,
    rank_tokens: slice = slice(None),
    prefix_cache: PrefixCache | None = None,
) -> tuple[PackedSequence, LossTargets]:
    """Pack a micro-batch into the student's input, and collect the tokens that carry loss with their weights.

    Args:
        batch: The groups to train on. An empty batch gives one dummy token, which has no loss.
        terms: The run's terms, by the name of their objective.
        read_teacher: Returns a teacher's output for some of the batch's targets. The loss calls it on demand.
        rank_tokens: This rank's slice of each span's tokens, under sequence parallelism.
        prefix_cache: The prompts' KV cache from sampling's prefill, if it is reused.
    """
    spans = []
    hidden_indices = [np.empty(0, np.int64)]  # so that the list is never empty
    origins: list[TokenOrigin] = []
    for stretches in _stretches_by_span(batch, terms):
        span = _make_span(stretches, terms, read_teacher)
        spans.append(span[rank_tokens])
        span_indices = np.concatenate([stretch.hidden_indices for stretch in stretches])
        hidden_indices.append(span_indices[rank_tokens])
        origins += _token_origins(stretches, span.scored, rank_tokens)

    student_inputs = [(group.student, group.completions) for group in batch]
    packed = pack(student_inputs, prefix_cache) if batch else dummy_sequence()
    return packed, LossTargets(spans, torch.from_numpy(np.concatenate(hidden_indices)), origins)


def loss_ids(targets: Sequence[Target]) -> Tensor:
    """Concatenate the ids that carry loss in all of the targets, as [loss ids]."""
    ids = chain.from_iterable(target.sample.ids for target in targets)
    return torch.from_numpy(np.fromiter(ids, np.int64))


def _stretches_by_span(batch: MicroBatch, terms: Mapping[str, Term]) -> list[list[_Stretch]]:
    """Cut a micro-batch's samples into stretches, and collect those that the loss treats alike into one list each."""
    stretches_by_key: dict[tuple[object, ...], list[_Stretch]] = {}
    hidden_start = 0
    for group in batch:
        for target in group.targets:
            for stretch in _cut_into_stretches(group, target, hidden_start, terms):
                key: tuple[object, ...]
                if all(stretch.covers_teacher_span(role) for role in stretch.teachers):
                    key = (stretch.objectives, stretch.teachers, group.example.teacher_role, target.sample.is_reference)
                else:
                    # A teacher's outputs can only be concatenated whole, so a stretch that needs part of one gets a
                    # key that no other has.
                    key = (hidden_start, stretch.tokens.start)
                stretches_by_key.setdefault(key, []).append(stretch)
            hidden_start += len(target.trajectory.ids)
    return list(stretches_by_key.values())


def _cut_into_stretches(
    group: Group, target: Target, hidden_start: int, terms: Mapping[str, Term]
) -> Iterator[_Stretch]:
    """Cut a sample wherever a teacher's span begins or ends, and yield the stretches that any objective trains on."""
    length = len(target.sample.ids)
    objective_spans = {name: trained_tokens(terms[name], target.spans, length) for name in target.weights}
    teacher_spans = {role: target.teacher_span(role) for role in group.teachers_of(target)}

    boundaries = {0, length}
    for span in (*teacher_spans.values(), *objective_spans.values()):
        boundaries.update((span.start, span.stop))

    for start, stop in pairwise(sorted(boundaries)):
        objectives = tuple(name for name, span in objective_spans.items() if span.start <= start < span.stop)
        teachers = tuple(role for role, span in teacher_spans.items() if span.start <= start < span.stop)
        if objectives:
            yield _Stretch(group.example, target, hidden_start, slice(start, stop), objectives, teachers)


def _make_span(stretches: Sequence[_Stretch], terms: Mapping[str, Term], read_teacher: TeacherOutputGetter) -> LossSpan:
    """Concatenate stretches of samples that have the same objectives and teachers into one `LossSpan` for the loss."""
    first = stretches[0]

    @cache
    def teacher_output(requested_role: str) -> TeacherOutput:
        role = first.example.resolve_role(requested_role)
        if role is None or role not in first.teachers:
            raise unprepared_input_error(PluginInput("logits", role or TEACHER))
        output = read_teacher(role, [stretch.target for stretch in stretches])
        if first.covers_teacher_span(role):
            return output
        return output[first.slice_of_teacher_span(role)]  # such a stretch is alone in its span

    weights = {}
    for name in first.objectives:
        weights[name] = torch.cat([stretch.target.weights[name][stretch.tokens] for stretch in stretches]).float()

    samples: list[Sample] = []
    old_logprobs = []
    for stretch in stretches:
        samples += [stretch.target.sample] * len(stretch.positions)
        if stretch.target.old_logprobs is not None:
            old_logprobs.append(stretch.target.old_logprobs[stretch.tokens])

    ids = chain.from_iterable(stretch.target.sample.ids[stretch.tokens] for stretch in stretches)
    return LossSpan(
        samples=samples,
        ids=torch.from_numpy(np.fromiter(ids, np.int64)),
        positions=torch.from_numpy(np.concatenate([stretch.positions for stretch in stretches])),
        weights=weights,
        old_logprobs=torch.cat(old_logprobs) if old_logprobs else None,
        scored=any(PluginInput("logits", TEACHER) in terms[name].reads for name in first.objectives),
        teacher=teacher_output,
    )


def _token_origins(stretches: Sequence[_Stretch], scored: bool, rank_tokens: slice) -> list[TokenOrigin]:
    """Return a `TokenOrigin` for each stretch of a span, with only the tokens in this rank's slice of the span."""
    lengths = [len(stretch.positions) for stretch in stretches]
    is_local = np.zeros(sum(lengths), bool)  # [the span's tokens]
    is_local[rank_tokens] = True
    is_local_by_stretch = np.split(is_local, np.cumsum(lengths[:-1], dtype=int))

    origins = []
    for stretch, mask in zip(stretches, is_local_by_stretch, strict=True):
        origins.append(TokenOrigin(stretch.example, stretch.target.sample, scored, stretch.positions[mask]))
    return origins
