"""Calls a run's callbacks, the user's and then the loggers, and keeps the user's state for checkpoints."""

import inspect
import io
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch

from opsd.config import Config
from opsd.distributed import universal
from opsd.errors import UserError, nearest_hint
from opsd.plugins import HOOKS, Callback, Event, Plugin, load_plugin

log = logging.getLogger(__name__)

_FILE = "callbacks.pt"


def load_callbacks(config: Config) -> list[Plugin]:
    """Makes each one and tries its state. No hook is called, since a hook may send or write something."""
    plugins = []
    for settings in config.callbacks:
        plugin = load_plugin("callback", settings.name, settings.arguments, "callbacks", config.objects)
        hooks = [
            name for name in dir(plugin.target) if name.startswith("on_") and callable(getattr(plugin.target, name))
        ]
        if not hooks and callable(plugin.target):
            plugin, hooks = replace(plugin, target=SimpleNamespace(on_step_end=plugin.target)), ["on_step_end"]
        if not hooks:
            raise plugin.error(f"has none of the hooks {', '.join(HOOKS)}")
        for hook in hooks:
            if hook not in HOOKS:
                raise UserError(f"{plugin.error(f'has {hook}, which is no hook')}{nearest_hint(hook, HOOKS)}")
            try:
                inspect.signature(getattr(plugin.target, hook)).bind(None)
            except TypeError:
                raise plugin.error(f"should take one argument in {hook}: the event") from None
        if _state_of(plugin) and not _defines(plugin, "load_state_dict"):
            raise plugin.error("has a state_dict but no load_state_dict, so its state would be lost on resuming")
        plugins.append(plugin)
    return plugins


class Callbacks:
    """Exists on the main rank only."""

    def __init__(self, plugins: Sequence[Plugin], loggers: Sequence[Callback]) -> None:
        names = [plugin.name for plugin in plugins]
        self._plugins = {f"{each.name} {names[:at].count(each.name)}": each for at, each in enumerate(plugins)}
        self._loggers = loggers
        # Taken after each hook, so that a callback which fails leaves its last good state.
        self._states = {key: _state_of(plugin) for key, plugin in self._plugins.items()}
        self._evaluated, self._should_stop = -1, False

    def notify(self, hook: str, event: Event) -> bool:
        """Returns whether the run should end. The loggers run even if a user's callback fails."""
        try:
            self._notify_users(hook, event)
        finally:
            for logger in self._loggers:
                getattr(logger, hook)(event)
        return self._should_stop

    def files(self) -> dict[str, bytes]:
        state = {"states": self._states, "evaluated": self._evaluated, "should_stop": self._should_stop}
        return {_FILE: universal.serialize(state)} if self._plugins else {}

    def restore(self, saved: Event, evaluation: Event | None, is_extended: bool) -> bool:
        """Takes the state of the checkpoint of `saved`, and repeats the hooks that ran after it was written."""
        assert saved.checkpoint
        if not (path := Path(saved.checkpoint, _FILE)).exists():
            return False
        state = torch.load(path, weights_only=True)
        for key, kept in state["states"].items():
            if kept and (plugin := self._plugins.get(key)):
                with plugin.blamed():
                    plugin.target.load_state_dict(torch.load(io.BytesIO(kept), weights_only=True))
            elif kept:
                log.warning(f"The callback {key.rpartition(' ')[0]} is gone, so later checkpoints lack its state.")
        self._evaluated, self._should_stop = state["evaluated"], state["should_stop"]
        self._notify_users("on_save", saved)
        if evaluation and self._evaluated < evaluation.step:
            self._notify_users("on_evaluate", evaluation)
        self._should_stop &= not is_extended
        return self._should_stop

    def _notify_users(self, hook: str, event: Event) -> None:
        for key, plugin in self._plugins.items():
            own = replace(event, metrics=dict(event.metrics))
            with plugin.blamed():
                getattr(plugin.target, hook, lambda _: None)(own)
                added = {name: float(value) for name, value in own.metrics.items() if name not in event.metrics}
            if bad := [name for name, value in added.items() if not math.isfinite(value)]:
                raise plugin.error(f"added the metric {bad[0]}, which is NaN or infinite")
            event.metrics.update(added)
            self._states[key] = _state_of(plugin)
            self._should_stop |= bool(own.should_stop)
        self._evaluated = event.step if hook == "on_evaluate" else self._evaluated


def _defines(plugin: Plugin, method: str) -> bool:
    return getattr(type(plugin.target), method, None) not in (None, getattr(Callback, method))


def _state_of(plugin: Plugin) -> bytes | None:
    if not _defines(plugin, "state_dict"):
        return None
    with plugin.blamed():
        state = universal.serialize(plugin.target.state_dict())
    if kinds := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(state)):
        raise plugin.error(
            f"has a {kinds[0]} in its state, which may hold numbers, text, tensors, lists and dictionaries"
        )
    return state
