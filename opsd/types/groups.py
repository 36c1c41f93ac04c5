"""The values that are trained on: samples with their loss weights, grouped under the prompts that they follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, cast

from opsd.plugins import STUDENT, Sample
from opsd.types.alignments import Alignment
from opsd.types.examples import Example
from opsd.types.prompts import Prompt, Transcript
from opsd.types.trajectories import Trajectory

if TYPE_CHECKING:  # reading data needs no torch, which takes seconds to import
    import torch
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Target:
    """One sample or demonstration to train on, with everything that the loss needs to know about it.

    In the shapes below, "loss ids" are the ids that the trajectory's loss mask keeps, and "all ids" also include an
    episode's observations.

    Attributes:
        trajectory: The sampled ids and their loss mask.
        sample: The same sample as plug-ins see it. Its `ids` are the trajectory's `loss_ids`.
        weights: [loss ids] for each objective, the weight of each token in the update's loss.
        old_logprobs: [loss ids], the student's logprobs before the step's first update. Set only if the step has
            several updates.
        student_top_k: [all ids, k], the student's likeliest ids, for a served teacher to score.
        student_logprobs: [loss ids], the student's logprobs at temperature 1 before the step's first update. Set only
            for a served teacher that has another vocabulary.
        spans: The part of `sample.ids` that a teacher scores, by role, for the teachers that have a `span` or
            `fallback_for` setting. The key `TEACHER` stands for the row's primary teacher.
    """

    trajectory: Trajectory
    sample: Sample
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    old_logprobs: Tensor | None = None
    student_top_k: Tensor | None = None
    student_logprobs: Tensor | None = None
    spans: Mapping[str, slice] = field(default_factory=dict)

    def teacher_span(self, role: str) -> slice:
        """Return the slice of `sample.ids` that a teacher scores, which is all of them unless it has a span."""
        return self.spans.get(role, slice(0, len(self.sample.ids)))


REPORTED_TOP_K = 5  # how many of a teacher's likeliest ids the report shows for each token


@dataclass(frozen=True, eq=False)
class TopK:
    """The output of a served teacher: for each token, the logprobs of a few ids instead of full logits.

    Attributes:
        ids: [tokens, scored ids]. Each row has the sampled id, then the stop class, then the teacher's
            `REPORTED_TOP_K` likeliest ids outside that class, then any others. An id may appear more than once.
        logprobs: [tokens, scored ids], the teacher's logprob of each of `ids`.
        support: [tokens, candidates], the ids from which `loss.top_k` takes its k. Without that setting it has no
            columns.
        stop_class: The stop ids that the loss counts as one token.
        is_renumbered: Whether the teacher has the student's tokens under other ids.
        alignment: Set for a teacher that has another vocabulary. `ids` then has only the sampled id, and `logprobs`
            has that token's share of the logprob of its aligned span (see `opsd/teacher/aligned_spans.py`).
    """

    ids: Tensor
    logprobs: Tensor
    support: Tensor
    stop_class: tuple[int, ...] = ()
    is_renumbered: bool = False
    alignment: Alignment | None = None

    def __getitem__(self, tokens: slice | list[int]) -> TopK:
        """Select some of the tokens. Scores that have an alignment can only be sliced."""
        return replace(
            self,
            ids=self.ids[tokens],
            logprobs=self.logprobs[tokens],
            support=self.support[tokens],
            alignment=None if self.alignment is None else self.alignment[cast(slice, tokens)],
        )

    @property
    def is_over_spans(self) -> bool:
        """Whether the scores are shares of aligned spans, as for a teacher that has another vocabulary."""
        return self.alignment is not None

    def to(self, device: torch.device) -> TopK:
        """Copy the tensors to a device. The copies are non-blocking, so that a GPU's queue stays full."""
        return replace(
            self,
            ids=self.ids.to(device, non_blocking=True),
            logprobs=self.logprobs.to(device, non_blocking=True),
            support=self.support.to(device, non_blocking=True),
        )

    def split(self, lengths: Sequence[int]) -> list[TopK]:
        """Split the tokens into consecutive parts of the given lengths, as `Tensor.split` does."""
        boundaries = accumulate(lengths, initial=0)
        return [self[start:end] for start, end in pairwise(boundaries)]


@dataclass(frozen=True)
class Group:
    """One example's samples to train on, with the prompt that each model is given before them.

    If an environment opens an example's episodes differently, they have different prompts and so form separate groups.

    Attributes:
        example: The example that was sampled.
        prompts: The prompts by role, and then by `Sample.index`. A teacher context can give each sample a different
            prompt, or none, in which case that teacher does not score the sample.
        targets: The samples, and the demonstration if it is trained on.
        prompt_tokens: How much of a micro-batch's token budget the prompt uses.
        transcripts: Keyed like `prompts`, for the models whose input after the prompt is not just the sampled ids,
            because of observations, a span or another tokenizer.
    """

    example: Example
    prompts: Mapping[str, Mapping[int, Prompt]]
    targets: tuple[Target, ...]
    prompt_tokens: int
    transcripts: Mapping[str, Mapping[int, Transcript]] = field(default_factory=dict)

    @property
    def student(self) -> Prompt:
        """The student's prompt, which all of the group's samples share."""
        return next(iter(self.prompts[STUDENT].values()))

    @property
    def completions(self) -> tuple[Transcript, ...]:
        """The student's input after its prompt, for each target."""
        return tuple(self.transcript(STUDENT, target) for target in self.targets)

    @property
    def completion_tokens(self) -> int:
        """How much of a micro-batch's token budget the targets use, without the prompt."""
        return sum(self.tokens_of(target) for target in self.targets)

    @property
    def tokens(self) -> int:
        """How much of a micro-batch's token budget the whole group uses."""
        return self.prompt_tokens + self.completion_tokens

    def transcript(self, role: str, target: Target) -> Transcript:
        """Return the tokens that the model with this role is given after its prompt for one target."""
        if role in self.transcripts:
            return self.transcripts[role][target.sample.index]
        return target.trajectory.without_images

    def tokens_of(self, target: Target) -> int:
        """Return how much of the token budget a target uses: its greatest length in any model's tokens."""
        index = target.sample.index
        lengths = [len(target.trajectory.ids)]
        for transcripts_by_index in self.transcripts.values():
            if index in transcripts_by_index:
                lengths.append(len(transcripts_by_index[index]))
        return max(lengths)

    def teachers_of(self, target: Target) -> tuple[str, ...]:
        """Return the roles of the teachers that have a prompt for a target, and so can score it."""
        index = target.sample.index
        return tuple(role for role, prompts in self.prompts.items() if role != STUDENT and index in prompts)

    def with_targets(self, targets: Sequence[Target]) -> Group:
        """Return a copy of the group that has these targets instead."""
        return replace(self, targets=tuple(targets))

    def part(self, indices: Sequence[int]) -> Group:
        """Return a copy of the group that has only the targets at these positions in `targets`."""
        return self.with_targets([self.targets[index] for index in indices])


MicroBatch = list[Group]  # an empty one runs a dummy token, so that its rank still joins the collective calls


def targets_of(groups: Sequence[Group]) -> list[Target]:
    """Return the targets of all the groups as one flat list."""
    return [target for group in groups for target in group.targets]


def filter_targets(groups: Sequence[Group], is_kept: Callable[[Target], bool]) -> list[Group]:
    """Return the groups with only the targets for which `is_kept` is true, and drop any group that is left empty."""
    filtered_groups = []
    for group in groups:
        targets = [target for target in group.targets if is_kept(target)]
        if targets:
            filtered_groups.append(group.with_targets(targets))
    return filtered_groups
