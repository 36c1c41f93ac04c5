"""Refuses objectives and token weights with parameters that ask for a gradient, since only the student trains."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from opsd.plugins import Plugin

_ADVICE = "only the student trains, so it would never change. If it is meant to stay fixed, call requires_grad_(False)"


def require_frozen(plugin: Plugin) -> None:
    """Refuse a plug-in that is a module with a trainable parameter, a method of one, or a partial that holds one."""
    for name, parameter in _held_parameters(plugin.target):
        if parameter.requires_grad:
            raise plugin.error(f"has the trainable parameter `{name}`, but {_ADVICE}")


def require_no_trainable_input(plugin: Plugin, loss: Tensor) -> None:
    """Refuse a loss that has a gradient in a parameter, which a function can also reach by a closure or a global.

    The student's parameters are never among them, since an objective gets logits that are detached.
    """
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter):
            raise plugin.error(f"uses a trainable parameter of shape {list(leaf.shape)}, but {_ADVICE}")
        waiting.extend(parent for parent, _ in node.next_functions)


def _held_parameters(holder: Any, name: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(holder, nn.Parameter):
        yield name, holder
    elif isinstance(holder, nn.Module):
        yield from holder.named_parameters(prefix=name)
    elif inspect.ismethod(holder):
        yield from _held_parameters(holder.__self__, name)
    elif isinstance(holder, partial):
        yield from _held_parameters(holder.func, name)
        for position, argument in enumerate(holder.args):
            yield from _held_parameters(argument, f"args[{position}]")
        for keyword, argument in holder.keywords.items():
            yield from _held_parameters(argument, keyword)
