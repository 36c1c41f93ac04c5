"""Reads a `Layer` out of one of transformers' modules: in place for a pass or a rollout, or into merged copies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsd.models.halves.layer import (
    AttentionOutput,
    DeltaNetInput,
    DeltaNetOutput,
    JoinedHeads,
    Layer,
    Mlp,
    SeparateHeads,
)
from opsd.models.halves.operations import (
    Adapter,
    CpuNorm,
    Joined,
    Linear,
    Norm,
    Normalizer,
    Projection,
    Projections,
    QuantizedLinear,
    Separate,
)
from opsd.models.layers.cpu_matmul import linear_for_few_rows, linear_in_place
from opsd.models.layers.quantized_linear import QuantizedLayer, quantized_layers


def is_recurrent(module: Any) -> bool:
    return hasattr(module, "linear_attn")


def has_plain_mlp(module: Any) -> bool:
    """Return whether a layer's MLP is the one that `Mlp` computes."""
    return hasattr(module.mlp, "gate_proj") and module.mlp.config.hidden_act == "silu"


def is_readable(decoder: Any) -> bool:
    """Return whether any adapters in a decoder's layers are plain LoRA. One beside whole weights can be any kind.

    A trial cannot tell, since such an adapter may change a layer by less than bfloat16's tolerance.
    """
    return all(_is_plain_lora(module) for module in decoder.layers.modules() if _is_adapted(module))


class Reader:
    """Reads the weights where they lie, so that gradients reach them."""

    def layer(self, module: Any) -> Layer:
        mixer_norm = self.norm(module.input_layernorm)
        mixer_input, mixer_output = self._mixer(module)
        mlp_norm = self.norm(module.post_attention_layernorm)
        mlp = self._mlp(module.mlp) if has_plain_mlp(module) else None
        return Layer(mixer_norm, mixer_input, mixer_output, mlp_norm, mlp)

    def norm(self, module: Any) -> Normalizer:
        return self._prepared(_norm(module))

    def _prepared(self, norm: Norm) -> Normalizer:
        return norm

    def _mixer(
        self, module: Any
    ) -> tuple[SeparateHeads | JoinedHeads | DeltaNetInput, AttentionOutput | DeltaNetOutput]:
        if not is_recurrent(module):
            return self._heads(module.self_attn), AttentionOutput(self._projection(module.self_attn.o_proj))
        net = module.linear_attn
        projections = self._projections(net.in_proj_qkv, net.in_proj_a, net.in_proj_b, net.in_proj_z)
        output = DeltaNetOutput(self.norm(net.norm), net.head_v_dim, self._projection(net.out_proj))
        return DeltaNetInput(projections), output

    def _heads(self, attention: Any) -> SeparateHeads | JoinedHeads:
        has_norms = hasattr(attention, "q_norm")
        return SeparateHeads(
            projections=self._projections(attention.q_proj, attention.k_proj, attention.v_proj),
            query_norm=self.norm(attention.q_norm) if has_norms else None,
            key_norm=self.norm(attention.k_norm) if has_norms else None,
            dim=attention.head_dim,
            is_gated=_is_gated(attention),
        )

    def _mlp(self, mlp: Any) -> Mlp:
        return Mlp(self._projections(mlp.gate_proj, mlp.up_proj), self._projection(mlp.down_proj))

    def _projections(self, *modules: Any) -> Projections:
        return Separate(tuple(self._projection(module) for module in modules))

    def _projection(self, module: Any) -> Projection:
        return _quantized_linear(module) if _is_quantized(module) else _linear(module)


class SamplingReader(Reader):
    """Reads the weights where they lie, for a decoding step."""

    def __init__(self, for_cpu: bool) -> None:
        """`for_cpu` chooses operations that suit float32 on a CPU, and that cannot be compiled."""
        self._for_cpu = for_cpu

    def _prepared(self, norm: Norm) -> Normalizer:
        return CpuNorm.of(norm) if self._for_cpu else norm

    def _projection(self, module: Any) -> Projection:
        linear = super()._projection(module)
        if self._for_cpu and isinstance(linear, Linear) and linear.adapter is None:
            return linear_in_place(linear.weight, linear.bias)
        return linear


class MergingReader(SamplingReader):
    """Copies the projections of one input into one weight, with LoRA added. The model's own weights never change."""

    def __init__(self, for_cpu: bool, earlier_copies: Sequence[Tensor] = ()) -> None:
        """`earlier_copies` are those of a reader of the same layers. They are overwritten, and keep their addresses."""
        super().__init__(for_cpu)
        self._earlier_copies = iter(earlier_copies)
        self.copies: list[Tensor] = []

    def layer(self, module: Any) -> Layer:
        if quantized_layers(module):  # copies would take the memory that quantization has saved
            return SamplingReader(self._for_cpu).layer(module)
        return super().layer(module)

    def _heads(self, attention: Any) -> JoinedHeads:
        query = _merged(attention.q_proj)
        key = _merged(attention.k_proj)
        parts = [query, key, _merged(attention.v_proj)]
        dim = attention.head_dim
        if _is_gated(attention):
            parts[0] = _every_other_head(query, dim, 0)
            parts.append(_every_other_head(query, dim, 1))
        heads = len(parts[0].weight) // dim
        key_heads = len(key.weight) // dim
        norm = None
        if hasattr(attention, "q_norm"):
            gains = [attention.q_norm.weight.expand(heads, dim), attention.k_norm.weight.expand(key_heads, dim)]
            norm = self._prepared(replace(_norm(attention.q_norm), weight=self._joined(gains)))
        return JoinedHeads(self._product(parts), norm, dim, heads, key_heads, _is_gated(attention))

    def _projections(self, *modules: Any) -> Projections:
        parts = [_merged(module) for module in modules]
        return Joined(self._product(parts), tuple(len(part.weight) for part in parts))

    def _projection(self, module: Any) -> Projection:
        if self._for_cpu or _is_adapted(module):
            return self._product([_merged(module)])
        return _linear(module)

    def _product(self, parts: Sequence[Linear]) -> Projection:
        biases = [part.bias for part in parts if part.bias is not None]
        bias = self._joined(biases) if biases else None
        weights = [part.weight for part in parts]
        if self._for_cpu:
            return linear_for_few_rows(weights, bias)
        return Linear(self._joined(weights), bias)

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        self.copies.append(torch.cat(tensors, out=next(self._earlier_copies, None)))
        return self.copies[-1]


def _input(weight: Tensor) -> Tensor:
    """Return a weight as a plain tensor, since Inductor assumes that a parameter stays aligned, and ZeRO moves it.

    A view is also a node of autograd's own. Gradients then arrive in the reverse of the order in which the weights were
    read, whether a rank runs a half compiled or not, and ZeRO-2 needs that order to be the same on every rank.
    """
    if weight.requires_grad and torch.is_grad_enabled():
        return weight.view_as(weight)
    return weight.detach()


def _is_adapted(module: Any) -> bool:
    return hasattr(module, "base_layer")  # PEFT's wrapper


def _is_quantized(module: Any) -> bool:
    return isinstance(_base(module), QuantizedLayer)


def _base(module: Any) -> Any:
    return module.base_layer if _is_adapted(module) else module


def _is_plain_lora(module: Any) -> bool:
    if not hasattr(module, "lora_B") or module.lora_variant:
        return False
    return all(factor.bias is None for factor in module.lora_B.values())


def _is_gated(attention: Any) -> bool:
    return attention.q_proj.out_features == 2 * attention.o_proj.in_features


def _norm(module: Any) -> Norm:
    if hasattr(module, "variance_epsilon"):
        return Norm(_input(module.weight), module.variance_epsilon, adds_one=False)
    return Norm(_input(module.weight), module.eps, adds_one=True)  # Qwen3.5's


def _linear(module: Any) -> Linear:
    return Linear(_input(_base(module).weight), _bias(module), _adapter(module))


def _quantized_linear(module: Any) -> QuantizedLinear:
    return QuantizedLinear(_base(module).quantized, _bias(module), _adapter(module))


def _bias(module: Any) -> Tensor | None:
    bias = _base(module).bias
    return None if bias is None else _input(bias)


def _adapter(module: Any) -> Adapter | None:
    if not _is_adapted(module):
        return None
    down = _input(module.lora_A["default"].weight)
    up = _input(module.lora_B["default"].weight)
    return Adapter(down, up, module.scaling["default"])


def _merged(module: Any) -> Linear:
    linear = _linear(module)
    return Linear(linear.merged_weight(), linear.bias)


def _every_other_head(linear: Linear, dim: int, first: int) -> Linear:
    def rows_of(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, 2, dim))[:, first].flatten(0, 1)

    return Linear(rows_of(linear.weight), None if linear.bias is None else rows_of(linear.bias))
