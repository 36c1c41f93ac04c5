"""The plain path: transformers' own forward, one sample at a time, with no code for the architecture.

The main task here is to make all ranks issue the same collective calls, whichever modules their samples run.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.batching import dummy_sequence
from opsd.distributed import NO_SEQUENCE_PARALLELISM, SequenceGroup, declare_external_weights
from opsd.models.backbones.base import Backbone
from opsd.models.backbones.transformers_forward import TransformersForward
from opsd.models.families.base import Family
from opsd.types import PackedSequence


class PlainBackbone(Backbone):
    """A backbone for any transformers model, which calls the model's own forward once for each sample."""

    def __init__(self, family: Family, model: Any, sequence_group: SequenceGroup = NO_SEQUENCE_PARALLELISM) -> None:
        """Wrap a model, and register its weights so that ZeRO-3 gathers the same ones on every rank.

        The ranks of a `sequence_group` divide only the loss. Each of them runs the whole forward pass.
        """
        transformers_forward = TransformersForward(model)
        parts = family.parts(model)
        super().__init__(family, transformers_forward.measure_head(), sequence_group)
        self.transformers_forward = transformers_forward
        # These are never called. They are registered first, so that they determine the weights' names.
        self.tower, self.projector, self.decoder = parts.as_weights()

        weights = list(self.parameters())
        text_layers, text_weights = self._trace_text_forward()
        # The trained weights that only some samples use, such as those of the vision tower.
        self._conditional_weights = [
            weight for weight in weights if weight.requires_grad and weight not in text_weights
        ]

        # ZeRO-3 gathers each of these layers while it runs, and all other weights for the whole forward pass.
        self.layers = nn.ModuleList(
            layer for layer in text_layers if set(layer.parameters()).isdisjoint(self._conditional_weights)
        )
        for layer in self.layers:
            declare_external_weights(layer, layer.parameters())
        layer_weights = set(self.layers.parameters())
        declare_external_weights(self, (weight for weight in weights if weight not in layer_weights))

    def forward(self, *, packed: PackedSequence) -> Tensor:
        """Run the model on each sample of a packed sequence in turn, and return the hidden states: [indices, hidden].

        Every trained weight gets a gradient, of zero if no sample uses it, so that all ranks reduce the same ones.
        """
        zero = _ZeroGradients.apply(*self._conditional_weights) if self._conditional_weights else 0

        # An image makes even frozen embeddings require a gradient, and ZeRO-3 then gathers more of the first layer in
        # the backward pass. Adding the zero has the same effect for text, so that all ranks agree.
        def add_zero(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
            return embeddings + zero

        with self.transformers_forward.model.get_input_embeddings().register_forward_hook(add_zero):
            hidden = torch.cat(
                [self.transformers_forward.hidden(prompt, completion) for prompt, completion in packed.samples]
            )
            return hidden + zero

    @torch.enable_grad()
    def _trace_text_forward(self) -> tuple[list[nn.Module], set[Tensor]]:
        """Run the model on one token of text, to find what every sample uses.

        Returns:
            The layers that ran, in order, and the trainable weights that the output depends on.
        """
        called_layers: dict[nn.Module, None] = {}  # an ordered set

        def record_call(layer: nn.Module, _inputs: Any) -> None:
            called_layers[layer] = None

        hooks = [
            layer.register_forward_pre_hook(record_call)
            for layer in _transformer_layers(self.transformers_forward.model)
        ]
        # No tensors are saved for a backward pass, or every streamed weight would stay in memory.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            prompt, completion = dummy_sequence().samples[0]
            hidden = self.transformers_forward.hidden(prompt, completion)
        for hook in hooks:
            hook.remove()
        return list(called_layers), _autograd_leaves(hidden)


class _ZeroGradients(torch.autograd.Function):
    """A zero that depends on some weights, so that they get a gradient even on a rank whose samples do not use them.

    It is the first node of the forward pass, and so the last of the backward pass. These gradients therefore arrive in
    the same order on all ranks, which is the order in which ZeRO reduces them.
    """

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        """Return a scalar zero, and remember only the shapes of `weights`."""
        ctx.shapes = [weight.shape for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        """Return a gradient of zeros for each weight."""
        return tuple(gradients[0].new_zeros(shape) for shape in ctx.shapes)


def _transformer_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost transformer layers inside `module`, those of the decoder and of any towers."""
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer):
            yield child
        else:
            yield from _transformer_layers(child)


def _autograd_leaves(output: Tensor) -> set[Tensor]:
    """Walk the autograd graph of `output`, and return the leaf tensors that a backward pass would give a gradient."""
    visited: set[Any] = set()
    stack = [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [input_node for input_node, _ in node.next_functions]
    return {node.variable for node in visited if hasattr(node, "variable")}
