"""The part of a gated delta net that mixes tokens: a short causal convolution, followed by the delta rule.

Its recurrent state is a pair: the convolution's last inputs, [sequences, taps - 1, channels], and the delta rule's
matrices, [sequences, heads, key dim, value dim] in float32. The channels are the query, key and value, concatenated.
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
    """Return a function that runs the convolution and the delta rule of one of transformers' gated delta nets.

    The function maps inputs of [sequences, tokens, channels + 2 * heads] and an optional initial state to outputs of
    [sequences, tokens, heads * value dim] and the final state.

    Each weight enters the autograd graph once, here, however often the function is called. So gradients arrive in the
    same order on all ranks.
    """
    taps = net.conv1d.weight[:, 0].T.contiguous()  # [taps, channels]
    decay_rate = -net.A_log.float().exp()  # [heads]
    decay_bias = net.dt_bias.clone()  # [heads]

    def scan(inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        qkv, decay, beta = inputs.split([net.conv_dim, net.num_v_heads, net.num_v_heads], dim=-1)
        if state:
            conv_state, matrices = state
        else:
            conv_state = qkv.new_zeros(len(qkv), len(taps) - 1, net.conv_dim)
            matrices = None

        tokens = qkv.shape[1]
        window = torch.cat([conv_state, qkv], dim=1)  # [sequences, taps - 1 + tokens, channels]
        qkv = ACT2FN[net.activation](_convolve(window, taps))
        query, key, value = qkv.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
        output, matrices = delta_rule(
            query.unflatten(-1, (-1, net.head_k_dim)),
            key.unflatten(-1, (-1, net.head_k_dim)),
            value.unflatten(-1, (-1, net.head_v_dim)),
            decay_rate * softplus(decay.float() + decay_bias),
            beta.sigmoid(),
            matrices,
        )
        output = output.flatten(2)
        conv_state = window[:, tokens:].clone()  # a view would keep the whole window alive
        return output, (conv_state, matrices)

    return scan


def empty_state(net: Any, sequences: int) -> RecurrentState:
    """Return a gated delta net's state before the first token: zeros for the convolution and for the delta rule."""
    weight = net.conv1d.weight  # [channels, 1, taps]
    conv_state = weight.new_zeros(sequences, weight.shape[-1] - 1, net.conv_dim)
    matrices = weight.new_zeros(sequences, net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=torch.float32)
    return conv_state, matrices


@dataclass(frozen=True, eq=False)
class DeltaNetWeights:
    """The weights that `advance` needs. They are views of the net's own, so a CUDA graph sees every update to them."""

    taps: Tensor  # [taps, channels]
    log_decay_rate: Tensor  # [heads]
    decay_bias: Tensor  # [heads]

    @classmethod
    def of(cls, net: Any) -> Self:
        """Take detached views of the convolution and decay weights of one of transformers' gated delta nets."""
        return cls(net.conv1d.weight.detach()[:, 0].T, net.A_log.detach(), net.dt_bias.detach())


def advance(weights: DeltaNetWeights, inputs: Tensor, conv_state: Tensor, matrices: Tensor) -> Tensor:
    """Run a gated delta net's convolution and delta rule on one new token of each row, updating both states in place.

    Args:
        weights: The net's convolution and decay weights.
        inputs: The projected query, key and value, then the decay and beta: [rows, channels + 2 * heads].
        conv_state: The convolution's last inputs, [rows, taps - 1, channels].
        matrices: The delta rule's state, [rows, heads, key dim, value dim].

    Returns:
        The outputs, [rows, heads * value dim].
    """
    _, heads, key_dim, value_dim = matrices.shape
    channels = conv_state.shape[-1]
    qkv, decay, beta = inputs.split_with_sizes([channels, heads, heads], 1)
    window = torch.cat([conv_state, qkv[:, None]], dim=1)  # [rows, taps, channels]
    conv_state.copy_(window[:, 1:])
    qkv = silu((window.float() * weights.taps).sum(1))  # [rows, channels]

    value_width = heads * value_dim
    query_and_key, value = qkv.split_with_sizes([channels - value_width, value_width], 1)
    decay = -weights.log_decay_rate.float().exp() * softplus(decay.float() + weights.decay_bias)
    output = advance_in_place(
        query_and_key.unflatten(1, (2, -1, key_dim)),
        value.unflatten(1, (heads, value_dim)),
        decay,
        beta.sigmoid(),
        matrices,
    )
    return output.flatten(1).to(inputs.dtype)


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    """Apply a causal depthwise convolution with `taps` of [taps, channels], accumulating in float32.

    `window` is [sequences, taps - 1 + tokens, channels], and the result is [sequences, tokens, channels].
    """
    tokens = window.shape[1] - len(taps) + 1
    total = window[:, :tokens] * taps[0].float()
    for shift in range(1, len(taps)):
        total = total.addcmul(window[:, shift : shift + tokens], taps[shift])
    return total.to(window.dtype)
