"""Draws completions token by token from hidden states, for any engine. No generation config applies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import UserError
from opsd.models import Head
from opsd.rollout.sampling import draw_tokens, truncate
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import Completion

_NOT_FINITE = -1  # stands in for the token of a row whose logits are broken

# From the samples that go on, every sample's last id and the step, to the next hidden state of each that goes on.
Advance = Callable[[list[int], list[int], int], Tensor]


@dataclass(frozen=True)
class Sampler:
    head: Head  # may be on another device than the hidden states
    vocabulary: Vocabulary
    tokenizer: Any

    def complete(
        self, hidden: Tensor, advance: Advance, seeds: Sequence[int], settings: RolloutSettings
    ) -> list[Completion]:
        """`hidden` has a row for each seed: the state at the end of that sample's prompt."""
        generators = [np.random.default_rng(seed) for seed in seeds]
        biases = {may_stop: self.vocabulary.bias(may_stop, self.head.weight.device) for may_stop in (False, True)}
        completions: list[list[int]] = [[] for _ in generators]
        running = list(range(len(generators)))
        for step in range(settings.max_new_tokens):
            bias = biases[step >= settings.min_new_tokens]
            chosen = self._choose(hidden, bias, [generators[row] for row in running], settings).tolist()
            if _NOT_FINITE in chosen:
                raise UserError("A model's logits are not finite. Check its weights, or lower train.learning_rate.")
            for row, token in zip(running, chosen, strict=True):
                completions[row].append(token)
            running = [row for row in running if not self._has_ended(completions[row], settings)]
            if not running:
                break
            hidden = advance(running, [completion[-1] for completion in completions], step)
        return [tuple(completion) for completion in completions]

    def _choose(
        self, hidden: Tensor, bias: Tensor, generators: Sequence[np.random.Generator], settings: RolloutSettings
    ) -> Tensor:
        logits = self.head.cut(self.vocabulary.width).logits(hidden) + bias
        best, tokens = logits.max(-1)
        if settings.temperature:
            scaled = (logits - best[:, None]) / settings.temperature
            tokens = draw_tokens(truncate(scaled, settings.top_k, settings.top_p), generators)
        return tokens.where(best.isfinite(), _NOT_FINITE)

    def _has_ended(self, completion: Sequence[int], settings: RolloutSettings) -> bool:
        if completion[-1] in self.vocabulary.stop_ids or len(completion) == settings.max_new_tokens:
            return True
        may_stop = bool(settings.stop) and len(completion) >= settings.min_new_tokens
        return may_stop and self._has_just_said(completion, settings.stop)

    def _has_just_said(self, completion: Sequence[int], stops: Sequence[str]) -> bool:
        """A token has at least one byte, so only the last few need decoding. One extra keeps a leading space."""
        recent = completion[-1 - max(len(stop.encode()) for stop in stops) :]
        now, before = (self.tokenizer.decode(ids) for ids in (recent, recent[:-1]))
        return any(now.count(stop) > before.count(stop) for stop in stops)
