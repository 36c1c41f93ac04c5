"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), the recurrence in Qwen3.5's linear attention layers.

Each head has a state matrix S of [key dim, value dim]. For each token:

    S = exp(decay) * S
    S = S + beta * outer(key, value - key @ S)
    output = query @ S
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from subprocess import CalledProcessError
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_flash_linear_attention_available

from opsd.errors import first_line, is_out_of_memory
from opsd.models.layers.compiling import first_mismatch

CHUNK_TOKENS = 64

# The relative error that a kernel's result may have. A wrong result has an error of about 1.
_KERNEL_TOLERANCE = 0.05

Rule = Callable[..., tuple[Tensor, Tensor]]  # an implementation with the signature of `delta_rule`


class Heads(NamedTuple):
    """The number of value heads and their dimensions, which are the sizes that Triton compiles a kernel for."""

    number: int
    key_dim: int
    value_dim: int


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Apply the gated delta rule to a batch of sequences, with flash-linear-attention's kernels if they are usable.

    Queries and keys are L2-normalized here. Several value heads may share one key head.

    Args:
        query: [sequences, tokens, key heads, key dim].
        key: [sequences, tokens, key heads, key dim].
        value: [sequences, tokens, heads, value dim].
        decay: The logarithm of the factor by which the state decays at each token, [sequences, tokens, heads].
        beta: How strongly each token writes to the state, [sequences, tokens, heads].
        state: The initial state, [sequences, heads, key dim, value dim] in float32, or `None` for zeros.

    Returns:
        The outputs, [sequences, tokens, heads, value dim], and the state after the last token.
    """
    heads = Heads(number=value.shape[2], key_dim=key.shape[3], value_dim=value.shape[3])
    if why_no_kernels(value.device, value.dtype, heads):
        return _in_torch(query, key, value, decay, beta, state)
    return _with_kernels(query, key, value, decay, beta, state)


def advance_in_place(query_and_key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Apply the gated delta rule to one new token of each row, in float32, and update `state` in place.

    The state is by far the largest tensor. So the query and the key are multiplied with it together, before the
    update, and the update's effect on the output is added separately.

    Args:
        query_and_key: The query and the key, not yet normalized, [rows, 2, key heads, key dim].
        value: [rows, heads, value dim].
        decay: The logarithm of the factor by which the state decays, [rows, heads].
        beta: How strongly the token writes to the state, [rows, heads].
        state: [rows, heads, key dim, value dim].

    Returns:
        The outputs, [rows, heads, value dim].
    """
    heads_per_key = value.shape[1] // query_and_key.shape[2]
    query_and_key = _l2_normalize(query_and_key).transpose(1, 2)
    query_and_key = query_and_key.repeat_interleave(heads_per_key, dim=1)  # [rows, heads, 2, key dim]
    query, key = query_and_key.unbind(2)
    retention = decay.exp()[..., None]  # [rows, heads, 1]

    if torch.compiler.is_compiling():  # Inductor fuses these two sums into one kernel, but not a matrix product
        query_readout = (query[..., None] * state).sum(2)  # [rows, heads, value dim]
        key_readout = (key[..., None] * state).sum(2)
    else:
        query_readout, key_readout = (query_and_key @ state).unbind(2)

    delta = beta[..., None] * (value - retention * key_readout)  # [rows, heads, value dim]
    state.mul_(retention[..., None]).addcmul_(key[..., None], delta[:, :, None])
    query_dot_key = (query * key).sum(-1, keepdim=True)  # [rows, heads, 1]
    return (retention * query_readout + query_dot_key * delta) * key.shape[-1] ** -0.5


def why_no_kernels(device: torch.device, dtype: torch.dtype, heads: Heads) -> str:
    """Return why flash-linear-attention's kernels cannot be used, or an empty string if they can."""
    if device.type != "cuda" or dtype == torch.float32:
        return "flash-linear-attention's kernels need CUDA and bfloat16"
    if not is_flash_linear_attention_available():
        return "flash-linear-attention is not installed"
    fault = kernel_fault(device, dtype, heads)
    if fault:
        return f"flash-linear-attention failed its trial: {fault}"
    return ""


@cache
def kernel_fault(device: torch.device, dtype: torch.dtype, heads: Heads) -> str:
    """Test flash-linear-attention's kernels against plain torch, and return what went wrong, or "" if they agree.

    The test covers the forward pass, the backward pass and decoding. Whether they work depends on the GPU and on
    Triton: on Hopper, the backward pass raises with Triton 3.4 to 3.7.
    """
    try:
        from triton.errors import TritonError  # torch includes Triton only on some platforms
    except ImportError as error:
        return first_line(error)

    expected = _trial_results(_in_torch, device, dtype, heads)
    try:
        actual = _trial_results(_with_kernels, device, dtype, heads)
    except (TritonError, RuntimeError, ImportError, AssertionError, TypeError, ValueError, CalledProcessError) as error:
        if is_out_of_memory(error):
            raise
        return first_line(error).rstrip(".")

    mismatch = first_mismatch(actual, expected, _KERNEL_TOLERANCE)
    return f"its {mismatch} is not torch's" if mismatch else ""


@torch.inference_mode(False)
@torch.enable_grad()
def _trial_results(rule: Rule, device: torch.device, dtype: torch.dtype, heads: Heads) -> dict[str, Tensor]:
    """Run one implementation of the delta rule on fixed random inputs, and return its results by name.

    They are the output and state after more than one chunk, all gradients, and the results of one decoding step.
    """
    generator = torch.Generator().manual_seed(0)

    def random_tensor(shape: Sequence[int], tensor_dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, tensor_dtype)

    per_head = (2, CHUNK_TOKENS + 7, heads.number)  # sequences, tokens, heads
    inputs = {
        "query": random_tensor((*per_head, heads.key_dim)),
        "key": random_tensor((*per_head, heads.key_dim)),
        "value": random_tensor((*per_head, heads.value_dim)),
        "decay": -0.1 * random_tensor(per_head, torch.float32).sigmoid(),
        "beta": random_tensor(per_head).sigmoid(),
        "state": random_tensor((2, *heads), torch.float32),
    }
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    output, state = rule(*leaves)
    grad_outputs = [random_tensor(output.shape, output.dtype), random_tensor(state.shape, state.dtype)]
    gradients = torch.autograd.grad([output, state], leaves, grad_outputs)

    with torch.inference_mode():
        first_token_inputs = [tensor[:, :1].contiguous() for tensor in leaves[:-1]]
        decoded_output, decoded_state = rule(*first_token_inputs, inputs["state"].clone())

    results = {"output": output, "state": state, "decoded output": decoded_output, "decoded state": decoded_state}
    for name, gradient in zip(inputs, gradients, strict=True):
        results[f"gradient for the {name}"] = gradient
    return {name: tensor.detach() for name, tensor in results.items()}


def _in_torch(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute the gated delta rule in plain torch and float32, with the arguments and results of `delta_rule`."""
    heads_per_key = value.shape[2] // key.shape[2]
    output_dtype = value.dtype
    query = query.transpose(1, 2).float()  # [sequences, key heads, tokens, key dim]
    key = key.transpose(1, 2).float()
    value = value.transpose(1, 2).float()  # [sequences, heads, tokens, value dim]
    decay = decay.transpose(1, 2).float()  # [sequences, heads, tokens]
    beta = beta.transpose(1, 2).float()

    query = (_l2_normalize(query) * key.shape[-1] ** -0.5).repeat_interleave(heads_per_key, dim=1)
    key = _l2_normalize(key).repeat_interleave(heads_per_key, dim=1)
    sequences, heads, tokens, key_dim = key.shape
    if state is None:
        state = key.new_zeros(sequences, heads, key_dim, value.shape[-1])

    scan = _scan_one_token if tokens == 1 else _scan_in_chunks
    output, state = scan(query, key, value, decay, beta, state)
    return output.transpose(1, 2).to(output_dtype), state


def _with_kernels(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute the gated delta rule with flash-linear-attention. The arguments and results are those of `delta_rule`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule  # optional

    heads_per_key = value.shape[2] // key.shape[2]
    query = query.repeat_interleave(heads_per_key, dim=2)  # [sequences, tokens, heads, key dim]
    key = key.repeat_interleave(heads_per_key, dim=2)
    # The recurrent kernel has no backward pass. Only decoding runs in inference mode, so a teacher uses the chunked
    # kernel too, and rounds as its student does.
    kernel = fused_recurrent_gated_delta_rule if torch.is_inference_mode_enabled() else chunk_gated_delta_rule
    return kernel(
        query,
        key,
        value,
        g=decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


def _l2_normalize(vectors: Tensor) -> Tensor:
    """Scale vectors to unit length along the last axis."""
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _scan_one_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the gated delta rule to a single token, and return its output and the new state.

    `query`, `key`, `value` and the output are [sequences, heads, 1, dim], `decay` and `beta` are [sequences, heads, 1],
    and `state` is [sequences, heads, key dim, value dim].
    """
    state = state * decay.exp()[..., None]
    delta = beta[..., None] * (value - key @ state)
    state = state.addcmul(key.mT, delta)
    return query @ state, state


def _scan_in_chunks(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the gated delta rule to many tokens, in parallel within chunks, and return the outputs and the last state.

    A token's "delta" is what it writes to the state: `beta * (value - key @ state)`. The deltas of one chunk solve a
    triangular system, so only the chunks must be processed in sequence.

    `query`, `key`, `value` and the outputs are [sequences, heads, tokens, dim], `decay` and `beta` are
    [sequences, heads, tokens], and `state` is [sequences, heads, key dim, value dim].
    """
    tokens = key.shape[2]
    chunk_count = math.ceil(tokens / CHUNK_TOKENS)
    chunk_size = math.ceil(tokens / chunk_count)  # equal chunks, with the least padding

    def to_chunks(tensor: Tensor) -> Tensor:
        return pad(tensor, (0, 0, 0, -tokens % chunk_size)).unflatten(2, (-1, chunk_size))

    # From here on, shapes omit the leading [sequences, heads].
    query = to_chunks(query)  # [chunks, size, key dim]
    key = to_chunks(key)
    value = to_chunks(value)  # [chunks, size, value dim]
    decay = to_chunks(decay[..., None])  # [chunks, size, 1]
    beta = to_chunks(beta[..., None])

    # Entry (i, j) is the share of token j's delta that remains at token i: [chunks, size, size]. Each pair has its own
    # sum of decays, since a difference of running sums would lose precision.
    pair_retention = decay.expand(-1, -1, -1, -1, chunk_size).tril(-1).cumsum(-2).exp().tril()
    state_retention = decay.cumsum(-2).exp()  # the share of the chunk's initial state, [chunks, size, 1]

    # Solve for all chunks at once, such that deltas = value_terms - state_terms @ (the chunk's initial state).
    weighted_key = key * beta
    right_side = torch.cat([value * beta, weighted_key * state_retention], dim=-1)
    solution = torch.linalg.solve_triangular(
        weighted_key @ key.mT * pair_retention, right_side, upper=False, unitriangular=True
    )
    value_terms, state_terms = solution.split([value.shape[-1], key.shape[-1]], dim=-1)

    decayed_keys = (key * pair_retention[..., -1, :, None]).mT  # as at the chunk's end, [chunks, key dim, size]
    chunk_retention = state_retention[..., -1:, :]  # [chunks, 1, 1]
    chunks = zip(
        value_terms.unbind(2), state_terms.unbind(2), decayed_keys.unbind(2), chunk_retention.unbind(2), strict=True
    )
    initial_states = []
    deltas = []
    for value_term, state_term, keys, retention in chunks:
        delta = value_term - state_term @ state  # [size, value dim]
        initial_states.append(state)
        deltas.append(delta)
        state = state * retention + keys @ delta

    from_initial_state = (query * state_retention) @ torch.stack(initial_states, 2)  # [chunks, size, value dim]
    from_same_chunk = (query @ key.mT * pair_retention) @ torch.stack(deltas, 2)
    output = from_initial_state + from_same_chunk
    return output.flatten(2, 3)[:, :, :tokens], state
