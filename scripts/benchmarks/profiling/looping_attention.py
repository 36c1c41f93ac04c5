"""Attention by one call for each sequence, to compare the single call with. A run never uses it."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from opsd.models.layers.attention_kernels import Attended, AttentionBackend, Gradients, Sequences, concat_tokens


@dataclass(frozen=True)
class OneAtATime:
    """An attention backend that calls another once for each prompt and each completion."""

    backend: AttentionBackend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        results = []
        for stretch, (queries, keys, values) in zip(_apart(sequences), sequences.split([q], [k, v]), strict=True):
            results.append(self.backend.forward(queries, keys, values, stretch, scale))
        outputs, lses = zip(*results, strict=True)
        return concat_tokens(outputs), concat_tokens(lses)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        sequences: Sequences,
        scale: float,
    ) -> Gradients:
        results = []
        for stretch, parts in zip(_apart(sequences), sequences.split([grad, q, out, lse], [k, v]), strict=True):
            gradient, queries, outputs, lses, keys, values = parts
            results.append(self.backend.backward(gradient, queries, keys, values, outputs, lses, stretch, scale))
        for_queries, for_keys, for_values = zip(*results, strict=True)
        return concat_tokens(for_queries), concat_tokens(for_keys), concat_tokens(for_values)


def _apart(sequences: Sequences) -> Iterator[Sequences]:
    for queries, keys in zip(sequences.queries, sequences.keys, strict=True):
        yield Sequences((queries,), (keys,), sequences.causal)
