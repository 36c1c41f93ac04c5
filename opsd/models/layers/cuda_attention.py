"""torch's two variable-length attention kernels for CUDA. Each takes all the stretches in one call."""

from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from opsd.models.layers.attention_kernels import Attended, Gradients, Sequences, joined

aten = torch.ops.aten

# The memory-efficient kernel's numbers for its masks, and the multiple to which it pads a stretch's log-sum-exps.
_NO_MASK = 0
_CAUSAL_FROM_BOTTOM_RIGHT = 2
_LSE_ALIGNMENT = 32
# Its backward pass takes scratch memory as if every stretch were the longest. A call gets so many such queries at most.
_MOST_PADDED_QUERIES = 1 << 16


class CudaFlash:
    """FlashAttention, for bfloat16 from Ampere on."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        layout = self._layout(sequences, q.device)
        out, lse, *_ = aten._flash_attention_forward(*map(_tokens_first, (q, k, v)), *layout, False, scale=scale)
        return _heads_first(out), lse[None]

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
        states = map(_tokens_first, (grad, q, k, v, out))
        unread = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # dropout's random state
        layout = self._layout(sequences, q.device)
        dq, dk, dv = aten._flash_attention_backward(*states, lse[0].contiguous(), *layout, *unread, scale=scale)
        return _heads_first(dq), _heads_first(dk), _heads_first(dv)

    def _layout(self, sequences: Sequences, device: torch.device) -> tuple[Tensor | int | float | bool, ...]:
        # Told that no stretch has two queries, the kernel would take its decoding path, which regroups the heads.
        longest = max(2, *sequences.queries), max(sequences.keys)
        return *sequences.offsets(device).unbind(), *longest, 0.0, sequences.causal


class CudaEfficient:
    """The memory-efficient kernel, which also takes float32. It knows no grouped heads, so the keys are repeated."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        states = self._states(q, k, v)
        layout = self._layout(sequences, q.device)
        mask = self._mask(sequences)
        out, padded_lse, *_ = aten._efficient_attention_forward(*states, None, *layout, 0.0, mask, True, scale=scale)
        stretches, places = self._lse_places(sequences, q)
        return out.transpose(1, 2), padded_lse[stretches, :, places].T[None]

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
        runs = _runs(sequences)
        totals = Sequences(tuple(sum(run.queries) for run in runs), tuple(sum(run.keys) for run in runs), False)
        gradients = []
        for tensors, run in zip(totals.split([grad, q, out, lse], [k, v]), runs, strict=True):
            gradients.append(self._backward_of_run(tensors, run, scale))
        dq, dk, dv = map(joined, zip(*gradients, strict=True))
        return dq, dk, dv

    def _backward_of_run(self, tensors: tuple[Tensor, ...], sequences: Sequences, scale: float) -> Gradients:
        grad, q, out, lse, k, v = tensors
        longest = max(sequences.queries)
        padded_lse = lse.new_full((len(sequences.queries), q.shape[1], longest + -longest % _LSE_ALIGNMENT), torch.inf)
        stretches, places = self._lse_places(sequences, q)
        padded_lse[stretches, :, places] = lse[0].T
        unread = torch.empty((), dtype=torch.long)  # dropout's random state
        dq, dk, dv, _ = aten._efficient_attention_backward(
            _tokens_first(grad)[None],
            *self._states(q, k, v),
            None,
            _tokens_first(out)[None],
            *self._layout(sequences, q.device),
            padded_lse,
            0.0,
            unread,
            unread,
            self._mask(sequences),
            False,
            scale=scale,
        )
        dk, dv = (gradient.unflatten(2, (k.shape[1], -1)).sum(3) for gradient in (dk, dv))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    def _states(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Return the three as [1, tokens, heads, dim]."""
        repeats = q.shape[1] // k.shape[1]
        keys, values = (states.transpose(1, 2).repeat_interleave(repeats, dim=2) for states in (k, v))
        return [_tokens_first(q)[None], keys, values]

    def _layout(self, sequences: Sequences, device: torch.device) -> tuple[Tensor | int, ...]:
        return *sequences.offsets(device).unbind(), max(sequences.queries), max(sequences.keys)

    def _mask(self, sequences: Sequences) -> int:
        return _CAUSAL_FROM_BOTTOM_RIGHT if sequences.causal else _NO_MASK

    def _lse_places(self, sequences: Sequences, q: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's stretch, and its place in that. The kernel gives [stretches, heads, places]."""
        starts = sequences.offsets(q.device)[0].long()
        tokens = torch.arange(q.shape[2], device=q.device)
        stretches = torch.searchsorted(starts, tokens, right=True) - 1
        return stretches, tokens - starts[stretches]


@lru_cache(maxsize=4)  # a pass has up to four calls, which all of its layers repeat
def _runs(sequences: Sequences) -> list[Sequences]:
    """Cut the stretches into runs of neighbours that stay within `_MOST_PADDED_QUERIES`."""
    starts = [0]
    longest = 0
    for number, length in enumerate(sequences.queries):
        longest = max(longest, length)
        if number > starts[-1] and (number + 1 - starts[-1]) * longest > _MOST_PADDED_QUERIES:
            starts.append(number)
            longest = length
    runs = [slice(start, end) for start, end in pairwise([*starts, len(sequences.queries)])]
    return [Sequences(sequences.queries[run], sequences.keys[run], sequences.causal) for run in runs]


def _tokens_first(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1).contiguous()


def _heads_first(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]
