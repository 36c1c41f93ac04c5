"""The step from hidden states to next tokens, which the native and the plain engine share.

Only `RolloutSettings` apply. A model's generation config is ignored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import UserError
from opsd.models import Head, times_transposed
from opsd.rollout.draw_backends import select_draws
from opsd.rollout.draws import NOT_FINITE, Draws, block_size
from opsd.rollout.noise import philox_keys
from opsd.rollout.repetition import RepetitionPenalty
from opsd.rollout.requests import SampleState
from opsd.rollout.transfer import send
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import FinishReason, Trajectory


@dataclass(frozen=True)
class DrawPlan:
    """The sampling state of one batch for its next few decode steps, so that a step does no Python work per sample.

    Attributes:
        draws: The random draws, or None for greedy decoding.
        steps_until_stop: [rows, 1] decode steps until each sample reaches `rollout.min_new_tokens`, and may stop.
        max_steps_until_stop: The largest of those. From this step on, no stop token is suppressed.
        penalty: The repetition penalty, or None if it is off.
    """

    draws: Draws | None
    steps_until_stop: Tensor
    max_steps_until_stop: int
    penalty: RepetitionPenalty | None


@dataclass(frozen=True)
class Sampler:
    """The LM head and the sampling rules, which turn hidden states into tokens and decide when a sample ends.

    An engine calls `plan` for a batch, `choose` at each decode step, and `record` to copy the tokens to the host.
    """

    head: Head  # may be on another device than the hidden states
    vocabulary: Vocabulary
    tokenizer: Any

    @cached_property
    def draws(self) -> type[Draws]:
        """The `Draws` class for this head's logits. It is selected at first use, since most teachers never sample."""
        dtype = self.head.weight.dtype if self._head_is_plain_matmul else torch.float32
        return select_draws(self.head.weight.device, dtype, self._num_logits)

    @cached_property
    def _penalised_draws(self) -> type[Draws]:
        """The `Draws` class for logits after the repetition penalty, which are float32 whatever the head's dtype."""
        return select_draws(self.head.weight.device, torch.float32, self._num_logits)

    def plan(self, samples: Sequence[SampleState], steps: int, settings: RolloutSettings) -> DrawPlan:
        """Put on the device all that `choose` needs to draw the next `steps` tokens of each sample."""
        device = self.head.weight.device
        lengths = np.array([len(sample.ids) for sample in samples], dtype=np.int64)

        penalty = None
        if settings.repetition_penalty != 1:
            seen_ids = [sample.update_seen() for sample in samples]
            penalty = RepetitionPenalty(settings.repetition_penalty, seen_ids, steps, self._num_logits, device)

        draws = None
        if settings.temperature:
            keys = philox_keys([sample.seed for sample in samples])
            draws_class = self.draws if penalty is None else self._penalised_draws
            draws = draws_class(send(keys, device), send(lengths, device), steps, settings)

        steps_until_stop = settings.min_new_tokens - lengths
        return DrawPlan(draws, send(steps_until_stop[:, None], device), int(steps_until_stop.max()), penalty)

    def choose(self, hidden: Tensor, plan: DrawPlan, step: int) -> Tensor:
        """Choose the next token of each sample from its [rows, hidden] hidden state.

        `step` counts the decode steps since the plan was made. The [rows] token ids stay on the device, and are
        `NOT_FINITE` where a row's logits are not finite.
        """
        if plan.penalty is None:
            return self._choose_from_logits(self._logits(hidden), plan, step)
        penalised_logits = plan.penalty.apply(self._logits(hidden), step)  # [rows, vocab]
        tokens = self._choose_from_logits(penalised_logits, plan, step)
        plan.penalty.add(tokens, step)
        return tokens

    def record(self, samples: Sequence[SampleState], steps: Sequence[Tensor], settings: RolloutSettings) -> None:
        """Copy the chosen tokens to the host, append them to their samples, and mark the samples that have ended.

        `steps` has the [rows] tokens of each decode step. Tokens after a sample's end are dropped. The caller must not
        run more steps than any unfinished sample's token limit allows.
        """
        tokens_by_sample = torch.stack(list(steps), dim=1).tolist()  # [rows, steps]
        for sample, tokens in zip(samples, tokens_by_sample, strict=True):
            if sample.has_ended:
                continue
            if settings.stop or not self._ending_tokens.isdisjoint(tokens):
                self._append_until_end(sample, tokens, settings)
            else:  # only the token limit can end this sample, so the tokens need no check one by one
                sample.ids += tokens
                sample.has_ended = len(sample.ids) == _token_limit(sample, settings)

    def trajectory(self, sample: SampleState, settings: RolloutSettings) -> Trajectory:
        """Return a finished sample as a `Trajectory`, with the reason why it ended."""
        ids = tuple(sample.ids)
        finish_reason = FinishReason.of(ids, self.vocabulary.stop_ids, _token_limit(sample, settings))
        return Trajectory.unmasked(ids, finish_reason)

    def _choose_from_logits(self, logits: Tensor, plan: DrawPlan, step: int) -> Tensor:
        """Suppress the forbidden ids in [rows, vocab] logits, in place, and draw or greedily pick [rows] tokens.

        Stop tokens are forbidden for a sample that is shorter than `rollout.min_new_tokens`.
        """
        if len(self._suppressed_ids):
            logits.index_fill_(1, self._suppressed_ids, -torch.inf)
        if step < plan.max_steps_until_stop:
            stop_logits = logits.index_select(1, self._stop_ids)  # [rows, stop ids]
            stop_logits.masked_fill_(plan.steps_until_stop > step, -torch.inf)
            logits.index_copy_(1, self._stop_ids, stop_logits)

        if plan.draws is not None:
            return plan.draws(logits, step)
        max_logits, tokens = logits.max(-1)
        return tokens.where(max_logits.isfinite(), NOT_FINITE)

    def _logits(self, hidden: Tensor) -> Tensor:
        """Apply the LM head to [rows, hidden] states, and return [rows, vocab] logits on the head's device."""
        if self._head_is_plain_matmul:
            return times_transposed(hidden.to(self.head.weight.device), self.head.weight[: self._num_logits])
        return self.head.logits(hidden, self._num_logits)

    @cached_property
    def _head_is_plain_matmul(self) -> bool:
        """Whether the LM head has no bias, soft cap or scale.

        `Head.logits` would then add only a copy to float32, which drawing does not need.
        """
        return self.head.bias is None and self.head.cap is None and self.head.scale == 1

    @cached_property
    def _num_logits(self) -> int:
        """The number of logits that are computed per row.

        Drawing works on whole blocks of ids. If the LM head has enough rows, the vocabulary is rounded up to whole
        blocks, so that the logits need no padding.
        """
        width = self.vocabulary.width
        padding = -width % block_size(width)
        return min(len(self.head.weight), width + padding)

    @cached_property
    def _suppressed_ids(self) -> Tensor:
        """The ids that are never sampled: media placeholders, and those beyond the vocabulary."""
        ids_beyond_vocabulary = range(self.vocabulary.width, self._num_logits)
        return self._to_logit_indices([*self.vocabulary.placeholder_ids, *ids_beyond_vocabulary])

    @cached_property
    def _stop_ids(self) -> Tensor:
        """The stop tokens, as indices into a row of logits."""
        return self._to_logit_indices(self.vocabulary.stop_ids)

    def _to_logit_indices(self, ids: Sequence[int]) -> Tensor:
        """Return the distinct ids as an index tensor on the head's device, without those that have no logit."""
        unique_ids = np.unique(np.array(ids, dtype=np.int64))
        return send(unique_ids[unique_ids < self._num_logits], self.head.weight.device)

    @cached_property
    def _ending_tokens(self) -> frozenset[int]:
        """The tokens after which a sample cannot go on: the stop tokens, and the `NOT_FINITE` marker."""
        return frozenset([*self.vocabulary.stop_ids, NOT_FINITE])

    def _append_until_end(self, sample: SampleState, tokens: Sequence[int], settings: RolloutSettings) -> None:
        """Append tokens to a sample one by one until it ends. Raise a `UserError` if the logits were not finite."""
        for token in tokens:
            if token == NOT_FINITE:
                raise UserError("A model's logits are not finite. Check its weights, or lower train.learning_rate.")
            sample.ids.append(token)
            if self._should_end(sample, settings):
                sample.has_ended = True
                return

    def _should_end(self, sample: SampleState, settings: RolloutSettings) -> bool:
        """Return whether a sample's last token is a stop token, reaches the token limit, or completes a stop string."""
        completion = sample.ids
        if completion[-1] in self._ending_tokens or len(completion) == _token_limit(sample, settings):
            return True
        if not settings.stop or len(completion) < settings.min_new_tokens:
            return False
        return self._completes_stop_string(completion, settings.stop)

    def _completes_stop_string(self, completion: Sequence[int], stop_strings: Sequence[str]) -> bool:
        """Return whether the completion's last token adds an occurrence of one of the stop strings to its text."""
        # A token has at least one byte, so only the last few need decoding. One extra token keeps a leading space.
        max_stop_bytes = max(len(stop.encode()) for stop in stop_strings)
        recent_ids = completion[-1 - max_stop_bytes :]
        text = self.tokenizer.decode(recent_ids)
        if not any(stop in text for stop in stop_strings):
            return False
        text_before = self.tokenizer.decode(recent_ids[:-1])
        return any(text.count(stop) > text_before.count(stop) for stop in stop_strings)


def _token_limit(sample: SampleState, settings: RolloutSettings) -> int:
    """Return the maximum number of tokens in a sample's completion, or in its current turn."""
    return min(sample.cap, settings.max_new_tokens)
