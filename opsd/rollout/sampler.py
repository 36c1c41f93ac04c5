"""Draws each sample's next token from its hidden state, for any engine. No generation config applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import UserError
from opsd.models import Head
from opsd.rollout.requests import SampleState
from opsd.rollout.sampling import draw_tokens, truncate
from opsd.rollout.transfer import send
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import FinishReason, Trajectory

_NOT_FINITE = -1  # stands in for the token of a row whose logits are broken


@dataclass(frozen=True)
class Sampler:
    head: Head  # may be on another device than the hidden states
    vocabulary: Vocabulary
    tokenizer: Any

    def choose(
        self, hidden: Tensor, samples: Sequence[SampleState], settings: RolloutSettings, ahead: int = 0
    ) -> Tensor:
        """[samples] ids, which stay on the device. `ahead` counts each one's ids that are chosen and not yet recorded.

        `hidden` has a row for each sample, or one for all.
        """
        logits = self.head.logits(hidden, self.vocabulary.width).expand(len(samples), -1).contiguous()
        placeholders, stops = self._special_ids
        logits.index_fill_(1, placeholders, -torch.inf)
        if any(too_short := [len(sample.ids) + ahead < settings.min_new_tokens for sample in samples]):
            logits[:, stops] = logits[:, stops].masked_fill(send(too_short, logits.device)[:, None], -torch.inf)
        best = logits.amax(-1)
        if not settings.temperature:
            tokens = logits.argmax(-1)
        else:
            scaled = logits.sub_(best[:, None])
            scaled = scaled if settings.temperature == 1 else scaled.div_(settings.temperature)
            tokens = draw_tokens(truncate(scaled, settings.top_k, settings.top_p), [each.generator for each in samples])
        return tokens.where(best.isfinite(), _NOT_FINITE)

    def record(self, samples: Sequence[SampleState], steps: Sequence[Tensor], settings: RolloutSettings) -> None:
        """Reads the chosen ids back, and gives each sample those up to its end."""
        for tokens in torch.stack(list(steps)).tolist():
            for sample, token in zip(samples, tokens, strict=True):
                if sample.has_ended:
                    continue
                if token == _NOT_FINITE:
                    raise UserError("A model's logits are not finite. Check its weights, or lower train.learning_rate.")
                sample.ids.append(token)
                sample.has_ended = self._has_ended(sample.ids, settings)

    def trajectory(self, sample: SampleState, settings: RolloutSettings) -> Trajectory:
        """Return the trajectory of a sample that has ended."""
        ids = tuple(sample.ids)
        return Trajectory.unmasked(ids, FinishReason.of(ids, self.vocabulary.stop_ids, settings.max_new_tokens))

    def _has_ended(self, completion: Sequence[int], settings: RolloutSettings) -> bool:
        if completion[-1] in self.vocabulary.stop_ids or len(completion) == settings.max_new_tokens:
            return True
        may_stop = bool(settings.stop) and len(completion) >= settings.min_new_tokens
        return may_stop and self._has_just_said(completion, settings.stop)

    @cached_property
    def _special_ids(self) -> list[Tensor]:
        """The placeholders and the stop ids, of those that have a logit."""
        vocabulary = self.vocabulary
        kinds = (np.array(ids, dtype=np.int64) for ids in (vocabulary.placeholder_ids, vocabulary.stop_ids))
        return [send(ids[ids < vocabulary.width], self.head.weight.device) for ids in kinds]

    def _has_just_said(self, completion: Sequence[int], stops: Sequence[str]) -> bool:
        """A token has at least one byte, so only the last few need decoding. One extra keeps a leading space."""
        recent = completion[-1 - max(len(stop.encode()) for stop in stops) :]
        now, before = (self.tokenizer.decode(ids) for ids in (recent, recent[:-1]))
        return any(now.count(stop) > before.count(stop) for stop in stops)
