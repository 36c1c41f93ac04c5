"""Calls a run's callbacks, the user's and then the loggers, and keeps the user's state for checkpoints."""

import io
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opsd.distributed import universal
from opsd.plugins import Callback, Event, Plugin
from opsd.setup import callback_state

log = logging.getLogger(__name__)

_FILE = "callbacks.pt"


class Callbacks:
    """The callbacks and the loggers of a run. It exists on the main rank only."""

    def __init__(self, plugins: Sequence[Plugin], loggers: Sequence[Callback]) -> None:
        # A checkpoint keeps a state under its callback's name, and the number of earlier callbacks with that name.
        self._plugins: dict[str, Plugin] = {}
        for plugin in plugins:
            namesakes = sum(earlier.name == plugin.name for earlier in self._plugins.values())
            self._plugins[f"{plugin.name} {namesakes}"] = plugin
        self._loggers = loggers
        # Taken after each hook, so that a callback which fails leaves its last good state.
        self._states = {key: callback_state(plugin) for key, plugin in self._plugins.items()}
        self._evaluated = -1  # the step of the last evaluation that the callbacks have heard of
        self._should_stop = False

    def notify(self, hook: str, event: Event) -> bool:
        """Call a hook, and return whether the run should end. The loggers run even if a user's callback fails."""
        try:
            self._notify_users(hook, event)
        finally:
            for logger in self._loggers:
                getattr(logger, hook)(event)
        return self._should_stop

    def files(self) -> dict[str, bytes]:
        state = {"states": self._states, "evaluated": self._evaluated, "should_stop": self._should_stop}
        return {_FILE: universal.serialize(state)} if self._plugins else {}

    def restore(self, saved: Event, evaluation: Event | None, is_asked_to_go_on: bool) -> bool:
        """Take the state of the checkpoint of `saved`, and repeat the hooks that ran after it was written."""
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
        self._evaluated = state["evaluated"]
        self._should_stop = state["should_stop"]
        self._notify_users("on_save", saved)
        if evaluation and self._evaluated < evaluation.step:
            self._notify_users("on_evaluate", evaluation)
        self._should_stop &= not is_asked_to_go_on
        return self._should_stop

    def _notify_users(self, hook: str, event: Event) -> None:
        for key, plugin in self._plugins.items():
            copy = replace(event, metrics=dict(event.metrics))
            with plugin.blamed():
                getattr(plugin.target, hook, lambda _: None)(copy)
                added = {name: float(value) for name, value in copy.metrics.items() if name not in event.metrics}
            if bad := [name for name, value in added.items() if not math.isfinite(value)]:
                raise plugin.error(f"added the metric {bad[0]}, which is NaN or infinite")
            event.metrics.update(added)
            self._states[key] = callback_state(plugin)
            self._should_stop |= bool(copy.should_stop)
        if hook == "on_evaluate":
            self._evaluated = event.step
