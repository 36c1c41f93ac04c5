"""Building a `FunctionalLayer` from a transformers decoder layer, with views of its weights or with merged copies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsd.models.halves.layer import (
    AttentionOutput,
    DeltaNetInput,
    DeltaNetOutput,
    FunctionalLayer,
    FusedQkv,
    Mlp,
    SeparateQkv,
)
from opsd.models.halves.operations import (
    CpuNorm,
    FusedProjections,
    Linear,
    LoraFactors,
    Norm,
    Normalizer,
    Projection,
    Projections,
    QuantizedLinear,
    SeparateProjections,
)
from opsd.models.layers.cpu_matmul import linear_for_few_rows, linear_in_place
from opsd.models.layers.quantized_linear import QuantizedLayer, quantized_layers


def is_recurrent(module: Any) -> bool:
    """Return whether a transformers decoder layer has a gated delta net in place of attention."""
    return hasattr(module, "linear_attn")


def has_plain_mlp(module: Any) -> bool:
    """Return whether a transformers decoder layer has a dense SwiGLU MLP, the only kind that `Mlp` computes."""
    return hasattr(module.mlp, "gate_proj") and module.mlp.config.hidden_act == "silu"


def has_only_plain_lora(decoder: Any) -> bool:
    """Return whether every adapter in a decoder's layers, if any, is plain LoRA, which `LayerReader` supports.

    An adapter that is stored beside a model's weights can be of any kind. A numerical trial would not detect that,
    since such an adapter may change a layer by less than the tolerance for bfloat16.
    """
    return all(_is_plain_lora(module) for module in decoder.layers.modules() if _has_adapter(module))


class LayerReader:
    """A builder of `FunctionalLayer`s that use a model's weights without copies, so that gradients reach them.

    The order in which it accesses the weights fixes the order of their gradients, as `_as_plain_tensor` explains.
    """

    def layer(self, module: Any) -> FunctionalLayer:
        """Build the functional form of one transformers decoder layer."""
        mixer_norm = self.norm(module.input_layernorm)
        mixer_input, mixer_output = self._mixer(module)
        mlp_norm = self.norm(module.post_attention_layernorm)
        mlp = self._mlp(module.mlp) if has_plain_mlp(module) else None
        return FunctionalLayer(mixer_norm, mixer_input, mixer_output, mlp_norm, mlp)

    def norm(self, module: Any) -> Normalizer:
        """Build the functional form of a transformers RMSNorm module."""
        return self._specialize_norm(_read_norm(module))

    def _specialize_norm(self, norm: Norm) -> Normalizer:
        """Return `norm` unchanged. A subclass may substitute a faster form."""
        return norm

    def _mixer(self, module: Any) -> tuple[SeparateQkv | FusedQkv | DeltaNetInput, AttentionOutput | DeltaNetOutput]:
        """Build the input side and the output side of a layer's attention or gated delta net."""
        if not is_recurrent(module):
            attention = module.self_attn
            return self._qkv(attention), AttentionOutput(self._projection(attention.o_proj))
        net = module.linear_attn
        projections = self._projections(net.in_proj_qkv, net.in_proj_a, net.in_proj_b, net.in_proj_z)
        output = DeltaNetOutput(self.norm(net.norm), net.head_v_dim, self._projection(net.out_proj))
        return DeltaNetInput(projections), output

    def _qkv(self, attention: Any) -> SeparateQkv | FusedQkv:
        """Build the query, key and value projections of an attention module, with its query and key norms if any."""
        has_norms = hasattr(attention, "q_norm")
        return SeparateQkv(
            projections=self._projections(attention.q_proj, attention.k_proj, attention.v_proj),
            query_norm=self.norm(attention.q_norm) if has_norms else None,
            key_norm=self.norm(attention.k_norm) if has_norms else None,
            head_dim=attention.head_dim,
            is_gated=_is_gated(attention),
        )

    def _mlp(self, mlp: Any) -> Mlp:
        """Build the functional form of a transformers SwiGLU MLP."""
        return Mlp(self._projections(mlp.gate_proj, mlp.up_proj), self._projection(mlp.down_proj))

    def _projections(self, *modules: Any) -> Projections:
        """Build one callable that applies several linear layers to the same input, each by its own product."""
        return SeparateProjections(tuple(self._projection(module) for module in modules))

    def _projection(self, module: Any) -> Projection:
        """Build the functional form of one linear layer, which may be quantized and may have a LoRA adapter."""
        return _read_quantized_linear(module) if _is_quantized(module) else _read_linear(module)


class SamplingReader(LayerReader):
    """A builder of `FunctionalLayer`s for decoding that use a model's matrices without copies."""

    def __init__(self, for_cpu: bool) -> None:
        """Choose with `for_cpu` whether to use operations that are faster in float32 on a CPU, but cannot compile."""
        self._for_cpu = for_cpu

    def _specialize_norm(self, norm: Norm) -> Normalizer:
        """Return the faster CPU form of `norm` if this reader is for a CPU, and otherwise `norm` itself."""
        return CpuNorm.of(norm) if self._for_cpu else norm

    def _projection(self, module: Any) -> Projection:
        """Build one linear layer for decoding, with the faster CPU product unless it is quantized or has an adapter."""
        linear = super()._projection(module)
        if self._for_cpu and isinstance(linear, Linear) and linear.adapter is None:
            return linear_in_place(linear.weight, linear.bias)
        return linear


class MergingReader(SamplingReader):
    """A builder of `FunctionalLayer`s for decoding that merges LoRA and fuses the projections that share an input.

    The results are copies, so the model's own weights never change.

    Attributes:
        copies: The concatenated tensors that it has created, in order.
    """

    def __init__(self, for_cpu: bool, earlier_copies: Sequence[Tensor] = ()) -> None:
        """Create a reader that overwrites `earlier_copies`, the `copies` of a previous reader of the same layers.

        The merged weights then keep their addresses, as CUDA graphs require.
        """
        super().__init__(for_cpu)
        self._earlier_copies = iter(earlier_copies)
        self.copies: list[Tensor] = []

    def layer(self, module: Any) -> FunctionalLayer:
        """Build a decoder layer with merged and fused copies of its weights, unless the layer is quantized."""
        if quantized_layers(module):  # copies would use up the memory that quantization has saved
            return SamplingReader(self._for_cpu).layer(module)
        return super().layer(module)

    def _qkv(self, attention: Any) -> FusedQkv:
        """Fuse an attention module's query, key, value and any gate projections into one, and likewise its norms."""
        head_dim = attention.head_dim
        is_gated = _is_gated(attention)
        query = _read_merged_linear(attention.q_proj)
        key = _read_merged_linear(attention.k_proj)
        value = _read_merged_linear(attention.v_proj)
        if is_gated:  # the query projection alternates between a head's query and its gate
            parts = [_every_other_head(query, head_dim, 0), key, value, _every_other_head(query, head_dim, 1)]
        else:
            parts = [query, key, value]
        heads = len(parts[0].weight) // head_dim
        key_heads = len(key.weight) // head_dim

        norm = None
        if hasattr(attention, "q_norm"):
            query_gains = attention.q_norm.weight.expand(heads, head_dim)
            key_gains = attention.k_norm.weight.expand(key_heads, head_dim)
            gains = self._concat([query_gains, key_gains])  # [heads + key heads, dim]
            norm = self._specialize_norm(replace(_read_norm(attention.q_norm), weight=gains))
        return FusedQkv(self._fuse(parts), norm, head_dim, heads, key_heads, is_gated)

    def _projections(self, *modules: Any) -> Projections:
        """Fuse several linear layers with the same input into one product, with their LoRA adapters merged in."""
        parts = [_read_merged_linear(module) for module in modules]
        widths = tuple(len(part.weight) for part in parts)
        return FusedProjections(self._fuse(parts), widths)

    def _projection(self, module: Any) -> Projection:
        """Build one linear layer, copying its weight only to merge an adapter or to repack it for a CPU."""
        if self._for_cpu or _has_adapter(module):
            return self._fuse([_read_merged_linear(module)])
        return _read_linear(module)

    def _fuse(self, parts: Sequence[Linear]) -> Projection:
        """Copy linear layers with the same input into one, whose output is the concatenation of theirs."""
        biases = [part.bias for part in parts if part.bias is not None]
        bias = self._concat(biases) if biases else None
        weights = [part.weight for part in parts]
        if self._for_cpu:
            return linear_for_few_rows(weights, bias)
        return Linear(self._concat(weights), bias)

    def _concat(self, tensors: list[Tensor]) -> Tensor:
        """Concatenate tensors, into the next of the earlier copies if there is one, and add the result to `copies`."""
        destination = next(self._earlier_copies, None)
        concatenated = torch.cat(tensors, out=destination)
        self.copies.append(concatenated)
        return concatenated


def _as_plain_tensor(weight: Tensor) -> Tensor:
    """Return a view of a parameter that is a plain tensor, and is differentiable only if it needs a gradient.

    Inductor assumes that an `nn.Parameter` stays aligned in memory, but ZeRO moves it.

    A view is also an autograd node. Gradients therefore arrive in the reverse of the order in which the views were
    taken, whether or not a rank runs compiled code, and ZeRO-2 needs that order to be the same on every rank.
    """
    if weight.requires_grad and torch.is_grad_enabled():
        return weight.view_as(weight)
    return weight.detach()


def _has_adapter(module: Any) -> bool:
    """Return whether a module is PEFT's wrapper around a layer."""
    return hasattr(module, "base_layer")


def _is_quantized(module: Any) -> bool:
    """Return whether a linear layer, with or without PEFT's wrapper, is quantized."""
    return isinstance(_base_layer(module), QuantizedLayer)


def _base_layer(module: Any) -> Any:
    """Return the layer inside PEFT's wrapper, or `module` itself if it has no adapter."""
    return module.base_layer if _has_adapter(module) else module


def _is_plain_lora(module: Any) -> bool:
    """Return whether a PEFT wrapper is ordinary LoRA, without a variant such as DoRA and without a bias."""
    if not hasattr(module, "lora_B") or module.lora_variant:
        return False
    return all(factor.bias is None for factor in module.lora_B.values())


def _is_gated(attention: Any) -> bool:
    """Return whether an attention module's query projection also produces an output gate, and so is twice as wide."""
    return attention.q_proj.out_features == 2 * attention.o_proj.in_features


def _read_norm(module: Any) -> Norm:
    """Extract the weight and epsilon of a transformers RMSNorm, which is either Llama's kind or Qwen3.5's."""
    if hasattr(module, "variance_epsilon"):
        return Norm(_as_plain_tensor(module.weight), module.variance_epsilon, adds_one=False)
    return Norm(_as_plain_tensor(module.weight), module.eps, adds_one=True)  # Qwen3.5's


def _read_linear(module: Any) -> Linear:
    """Extract the weight, bias and LoRA adapter of an unquantized linear layer, without copies."""
    weight = _as_plain_tensor(_base_layer(module).weight)
    return Linear(weight, _read_bias(module), _read_adapter(module))


def _read_quantized_linear(module: Any) -> QuantizedLinear:
    """Extract the packed weight, bias and LoRA adapter of a quantized linear layer, without copies."""
    return QuantizedLinear(_base_layer(module).quantized, _read_bias(module), _read_adapter(module))


def _read_bias(module: Any) -> Tensor | None:
    """Return a linear layer's bias as a plain tensor, or `None` if it has none."""
    bias = _base_layer(module).bias
    return None if bias is None else _as_plain_tensor(bias)


def _read_adapter(module: Any) -> LoraFactors | None:
    """Return the factors and scale of a linear layer's LoRA adapter, or `None` if it has none."""
    if not _has_adapter(module):
        return None
    down = _as_plain_tensor(module.lora_A["default"].weight)
    up = _as_plain_tensor(module.lora_B["default"].weight)
    return LoraFactors(down, up, module.scaling["default"])


def _read_merged_linear(module: Any) -> Linear:
    """Extract a linear layer with its LoRA adapter, if it has one, merged into a copy of the weight."""
    linear = _read_linear(module)
    return Linear(linear.merged_weight(), linear.bias)


def _every_other_head(linear: Linear, head_dim: int, offset: int) -> Linear:
    """Return a linear layer that produces only the even (`offset` is 0) or odd (`offset` is 1) heads of `linear`."""

    def select_heads(tensor: Tensor) -> Tensor:
        pairs = tensor.unflatten(0, (-1, 2, head_dim))  # [heads / 2, 2, dim, ...]
        return pairs[:, offset].flatten(0, 1)

    weight = select_heads(linear.weight)
    bias = None if linear.bias is None else select_heads(linear.bias)
    return Linear(weight, bias)
