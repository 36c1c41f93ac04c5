"""What a gated delta net does between tokens: a short convolution, and then the delta rule.

Its state is the convolution's last inputs, [sequences, taps - 1, channels], and the rule's matrices in float32.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from opsd.models.layers.delta_rule import advance_in_place, delta_rule
from opsd.types import RecurrentState, Scan


def scan_of(net: Any) -> Scan:
    """Return the scan of one of transformers' nets.

    Each weight is read once, however many scans there are, so that gradients arrive in one order on all ranks.
    """
    taps = net.conv1d.weight[:, 0].T.contiguous()
    rate = -net.A_log.float().exp()
    bias = net.dt_bias.clone()

    def scan(inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        mixed, decay, beta = inputs.split([net.conv_dim, net.num_v_heads, net.num_v_heads], dim=-1)
        recent, matrices = state or (mixed.new_zeros(len(mixed), len(taps) - 1, net.conv_dim), None)
        tokens = mixed.shape[1]
        window = torch.cat([recent, mixed], dim=1)
        mixed = ACT2FN[net.activation](_convolve(window, taps))
        query, key, value = mixed.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
        output, matrices = delta_rule(
            query.unflatten(-1, (-1, net.head_k_dim)),
            key.unflatten(-1, (-1, net.head_k_dim)),
            value.unflatten(-1, (-1, net.head_v_dim)),
            rate * softplus(decay.float() + bias),
            beta.sigmoid(),
            matrices,
        )
        return output.flatten(2), (window[:, tokens:].clone(), matrices)  # a view would keep the whole window

    return scan


def empty_state(net: Any, sequences: int) -> RecurrentState:
    """Return the state that precedes a sequence's first token."""
    weight = net.conv1d.weight
    recent = weight.new_zeros(sequences, weight.shape[-1] - 1, net.conv_dim)
    matrices = weight.new_zeros(sequences, net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=torch.float32)
    return recent, matrices


@dataclass(frozen=True, eq=False)
class StepWeights:
    """A net's own weights, which a CUDA graph finds again after an update."""

    taps: Tensor  # [taps, channels]
    log_rate: Tensor
    bias: Tensor

    @classmethod
    def of(cls, net: Any) -> Self:
        return cls(net.conv1d.weight.detach()[:, 0].T, net.A_log.detach(), net.dt_bias.detach())


def advance(weights: StepWeights, inputs: Tensor, recent: Tensor, matrices: Tensor) -> Tensor:
    """Scan one token of each row, from [rows, channels] to [rows, value width], and update the state in place."""
    _, heads, key_dim, value_dim = matrices.shape
    channels = recent.shape[-1]
    mixed, decay, beta = inputs.split_with_sizes([channels, heads, heads], 1)
    window = torch.cat([recent, mixed[:, None]], dim=1)
    recent.copy_(window[:, 1:])
    mixed = silu((window.float() * weights.taps).sum(1))

    query_and_key, value = mixed.split_with_sizes([channels - heads * value_dim, heads * value_dim], 1)
    decay = -weights.log_rate.float().exp() * softplus(decay.float() + weights.bias)
    output = advance_in_place(
        query_and_key.unflatten(1, (2, -1, key_dim)),
        value.unflatten(1, (heads, value_dim)),
        decay,
        beta.sigmoid(),
        matrices,
    )
    return output.flatten(1).to(inputs.dtype)


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    """Convolve [sequences, tokens, channels] in float32. The first `len(taps) - 1` tokens get no output."""
    tokens = window.shape[1] - len(taps) + 1
    total = window[:, :tokens] * taps[0].float()
    for shift in range(1, len(taps)):
        total = total.addcmul(window[:, shift : shift + tokens], taps[shift])
    return total.to(window.dtype)
