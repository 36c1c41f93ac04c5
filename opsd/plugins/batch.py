"""The argument of an objective: one chunk of completion tokens, with the models' outputs at each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeAlias

from opsd.plugins.samples import STUDENT, TEACHER, NamedTeachers, Row, Sample

if TYPE_CHECKING:
    from torch import Tensor


def logprobs_at(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the logprob of each of `ids` [tokens] under `logits` [tokens, vocab], as a tensor [tokens]."""
    logprobs = logits.log_softmax(-1)  # [tokens, vocab]
    return logprobs.gather(1, ids[:, None])[:, 0]


def count_tokens_by_sample(samples: Sequence[Sample]) -> list[tuple[Sample, int]]:
    """Run-length encode a list that has each token's sample, into pairs of a sample and its number of tokens.

    `groupby` does the work, so no Python code runs for each token.
    """
    return [(sample, len(list(tokens))) for sample, tokens in groupby(samples)]


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """A chunk of completion tokens, for which an `Objective` computes the loss.

    Every tensor and list has one entry for each token. A chunk has at most `loss.chunk_tokens` tokens, and may begin
    and end anywhere in a sample, so treat each token by itself. Whatever needs a whole sample belongs in
    `TokenWeights`. opsd creates these objects, and computes logits only when an objective asks for them.
    """

    ids: Tensor
    """The sampled token ids. Shape `[tokens]`."""
    positions: Tensor
    """Each token's index in its sample's `ids`, which leave out an episode's observations. Shape `[tokens]`."""
    samples: Sequence[Sample] = field(repr=False)
    """The `Sample` that each token belongs to, with one entry for each token."""
    step: int
    """The number of the training step, counted from 1."""
    _temperature: float
    _old_logprobs: Tensor | None  # [tokens]; None unless a step has several updates
    _ratio_clip: tuple[float, float] | None  # how far PPO lets the importance ratio go below and above 1
    _logits: Callable[[str], Tensor] = field(repr=False)  # from a model's role to its logits
    _hidden: Callable[[str], Tensor] = field(repr=False)  # from a model's role to its hidden states
    _log: Callable[[str, Any], None] = field(repr=False)
    _served: Any = field(default=None, repr=False)  # the `TopK` of the row's teacher, if that runs on a server
    _fusion: Any = field(default=None, repr=False)  # the run's `DivergenceKernels`, for the built-in objectives
    _stop_class: tuple[int, ...] = ()  # the stop ids that count as one token under the row's teacher

    @cached_property
    def student_logits(self) -> Tensor:
        """The student's logits, in float32 and with gradient. Shape `[tokens, vocab]`.

        No temperature is applied. The logits of all models are cut to the width of the narrowest LM head.
        """
        return self._logits(STUDENT)

    @property
    def teacher_logits(self) -> Tensor:
        """The logits of the row's teacher, without gradient. Shape `[tokens, vocab]`.

        The row's teacher is `teacher`, or the one that `data.teacher_column` chooses.
        """
        return self._logits(TEACHER)

    @property
    def teachers(self) -> Mapping[str, Tensor]:
        """The logits of each teacher in the setting `teachers`, by name. Each has shape `[tokens, vocab]`.

        `batch.teachers["reference"]` needs no settings. It is the initial student, on the student's prompt.
        """
        return NamedTeachers(self.samples[0]._teachers, self._logits)

    @cached_property
    def student_hidden(self) -> Tensor:
        """The input of the student's LM head, in float32 and with gradient. Shape `[tokens, hidden]`."""
        return self._hidden(STUDENT)

    @property
    def teacher_hidden(self) -> Tensor:
        """The input of the LM head of the row's teacher, in float32. Shape `[tokens, teacher_hidden]`.

        It has no gradient. A teacher on a server has no hidden states, so such a run is rejected at the start.
        """
        return self._hidden(TEACHER)

    @property
    def teachers_hidden(self) -> Mapping[str, Tensor]:
        """The last hidden states of each teacher in `teachers`, by name. Each has shape `[tokens, teacher_hidden]`."""
        return NamedTeachers(self.samples[0]._teachers, self._hidden)

    @property
    def tokenizer(self) -> Any:
        """The student's tokenizer."""
        return self.samples[0].tokenizer

    @property
    def rows(self) -> list[Row]:
        """The `Row` that each token's prompt came from, with one entry for each token."""
        return self._repeat_per_token(lambda sample: sample.row)

    @property
    def sample_ids(self) -> Tensor:
        """The `Sample.index` of each token's sample. Shape `[tokens]`."""
        return self._tensor_per_token(lambda sample: sample.index, like=self.ids)

    @property
    def group_ids(self) -> Tensor:
        """The `Sample.group` of each token's sample, which numbers the step's prompts. Shape `[tokens]`."""
        return self._tensor_per_token(lambda sample: sample.group, like=self.ids)

    @property
    def rewards(self) -> Tensor:
        """The `Sample.reward` of each token's sample. Shape `[tokens]`."""
        return self._tensor_per_token(lambda sample: sample.reward, like=self.ids.float())

    @property
    def advantages(self) -> Tensor:
        """The `Sample.advantage` of each token's sample. Shape `[tokens]`."""
        return self._tensor_per_token(lambda sample: sample.advantage, like=self.ids.float())

    @cached_property
    def logprobs(self) -> Tensor:
        """The student's logprobs of the sampled ids at `rollout.temperature`, with gradient. Shape `[tokens]`."""
        return self.logprobs_of(self.student_logits)

    @property
    def old_logprobs(self) -> Tensor:
        """The value that `logprobs` had before the step's first update, without gradient. Shape `[tokens]`."""
        if self._old_logprobs is None:
            return self.logprobs.detach()
        return self._old_logprobs

    def logprobs_of(self, logits: Tensor) -> Tensor:
        """Return the logprobs of the sampled ids under any model's logits.

        They are taken at `rollout.temperature`, or at 1 for a greedy sample or a demonstration (a row's own reply).

        Args:
            logits: Logits of shape `[tokens, vocab]`, such as `teacher_logits`.

        Returns:
            A tensor of shape `[tokens]`.
        """
        if self._temperature != 1:
            logits = logits / self._temperature
        return logprobs_at(logits, self.ids)

    def policy_gradient(self, advantages: Tensor) -> Tensor:
        """Return the policy-gradient loss `-advantages * logprobs` of each token.

        If a step has several updates, this is PPO's clipped loss instead, except for a demonstration or under
        `loss.ratio_cap`.

        Args:
            advantages: Each token's advantage, of shape `[tokens]`. No gradient flows through it.

        Returns:
            A tensor of shape `[tokens]`, which an objective can return as it is.
        """
        advantages = advantages.detach()
        if self._ratio_clip is None:
            return -advantages * self.logprobs
        ratio = (self.logprobs - self.old_logprobs).exp()
        clip_low, clip_high = self._ratio_clip
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
        return -unclipped.minimum(clipped)

    def log(self, name: str, values: Tensor | float) -> None:
        """Add values to the metric `custom/NAME`, which is the mean of all that any rank adds during the step.

        Args:
            name: The metric's name, without `custom/`.
            values: A tensor of values, or one number, which then counts once for each token of the chunk.
        """
        self._log(name, values)

    def _repeat_per_token(self, value_of: Callable[[Sample], Any]) -> list[Any]:
        """Compute `value_of` once for each sample, and repeat the result for each of the sample's tokens."""
        values = []
        for sample, token_count in count_tokens_by_sample(self.samples):
            values += [value_of(sample)] * token_count
        return values

    def _tensor_per_token(self, value_of: Callable[[Sample], float], like: Tensor) -> Tensor:
        """Return `value_of` each token's sample as a tensor [tokens], with the dtype and device of `like`."""
        # It is built on the host and copied without blocking, so that the GPU's queue stays full.
        on_host = like.new_tensor(self._repeat_per_token(value_of), device="cpu")
        return on_host.to(like.device, non_blocking=True)


Objective: TypeAlias = Callable[[TokenBatch], "Tensor"]
"""A loss function, which takes a `TokenBatch`, and returns each token's loss as a tensor of shape `[tokens]`.

Name it in `loss.routing`. It may be a `torch.nn.Module`, whose parameters then train with the student's. It must make
no collective call, since the ranks do not call it equally often.

Example::

    def reverse_kl(batch: opsd.TokenBatch):
        student = batch.student_logits.log_softmax(-1)  # [tokens, vocab]
        teacher = batch.teacher_logits.log_softmax(-1)
        return (student.exp() * (student - teacher)).sum(-1)  # [tokens]

    opsd.train("opsd.yaml", loss={"routing": reverse_kl})
"""
