"""The checks that reject a plug-in's trainable parameter if no optimizer would ever update it.

Only the parameters of an objective that is an `nn.Module` are trained. Any other would silently keep its initial value.
"""

import inspect
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from opsd.plugins import Plugin

_ADVICE = (
    "it would never change. To train it, make it a parameter of an objective that is a torch.nn.Module, from the start "
    "of the run. If it is meant to stay fixed, call requires_grad_(False)"
)


def require_no_stray_parameter(plugin: Plugin, trained: Collection[Tensor]) -> None:
    """Raise a `UserError` if a plug-in has a parameter that requires a gradient but is not among `trained`.

    This inspects modules, their bound methods and the arguments of a `partial`, without calling the plug-in.
    """
    for name, parameter in _reachable_parameters(plugin.target):
        if parameter.requires_grad and parameter not in trained:
            raise plugin.error(f"has the trainable parameter `{name}`, but {_ADVICE}")


def parameters_in_graph(plugin: Plugin, loss: Tensor, trained: Collection[Tensor]) -> list[Tensor]:
    """Walk the autograd graph of a plug-in's loss, and return the parameters that the loss depends on.

    This also finds parameters that a function reaches through a closure or a global. It never finds the student's,
    since an objective is given detached logits and hidden states.

    Raises:
        UserError: If one of the parameters is not among `trained`.
    """
    parameters: list[Tensor] = []
    stack: list[Any] = [loss.grad_fn]
    visited = set()
    while stack:
        node = stack.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        leaf = getattr(node, "variable", None)  # only the node of a leaf tensor has this attribute
        if isinstance(leaf, nn.Parameter):
            if leaf not in trained:
                raise plugin.error(f"uses a trainable parameter of shape {list(leaf.shape)}, but {_ADVICE}")
            parameters.append(leaf)
        stack.extend(input_node for input_node, _ in node.next_functions)
    return parameters


def _reachable_parameters(value: Any, name: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the named parameters in a parameter, a module, a bound method's object, or a `partial`'s contents."""
    if isinstance(value, nn.Parameter):
        yield name, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(prefix=name)
    elif inspect.ismethod(value):
        yield from _reachable_parameters(value.__self__, name)
    elif isinstance(value, partial):
        yield from _reachable_parameters(value.func, name)
        for position, argument in enumerate(value.args):
            yield from _reachable_parameters(argument, f"args[{position}]")
        for keyword, argument in value.keywords.items():
            yield from _reachable_parameters(argument, keyword)
