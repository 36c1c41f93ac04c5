"""Testing the halves against transformers' own layer, on random inputs, before a run relies on them.

One layer is tested at a time, since bfloat16's rounding through a whole decoder is as large as the effect of a fault.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from opsd.models.halves.decoding import LayerStep, Rotary, StepFunctions
from opsd.models.halves.passes import Halves
from opsd.models.halves.reading import LayerReader, has_plain_mlp, is_recurrent
from opsd.models.layers.compiling import Compiler, Results, first_mismatch
from opsd.models.layers.delta_net import empty_state
from opsd.models.layers.quantized_linear import rounds_inputs
from opsd.types import Attention, Recurrence, Scan

# Inductor tunes its kernels for the first length that it sees, so the trials on a GPU have realistic lengths.
_GPU_FORWARD_TOKENS = 4096
_CPU_FORWARD_TOKENS = 128
_STEP_ROWS = 64

# The relative error that a result may have. A wrong result has an error of about 1.
_FLOAT32_TOLERANCE = 3e-3
_BFLOAT16_TOLERANCE = 0.08


def choose_halves(decoder: Any, compiler: Compiler, trains: bool) -> Halves | None:
    """Test opsd's functional form of a decoder's layers against transformers', and return the fastest correct form.

    Gradients are compared too if the model `trains`.

    Returns:
        The compiled halves, the eager halves if compilation fails, or `None` if even those give other results than
        transformers' layers. Compilation may fail on only some ranks, but `None` depends on the model alone.
    """
    compiled = Halves.compiled(compiler)
    compiled_is_correct = True
    for module in representative_layers(decoder):
        trial = ForwardTrial(decoder, module, trains)
        expected = _only_finite(trial.results(None))
        mismatch = first_mismatch(trial.results(Halves()), expected, trial.tolerance)
        if mismatch:
            compiler.fail(f"opsd's form of this model's layers gives another {mismatch}")
            return None
        # After one failure, `passes` returns false for all later layers too.
        compiled_is_correct = compiler.passes(partial(trial.results, compiled), expected, trial.tolerance)
    return compiled if compiled_is_correct else Halves()


def representative_layers(decoder: Any) -> list[Any]:
    """Return the first decoder layer of each kind, as told apart by its parameters' names and which ones train."""
    layer_by_kind: dict[object, Any] = {}
    for module in decoder.layers:
        kind = tuple((name, weight.requires_grad) for name, weight in module.named_parameters())
        layer_by_kind.setdefault(kind, module)
    return list(layer_by_kind.values())


class _Trial:
    """The fixed random inputs on which one decoder layer is tested, and the relative error that is tolerated."""

    def __init__(self, decoder: Any, module: Any, tokens: int) -> None:
        self._module = _layer_for_trial(module)
        self._dtype = decoder.norm.weight.dtype
        self._device = decoder.norm.weight.device
        is_precise = self._dtype == torch.float32 and not rounds_inputs(module)
        self.tolerance = _FLOAT32_TOLERANCE if is_precise else _BFLOAT16_TOLERANCE

        # The input is small, so that what the layer adds to it is not lost in the residual sum.
        hidden_size = len(decoder.norm.weight)
        self._hidden = 0.05 * self._random((1, tokens, hidden_size), seed=0)
        # The positions stay within the context, since a rotary embedding may rescale itself for one beyond it.
        self._positions = torch.arange(tokens, device=self._device) % decoder.config.max_position_embeddings
        self._position_embeddings = decoder.rotary_emb(self._hidden, self._positions[None])

    def _random(self, shape: tuple[int, ...], seed: int) -> Tensor:
        """Draw reproducible standard normal values in the model's dtype and on its device, without the global RNG."""
        generator = torch.Generator(self._device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)


class ForwardTrial(_Trial):
    """A test of one layer's forward pass over a sequence, and also of its backward pass if the model trains."""

    def __init__(self, decoder: Any, module: Any, trains: bool) -> None:
        tokens = _CPU_FORWARD_TOKENS if decoder.norm.weight.is_cpu else _GPU_FORWARD_TOKENS
        super().__init__(decoder, module, tokens)
        self._trains = trains

    def results(self, halves: Halves | None) -> Results:
        """Run the layer by `halves`, or by transformers' forward if `None`, and return the tensors to compare by name.

        They are the inputs of attention or the recurrence, the output, and the gradients if the model trains.
        """
        with torch.no_grad():
            results = self._forward(halves, self._hidden, {})
        if self._trains:
            results |= self._gradients(halves)
        return results

    @torch.enable_grad()
    def _gradients(self, halves: Halves | None) -> dict[str, Tensor]:
        """Run the layer forward and backward, and return its output and all of its gradients by name."""
        weights = {name: weight for name, weight in self._module.named_parameters() if weight.requires_grad}
        for name, weight in weights.items():
            if "lora_B" in name:  # it starts as zeros, which would hide the adapter, so random values stand in
                weights[name] = (0.02 * self._random(weight.shape, seed=1)).requires_grad_()
        hidden = self._hidden.clone().requires_grad_()
        output = self._forward(halves, hidden, weights)["output"]

        leaves = {"input": hidden} | weights
        grad_output = self._random(output.shape, seed=2)
        gradients = torch.autograd.grad(output, list(leaves.values()), grad_output, materialize_grads=True)
        results = {f"gradient for {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return results | {"output in training": output.detach()}

    def _forward(self, halves: Halves | None, hidden: Tensor, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the layer on [1, tokens, hidden], with `weights` substituted, and with attention and recurrence faked.

        Returns:
            The layer's output and the inputs that the fakes received, by name.
        """
        results: dict[str, Tensor] = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            return _fake_attention(results, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale)

        def recurrence(layer: int, scan: Scan, inputs: Tensor) -> Tensor:
            width = self._module.linear_attn.value_dim
            results["recurrence's input"] = inputs
            return inputs[..., :width] + inputs[..., -width:]

        arguments = _layer_arguments(self._position_embeddings, attention, recurrence) | {"opsd_halves": halves}
        output = functional_call(self._module, weights, (hidden,), arguments)
        return results | {"output": output}


class StepTrial(_Trial):
    """A test of one layer's decoding step, in which each token of the random input is a separate sample.

    Attributes:
        expected: The results of transformers' own layer, by name.
    """

    def __init__(self, decoder: Any, module: Any) -> None:
        super().__init__(decoder, module, _STEP_ROWS)
        self._rotary = Rotary(decoder)
        self.expected = _only_finite(self._transformers_results())

    def results(self, reader: LayerReader, functions: StepFunctions) -> Results:
        """Run the layer as a `LayerStep`, and return the results to compare with `expected`.

        The inputs are created in inference mode, as in a rollout, so that the rollout does not compile again.
        """
        results: dict[str, Tensor] = {}
        step = LayerStep(self._module, reader, functions)
        recurrence = self._recording_recurrence(results)
        with torch.inference_mode():
            half_input = self._hidden[0] / 2  # a step takes its input as the sum of two tensors of [rows, hidden]
            rotation = self._rotary(half_input, self._positions)
            attend = partial(_fake_attention, results)
            hidden, mlp_output = step(half_input, half_input.clone(), rotation, attend, recurrence)
            return results | {"output": hidden + mlp_output}

    def _transformers_results(self) -> Results:
        """Run transformers' own layer on the trial's input, and return its output and intermediate results by name."""
        results: dict[str, Tensor] = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query = query[0].transpose(0, 1)  # from [1, heads, rows, dim] to [rows, heads, dim]
            key = key[0].transpose(0, 1)
            value = value[0].transpose(0, 1)
            return _fake_attention(results, query, key, value, scale)[None]

        recurrence = self._recording_recurrence(results)
        with torch.inference_mode():
            output = self._module(self._hidden, **_layer_arguments(self._position_embeddings, attention, recurrence))
        return results | {"output": output[0]}

    def _recording_recurrence(self, results: dict[str, Tensor]) -> Recurrence:
        """Return a `Recurrence` that scans each token from a random state, and stores the new states in `results`."""
        zero_state = empty_state(self._module.linear_attn, _STEP_ROWS) if is_recurrent(self._module) else ()
        initial_state = tuple(tensor + 0.1 * self._random(tensor.shape, seed=3) for tensor in zero_state)

        def recurrence(layer: int, scan: Scan, inputs: Tensor) -> Tensor:
            output, (conv_state, matrices) = scan(inputs.transpose(0, 1), initial_state)  # as [rows, 1, channels]
            results.update({"convolution's state": conv_state, "recurrent state": matrices})
            return output.transpose(0, 1)

        return recurrence


def _layer_for_trial(module: Any) -> Any:
    """Return a shallow copy of a decoder layer without activation checkpointing, and with an identity for an MoE MLP.

    The halves leave experts to transformers' module anyway, and rounding would route some tokens to other experts.
    """
    layer = copy.copy(module)
    layer.gradient_checkpointing = False
    if not has_plain_mlp(module):
        layer._modules = module._modules | {"mlp": nn.Identity()}
    return layer


def _only_finite(results: Results) -> Results:
    """Drop the results that contain NaN or infinity. They come from broken weights, which the first step reports."""
    return {name: result for name, result in results.items() if result.isfinite().all()}


def _layer_arguments(
    position_embeddings: tuple[Tensor, Tensor], attention: Attention, recurrence: Recurrence
) -> dict[str, Any]:
    """Build the keyword arguments with which a decoder on the packed path calls each of its layers."""
    return {
        "position_embeddings": position_embeddings,
        "attention_mask": None,
        "opsd_attention": attention,
        "opsd_recurrence": recurrence,
    }


def _fake_attention(results: dict[str, Tensor], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Stand in for attention with a cheap per-token sum that depends on every input, and store those in `results`.

    The inputs are [..., heads, dim], and the result has the shape of `query`.
    """
    results.update(query=query, key=key, value=value)
    heads_per_key = query.shape[-2] // key.shape[-2]
    return (scale * query + (scale * key + value).repeat_interleave(heads_per_key, -2)).contiguous()
