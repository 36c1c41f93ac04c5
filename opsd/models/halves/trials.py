"""Tries the halves against transformers' own layer, on random inputs, before a run relies on them.

One layer is tried at a time, since bfloat16's rounding through a whole decoder is as large as the effect of a fault.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from opsd.models.halves.decoding import LayerStep, Rotary, StepFunctions
from opsd.models.halves.passes import Halves
from opsd.models.halves.reading import Reader, has_plain_mlp, is_recurrent
from opsd.models.layers.compiling import Compiler, Results, first_mismatch
from opsd.models.layers.delta_net import empty_state
from opsd.models.layers.quantized_linear import rounds_inputs
from opsd.types import Attention, Recurrence, Scan

# Inductor tunes its kernels for the first length that it sees, so a GPU's trials have lengths that are like a run's.
_GPU_PASS_TOKENS = 4096
_CPU_PASS_TOKENS = 128
_STEP_ROWS = 64

# The share by which a result may differ from the layer's own. A wrong result differs by about its whole size.
_FLOAT32_TOLERANCE = 3e-3
_BFLOAT16_TOLERANCE = 0.08


def tried_halves(decoder: Any, compiler: Compiler, trains: bool) -> Halves | None:
    """Return the halves for a decoder's passes: compiled, or else as they are, or None if they are not its layers'.

    Whether a compiler works can differ between ranks. Only the model decides between halves and None.
    """
    compiled = Halves.compiled(compiler)
    has_passed = True
    for module in one_of_each_kind(decoder):
        trial = PassTrial(decoder, module, trains)
        expected = _finite(trial.results(None))
        if name := first_mismatch(trial.results(Halves()), expected, trial.tolerance):
            compiler.fail(f"opsd's form of this model's layers gives another {name}")
            return None
        has_passed = compiler.passes(partial(trial.results, compiled), expected, trial.tolerance)
    return compiled if has_passed else Halves()


def one_of_each_kind(decoder: Any) -> list[Any]:
    """Return one of each set of layers that have the same weights and train the same ones."""
    kinds: dict[object, Any] = {}
    for module in decoder.layers:
        kind = tuple((name, weight.requires_grad) for name, weight in module.named_parameters())
        kinds.setdefault(kind, module)
    return list(kinds.values())


class _Trial:
    def __init__(self, decoder: Any, module: Any, tokens: int) -> None:
        self._module = _stand_in(module)
        self._dtype = decoder.norm.weight.dtype
        self._device = decoder.norm.weight.device
        is_precise = self._dtype == torch.float32 and not rounds_inputs(module)
        self.tolerance = _FLOAT32_TOLERANCE if is_precise else _BFLOAT16_TOLERANCE
        # Small, so that what the layer adds to it is not lost in the sum.
        self._hidden = 0.05 * self._random((1, tokens, len(decoder.norm.weight)), seed=0)
        # Within any model's context, since a rotary embedding may change itself for a position beyond that.
        self._positions = torch.arange(tokens, device=self._device) % decoder.config.max_position_embeddings
        self._rotation = decoder.rotary_emb(self._hidden, self._positions[None])

    def _random(self, shape: tuple[int, ...], seed: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)


class PassTrial(_Trial):
    """A layer's pass without gradient, and with it if the model `trains`."""

    def __init__(self, decoder: Any, module: Any, trains: bool) -> None:
        tokens = _CPU_PASS_TOKENS if decoder.norm.weight.is_cpu else _GPU_PASS_TOKENS
        super().__init__(decoder, module, tokens)
        self._trains = trains

    def results(self, halves: Halves | None) -> Results:
        """Return all that a pass takes from the layer, by `halves` or else by its own forward."""
        with torch.no_grad():
            results = self._forward(halves, self._hidden, {})
        if self._trains:
            results |= self._gradients(halves)
        return results

    @torch.enable_grad()
    def _gradients(self, halves: Halves | None) -> dict[str, Tensor]:
        weights = {name: weight for name, weight in self._module.named_parameters() if weight.requires_grad}
        for name, weight in weights.items():
            if "lora_B" in name:  # it starts as zeros, which would hide the adapter
                weights[name] = (0.02 * self._random(weight.shape, seed=1)).requires_grad_()
        hidden = self._hidden.clone().requires_grad_()
        output = self._forward(halves, hidden, weights)["output"]
        leaves = {"input": hidden} | weights
        direction = self._random(output.shape, seed=2)
        gradients = torch.autograd.grad(output, list(leaves.values()), direction, materialize_grads=True)
        results = {f"gradient for {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return results | {"output in training": output.detach()}

    def _forward(self, halves: Halves | None, hidden: Tensor, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key, value = (states.transpose(1, 2) for states in (query, key, value))
            return _mix_heads(results, query, key, value, scale)

        def recurrence(layer: int, scan: Scan, inputs: Tensor) -> Tensor:
            width = self._module.linear_attn.value_dim
            results["recurrence's input"] = inputs
            return inputs[..., :width] + inputs[..., -width:]

        arguments = _arguments(self._rotation, attention, recurrence) | {"opsd_halves": halves}
        output = functional_call(self._module, weights, (hidden,), arguments)
        return results | {"output": output}


class StepTrial(_Trial):
    """A layer's decoding step, in which each token of the trial is a row."""

    def __init__(self, decoder: Any, module: Any) -> None:
        super().__init__(decoder, module, _STEP_ROWS)
        self._rotary = Rotary(decoder)
        self.expected = _finite(self._own_results())

    def results(self, reader: Reader, functions: StepFunctions) -> Results:
        """Return what `expected` has, by a `LayerStep`. Its tensors are made as in a rollout, to compile only once."""
        results: dict[str, Tensor] = {}
        step = LayerStep(self._module, reader, functions)
        recurrence = self._recurrence(results)
        with torch.inference_mode():
            half = self._hidden[0] / 2
            rotation = self._rotary(half, self._positions)
            hidden, change = step(half, half.clone(), rotation, partial(_mix_heads, results), recurrence)
            return results | {"output": hidden + change}

    def _own_results(self) -> Results:
        results: dict[str, Tensor] = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
            return _mix_heads(results, query, key, value, scale)[None]

        recurrence = self._recurrence(results)
        with torch.inference_mode():
            output = self._module(self._hidden, **_arguments(self._rotation, attention, recurrence))
        return results | {"output": output[0]}

    def _recurrence(self, results: dict[str, Tensor]) -> Recurrence:
        """Return a `Recurrence` that starts from a random state, and notes the next one in `results`."""
        empty = empty_state(self._module.linear_attn, _STEP_ROWS) if is_recurrent(self._module) else ()
        start = tuple(part + 0.1 * self._random(part.shape, seed=3) for part in empty)

        def recurrence(layer: int, scan: Scan, inputs: Tensor) -> Tensor:
            output, (recent, matrices) = scan(inputs.transpose(0, 1), start)
            results.update({"convolution's state": recent, "recurrent state": matrices})
            return output.transpose(0, 1)

        return recurrence


def _stand_in(module: Any) -> Any:
    """Return a layer with the same weights, but without checkpointing, and without experts.

    The halves leave experts to their own module, and rounding would send some tokens to others.
    """
    stand_in = copy.copy(module)
    stand_in.gradient_checkpointing = False
    if not has_plain_mlp(module):
        stand_in._modules = module._modules | {"mlp": nn.Identity()}
    return stand_in


def _finite(results: Results) -> Results:
    """Leave out what broken weights have made. The first step reports those."""
    return {name: result for name, result in results.items() if result.isfinite().all()}


def _arguments(rotation: tuple[Tensor, Tensor], attention: Attention, recurrence: Recurrence) -> dict[str, Any]:
    return {
        "position_embeddings": rotation,
        "attention_mask": None,
        "opsd_attention": attention,
        "opsd_recurrence": recurrence,
    }


def _mix_heads(results: dict[str, Tensor], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Stand in for attention on [..., heads, dim], and note its inputs in `results`."""
    results.update(query=query, key=key, value=value)
    sharing = query.shape[-2] // key.shape[-2]
    return (scale * query + (scale * key + value).repeat_interleave(sharing, -2)).contiguous()
