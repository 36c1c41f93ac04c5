"""Loads the user's callbacks, and serializes their state."""

import inspect
import io
from dataclasses import replace
from types import SimpleNamespace

import torch

from opsd.config import Config
from opsd.distributed import universal
from opsd.errors import UserError, nearest_hint
from opsd.plugins import HOOKS, Callback, Plugin, load_plugin


def load_callbacks(config: Config) -> list[Plugin]:
    """Make each callback, and check its hooks and its state. No hook is called, since one may send or write things."""
    plugins = []
    for settings in config.callbacks:
        plugin = load_plugin("callback", settings.name, settings.arguments, "callbacks", config.objects)
        if callable(plugin.target) and not _hooks_of(plugin):
            plugin = replace(plugin, target=SimpleNamespace(on_step_end=plugin.target))
        _check_hooks(plugin)
        if callback_state(plugin) and not _defines(plugin, "load_state_dict"):
            raise plugin.error("has a state_dict but no load_state_dict, so its state would be lost on resuming")
        plugins.append(plugin)
    return plugins


def callback_state(plugin: Plugin) -> bytes | None:
    """Serialize a callback's `state_dict`, or return None if it has none."""
    if not _defines(plugin, "state_dict"):
        return None
    with plugin.blamed():
        state = universal.serialize(plugin.target.state_dict())
    if kinds := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(state)):
        raise plugin.error(
            f"has a {kinds[0]} in its state, which may hold numbers, text, tensors, lists and dictionaries"
        )
    return state


def _hooks_of(plugin: Plugin) -> list[str]:
    names = [name for name in dir(plugin.target) if name.startswith("on_")]
    return [name for name in names if callable(getattr(plugin.target, name))]


def _check_hooks(plugin: Plugin) -> None:
    hooks = _hooks_of(plugin)
    if not hooks:
        raise plugin.error(f"has none of the hooks {', '.join(HOOKS)}")
    for hook in hooks:
        if hook not in HOOKS:
            raise UserError(f"{plugin.error(f'has {hook}, which is no hook')}{nearest_hint(hook, HOOKS)}")
        try:
            inspect.signature(getattr(plugin.target, hook)).bind(None)
        except TypeError:
            raise plugin.error(f"should take one argument in {hook}: the event") from None


def _defines(plugin: Plugin, method: str) -> bool:
    return getattr(type(plugin.target), method, None) not in (None, getattr(Callback, method))
