"""The plain path: the model's own transformers forward, one sample at a time. It needs no code for the architecture.

What is left to do here is to keep ranks in step, whatever their samples make the model run.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.batching import dummy_sequence
from opsd.distributed import ALONE, SequenceGroup, borrow_weights
from opsd.models.backbones.base import Backbone
from opsd.models.backbones.transformers_forward import TransformersForward
from opsd.models.families.base import Family
from opsd.types import PackedSequence


class PlainBackbone(Backbone):
    def __init__(self, family: Family, model: Any, sequence_group: SequenceGroup = ALONE) -> None:
        """The ranks of a `sequence_group` divide only the loss. Each runs the whole forward."""
        stock = TransformersForward(model)
        parts = family.parts(model)
        super().__init__(family, stock.measure_head(), sequence_group)
        self.stock = stock
        # These come first, and so give the weights their names. They are never called.
        self.tower, self.projector, self.decoder = parts.as_weights()
        weights = list(self.parameters())
        layers, used = self._used_by_any_sample()
        self._occasional = [weight for weight in weights if weight.requires_grad and weight not in used]
        # ZeRO-3 gathers each of these layers as it runs, and all other weights for the whole forward.
        self.layers = nn.ModuleList(each for each in layers if set(each.parameters()).isdisjoint(self._occasional))
        for layer in self.layers:
            borrow_weights(layer, layer.parameters())
        in_layers = set(self.layers.parameters())
        borrow_weights(self, (weight for weight in weights if weight not in in_layers))

    def forward(self, *, packed: PackedSequence) -> Tensor:
        zero = _ZeroGradients.apply(*self._occasional) if self._occasional else 0
        # An image gives frozen embeddings a gradient, and ZeRO-3 then gathers more of the first layer. So must text.
        with self.stock.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero):
            return torch.cat([self.stock.hidden(prompt, completion) for prompt, completion in packed.samples]) + zero

    @torch.enable_grad()
    def _used_by_any_sample(self) -> tuple[list[nn.Module], set[Tensor]]:
        """The layers that one token of text runs, and the trained weights that it gives a gradient."""
        called: dict[nn.Module, None] = {}
        hooks = [
            layer.register_forward_pre_hook(lambda layer, _: called.update({layer: None}))
            for layer in _layers_of(self.stock.model)
        ]
        # Nothing is kept for a backward pass, or every streamed weight would stay whole.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            hidden = self.stock.hidden(*dummy_sequence().samples[0])
        for hook in hooks:
            hook.remove()
        return list(called), _leaves(hidden)


class _ZeroGradients(torch.autograd.Function):
    """Gives its weights a gradient on a rank whose sample does not use them, as a tower's without an image.

    It is the first node of a forward, and so the last of the backward. These gradients then arrive in one order on all
    ranks, which is the order in which ZeRO reduces them.
    """

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.shapes = [weight.shape for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradients[0].new_zeros(shape) for shape in ctx.shapes)


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else _layers_of(child)


def _leaves(output: Tensor) -> set[Tensor]:
    seen, waiting = set[Any](), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
