"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). For each token, with a matrix S for each head:

S = exp(decay) * S;  S += beta * outer(key, value - key @ S);  output = query @ S
"""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_flash_linear_attention_available

CHUNK_TOKENS = 64


def uses_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """flash-linear-attention's, which are written for half precision."""
    return device.type == "cuda" and dtype != torch.float32 and is_flash_linear_attention_available()


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Inputs are [sequences, tokens, heads, ...], and a state is [sequences, heads, key dim, value dim] in float32.

    Queries and keys are normalised here, and several value heads may share each.
    """
    sharing, dtype = value.shape[2] // key.shape[2], value.dtype
    if uses_kernels(value.device, dtype):
        query, key = query.repeat_interleave(sharing, dim=2), key.repeat_interleave(sharing, dim=2)
        return _with_kernels(query, key, value, decay, beta, state)
    query, key, value, decay, beta = (each.transpose(1, 2).float() for each in (query, key, value, decay, beta))
    query, key = _unit(query) * key.shape[-1] ** -0.5, _unit(key)
    query, key = query.repeat_interleave(sharing, dim=1), key.repeat_interleave(sharing, dim=1)
    state = key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1]) if state is None else state
    output, state = (_step if key.shape[2] == 1 else _in_chunks)(query, key, value, decay, beta, state)
    return output.transpose(1, 2).to(dtype), state


def _with_kernels(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule  # optional

    # The second has no backward. Only decoding runs in inference mode, so a teacher rounds as its student does.
    kernel = fused_recurrent_gated_delta_rule if torch.is_inference_mode_enabled() else chunk_gated_delta_rule
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return kernel(query, key, value, g=decay, beta=beta, **options)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _step(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * decay.exp()[..., None]
    state = state.addcmul(key.mT, beta[..., None] * (value - key @ state))
    return query @ state, state


def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """What a chunk's tokens write solves a triangular system, so only the chunks need follow one another."""
    tokens = key.shape[2]
    size = -(-tokens // -(-tokens // CHUNK_TOKENS))  # equal chunks, with the least padding
    query, key, value, decay, beta = (
        pad(each, (0, 0, 0, -tokens % size)).unflatten(2, (-1, size))
        for each in (query, key, value, decay[..., None], beta[..., None])
    )
    # What is left at token i of token j. Each pair has its own sum: a difference of running sums loses digits.
    left = decay.expand(-1, -1, -1, -1, size).tril(-1).cumsum(-2).exp().tril()
    left_of_state, weighted = decay.cumsum(-2).exp(), key * beta
    known = torch.cat([value * beta, weighted * left_of_state], dim=-1)
    solved = torch.linalg.solve_triangular(weighted @ key.mT * left, known, upper=False, unitriangular=True)
    alone, erasing = solved.split([value.shape[-1], key.shape[-1]], dim=-1)

    states, written = [], []
    parts = alone, erasing, (key * left[..., -1, :, None]).mT, left_of_state[..., -1:, :]
    for own, erased, keys, kept in zip(*(part.unbind(2) for part in parts), strict=True):
        states.append(state)
        written.append(own - erased @ state)
        state = state * kept + keys @ written[-1]
    output = (query * left_of_state) @ torch.stack(states, 2) + (query @ key.mT * left) @ torch.stack(written, 2)
    return output.flatten(2, 3)[:, :, :tokens], state
