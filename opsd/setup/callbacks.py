"""Loading and validation of the user's callbacks, and serialization of their state."""

import inspect
import io
from dataclasses import replace
from types import SimpleNamespace

import torch

from opsd.config import Config
from opsd.distributed import universal
from opsd.errors import UserError, did_you_mean
from opsd.plugins import HOOKS, Callback, Plugin, load_plugin


def load_callbacks(config: Config) -> list[Plugin]:
    """Load each callback of the settings, and validate its hooks and its state.

    A plain function becomes the hook `on_step_end`. No hook is called here, since one may send or write things.
    """
    plugins = []
    for settings in config.callbacks:
        plugin = load_plugin("callback", settings.name, settings.arguments, "callbacks", config.objects)
        if callable(plugin.target) and not _hook_names(plugin):
            plugin = replace(plugin, target=SimpleNamespace(on_step_end=plugin.target))
        _check_hooks(plugin)
        if callback_state(plugin) and not _overrides(plugin, "load_state_dict"):
            raise plugin.error("has a state_dict but no load_state_dict, so its state would be lost on resuming")
        plugins.append(plugin)
    return plugins


def callback_state(plugin: Plugin) -> bytes | None:
    """Return a callback's serialized `state_dict`, or None if it has none.

    Raise a `UserError` if the state has a type that `torch.load(weights_only=True)` could not load again.
    """
    if not _overrides(plugin, "state_dict"):
        return None
    with plugin.reporting_failures():
        state = universal.serialize(plugin.target.state_dict())
    unsafe_types = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(state))
    if unsafe_types:
        raise plugin.error(
            f"has a {unsafe_types[0]} in its state, which may hold numbers, text, tensors, lists and dictionaries"
        )
    return state


def _hook_names(plugin: Plugin) -> list[str]:
    """Return the names of a callback's methods that start with `on_`, whether or not they are valid hooks."""
    names = [name for name in dir(plugin.target) if name.startswith("on_")]
    return [name for name in names if callable(getattr(plugin.target, name))]


def _check_hooks(plugin: Plugin) -> None:
    """Raise a `UserError` if a callback has no hook, a misnamed hook, or one that cannot take the event."""
    hooks = _hook_names(plugin)
    if not hooks:
        raise plugin.error(f"has none of the hooks {', '.join(HOOKS)}")
    for hook in hooks:
        if hook not in HOOKS:
            error = plugin.error(f"has {hook}, which is no hook")
            raise UserError(f"{error}{did_you_mean(hook, HOOKS)}")
        try:
            inspect.signature(getattr(plugin.target, hook)).bind(None)
        except TypeError:
            raise plugin.error(f"should take one argument in {hook}: the event") from None


def _overrides(plugin: Plugin, method: str) -> bool:
    """Return whether a callback's class has its own `method`, and not just the default one of `Callback`."""
    implementation = getattr(type(plugin.target), method, None)
    return implementation not in (None, getattr(Callback, method))
