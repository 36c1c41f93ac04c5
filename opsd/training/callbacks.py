"""The calling of a run's callbacks and loggers, and the callbacks' state in checkpoints."""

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
    """The user's callbacks and the built-in loggers of a run. Only the main rank's instance has any."""

    def __init__(self, plugins: Sequence[Plugin], loggers: Sequence[Callback]) -> None:
        # A checkpoint keeps a state under its callback's name, and the number of earlier callbacks with that name.
        self._plugins: dict[str, Plugin] = {}
        for plugin in plugins:
            same_name_count = sum(earlier.name == plugin.name for earlier in self._plugins.values())
            self._plugins[f"{plugin.name} {same_name_count}"] = plugin
        self._loggers = loggers
        # Taken after each hook, so that a callback which fails leaves its last good state.
        self._states = {key: callback_state(plugin) for key, plugin in self._plugins.items()}
        self._last_evaluated_step = -1  # the step of the last `on_evaluate` call
        self._should_stop = False

    def notify(self, hook: str, event: Event) -> bool:
        """Call `hook` on the user's callbacks and then on the loggers, and return whether the run should end.

        The loggers run even if a user's callback fails.
        """
        try:
            self._notify_user_callbacks(hook, event)
        finally:
            for logger in self._loggers:
                getattr(logger, hook)(event)
        return self._should_stop

    def files(self) -> dict[str, bytes]:
        """Return the checkpoint file that has the callbacks' state, by its name. Without callbacks there is none."""
        state = {"states": self._states, "evaluated": self._last_evaluated_step, "should_stop": self._should_stop}
        return {_FILE: universal.serialize(state)} if self._plugins else {}

    def restore(self, save_event: Event, evaluation: Event | None, is_extended_or_forked: bool) -> bool:
        """Load the callbacks' state from a checkpoint, and repeat the hooks that ran after it was written.

        Args:
            save_event: The `on_save` event of the checkpoint.
            evaluation: The `on_evaluate` event of the checkpoint's step, if that step was evaluated.
            is_extended_or_forked: Whether the user has extended or forked the run, which cancels a request to stop.

        Returns:
            Whether a callback has asked for the run to end.
        """
        assert save_event.checkpoint
        path = Path(save_event.checkpoint, _FILE)
        if not path.exists():
            return False
        state = torch.load(path, weights_only=True)
        for key, serialized in state["states"].items():
            if not serialized:
                continue
            if plugin := self._plugins.get(key):
                with plugin.reporting_failures():
                    plugin.target.load_state_dict(torch.load(io.BytesIO(serialized), weights_only=True))
            else:
                name = key.rpartition(" ")[0]
                log.warning(f"The callback {name} is gone, so later checkpoints lack its state.")
        self._last_evaluated_step = state["evaluated"]
        self._should_stop = state["should_stop"]

        self._notify_user_callbacks("on_save", save_event)
        if evaluation and self._last_evaluated_step < evaluation.step:
            self._notify_user_callbacks("on_evaluate", evaluation)
        if is_extended_or_forked:
            self._should_stop = False
        return self._should_stop

    def _notify_user_callbacks(self, hook: str, event: Event) -> None:
        """Call `hook` on each of the user's callbacks, and note their new metrics, their state and any request to stop.

        Each gets a copy of the event, so it can add metrics to `event` but cannot change the existing ones.
        """
        for key, plugin in self._plugins.items():
            event_copy = replace(event, metrics=dict(event.metrics))
            with plugin.reporting_failures():
                call_hook = getattr(plugin.target, hook, lambda _: None)
                call_hook(event_copy)
                added = {name: float(value) for name, value in event_copy.metrics.items() if name not in event.metrics}
            for name, value in added.items():
                if not math.isfinite(value):
                    raise plugin.error(f"added the metric {name}, which is NaN or infinite")
            event.metrics.update(added)
            self._states[key] = callback_state(plugin)
            self._should_stop |= bool(event_copy.should_stop)
        if hook == "on_evaluate":
            self._last_evaluated_step = event.step
