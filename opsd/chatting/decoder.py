"""Token-by-token generation of one reply, with the model's own forward and KV cache. No generation config applies."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opsd.errors import UserError
from opsd.models import PlainBackbone, PretrainedModel, TransformersCache
from opsd.rollout import Vocabulary
from opsd.types import Completion, FinishReason, Prompt, Trajectory


class Decoder:
    """A decoder that streams one reply token by token, whereas the rollout engines return whole batches."""

    def __init__(self, pretrained: PretrainedModel, model: Any, temperature: float, stop: Sequence[str]) -> None:
        """Wrap a loaded `model`, whose `pretrained` must be on the plain path.

        A `temperature` of 0 is greedy. `stop` has the strings that end a reply, as `rollout.stop` does.
        """
        self._backbone = PlainBackbone(pretrained.family, model)
        self._vocabulary = Vocabulary.of(pretrained, model)
        self._tokenizer = pretrained.tokenizer
        self._temperature = temperature
        self._stop = stop

    @torch.no_grad()
    def decode(self, prompt: Prompt, max_new_tokens: int) -> Iterator[Trajectory]:
        """Yield the whole reply so far after each token. Its finish reason is LENGTH until it ends by itself."""
        cache = TransformersCache(self._backbone.transformers_forward, prompt)
        hidden = cache.hidden  # [1, hidden], at the prompt's last token
        ids: Completion = ()
        while True:
            ids += (self._next_token(hidden),)
            reason = self._finish_reason(ids)
            yield Trajectory.unmasked(ids, reason)
            if reason is not FinishReason.LENGTH or len(ids) == max_new_tokens:
                return
            hidden = cache.advance([0], ids[-1:])

    def _next_token(self, hidden: Tensor) -> int:
        """Choose the next token from the last `hidden` state [1, hidden]. Media placeholders are never chosen."""
        width = self._vocabulary.width
        (logits,) = self._backbone.head.logits(hidden, width)  # [vocab]
        placeholder_ids = [token for token in self._vocabulary.placeholder_ids if token < width]
        logits[placeholder_ids] = -torch.inf
        highest = logits.max()
        if not highest.isfinite():
            raise UserError("The model's logits are not finite. Check its weights.")
        if not self._temperature:
            return int(logits.argmax())
        scaled_logits = (logits - highest).double() / self._temperature
        probabilities = scaled_logits.softmax(-1)
        return int(torch.multinomial(probabilities, 1))

    def _finish_reason(self, ids: Completion) -> FinishReason:
        """Return why the reply `ids` has ended: on a stop token or a stop string. LENGTH means that it has not."""
        if ids[-1] in self._vocabulary.stop_ids:
            return FinishReason.STOP_ID
        if self._stop:
            text = self._tokenizer.decode(ids)
            if any(stop in text for stop in self._stop):
                return FinishReason.STOP_STRING
        return FinishReason.LENGTH
