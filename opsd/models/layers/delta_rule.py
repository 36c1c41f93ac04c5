"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). For each token, with a matrix S for each head:

S = exp(decay) * S;  S += beta * outer(key, value - key @ S);  output = query @ S
"""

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

# The share by which a kernel's result may differ from torch's. A wrong result differs by about its whole size.
_KERNEL_TOLERANCE = 0.05

Rule = Callable[..., tuple[Tensor, Tensor]]


class Heads(NamedTuple):
    """The sizes for which Triton compiles a kernel."""

    number: int
    key_dim: int
    value_dim: int


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state. Queries and keys are normalised here, and value heads may share them.

    Inputs are [sequences, tokens, heads, ...], and a state is [sequences, heads, key dim, value dim] in float32.
    """
    heads = Heads(value.shape[2], key.shape[3], value.shape[3])
    rule = _in_torch if why_no_kernels(value.device, value.dtype, heads) else _with_kernels
    return rule(query, key, value, decay, beta, state)


def advance_in_place(query_and_key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Apply the rule to one token of each row, in float32, and return the outputs.

    `query_and_key` is [rows, 2, key heads, dim], and the others are [rows, heads, ...]. The state is by far the largest
    tensor, so the query reads it beside the key, before the update.
    """
    sharing = value.shape[1] // query_and_key.shape[2]
    readers = _unit(query_and_key).transpose(1, 2).repeat_interleave(sharing, dim=1)
    query, key = readers.unbind(2)
    kept = decay.exp()[..., None]
    if torch.compiler.is_compiling():  # Inductor fuses these two sums into one kernel, and no matrix product
        seen = (query[..., None] * state).sum(2)
        recalled = (key[..., None] * state).sum(2)
    else:
        seen, recalled = (readers @ state).unbind(2)
    written = beta[..., None] * (value - kept * recalled)
    state.mul_(kept[..., None]).addcmul_(key[..., None], written[:, :, None])
    overlap = (query * key).sum(-1, keepdim=True)
    return (kept * seen + overlap * written) * key.shape[-1] ** -0.5


def why_no_kernels(device: torch.device, dtype: torch.dtype, heads: Heads) -> str:
    """Return why flash-linear-attention's kernels are not used, or nothing if they are."""
    if device.type != "cuda" or dtype == torch.float32:
        return "flash-linear-attention's kernels need CUDA and bfloat16"
    if not is_flash_linear_attention_available():
        return "flash-linear-attention is not installed"
    if fault := kernel_fault(device, dtype, heads):
        return f"flash-linear-attention failed its trial: {fault}"
    return ""


@cache
def kernel_fault(device: torch.device, dtype: torch.dtype, heads: Heads) -> str:
    """Try the kernels against torch, forwards, backwards and in decoding. Return what went wrong, if anything.

    Whether they work depends on the GPU and on Triton: on Hopper, their backward pass raises with Triton 3.4 to 3.7.
    """
    try:
        from triton.errors import TritonError  # torch brings Triton only on some platforms
    except ImportError as error:
        return first_line(error)
    expected = _trial_results(_in_torch, device, dtype, heads)
    try:
        found = _trial_results(_with_kernels, device, dtype, heads)
    except (TritonError, RuntimeError, ImportError, AssertionError, TypeError, ValueError, CalledProcessError) as error:
        if is_out_of_memory(error):
            raise
        return first_line(error).rstrip(".")
    if name := first_mismatch(found, expected, _KERNEL_TOLERANCE):
        return f"its {name} is not torch's"
    return ""


@torch.inference_mode(False)
@torch.enable_grad()
def _trial_results(rule: Rule, device: torch.device, dtype: torch.dtype, heads: Heads) -> dict[str, Tensor]:
    """Run `rule` on fixed random inputs of more than one chunk, and return all that a run would take from it."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int], kind: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, kind)

    per_head = (2, CHUNK_TOKENS + 7, heads.number)
    inputs = {
        "query": draw((*per_head, heads.key_dim)),
        "key": draw((*per_head, heads.key_dim)),
        "value": draw((*per_head, heads.value_dim)),
        "decay": -0.1 * draw(per_head, torch.float32).sigmoid(),
        "beta": draw(per_head).sigmoid(),
        "state": draw((2, *heads), torch.float32),
    }
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    output, state = rule(*leaves)
    directions = [draw(output.shape, output.dtype), draw(state.shape, state.dtype)]
    gradients = torch.autograd.grad([output, state], leaves, directions)
    with torch.inference_mode():
        first_token = [tensor[:, :1].contiguous() for tensor in leaves[:-1]]
        decoded_output, decoded_state = rule(*first_token, inputs["state"].clone())
    results = {"output": output, "state": state, "decoded output": decoded_output, "decoded state": decoded_state}
    results |= {f"gradient for the {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in results.items()}


def _in_torch(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    sharing = value.shape[2] // key.shape[2]
    dtype = value.dtype
    query, key, value, decay, beta = (tensor.transpose(1, 2).float() for tensor in (query, key, value, decay, beta))
    query = (_unit(query) * key.shape[-1] ** -0.5).repeat_interleave(sharing, dim=1)
    key = _unit(key).repeat_interleave(sharing, dim=1)
    if state is None:
        state = key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    output, state = (_step if key.shape[2] == 1 else _in_chunks)(query, key, value, decay, beta, state)
    return output.transpose(1, 2).to(dtype), state


def _with_kernels(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule  # optional

    sharing = value.shape[2] // key.shape[2]
    query = query.repeat_interleave(sharing, dim=2)
    key = key.repeat_interleave(sharing, dim=2)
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
