"""A run's tools and environments, loaded and checked."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opsd.config import Config
from opsd.episodes.hosts import Host
from opsd.plugins import Plugin, fingerprint, import_plugin
from opsd.types import Example


class Environments:
    def __init__(self, config: Config) -> None:
        """Load `rollout.tools` and `rollout.environment`, of which one at least is set."""
        rollout = config.rollout
        self.plugins: list[Plugin] = []  # of the kinds "tool" and "environment", for the run's identity

        def load(kind: str, name: str) -> Any:
            found = import_plugin(name, f"rollout.{kind}", config.objects)
            self.plugins.append(Plugin(kind, name, found, fingerprint(found, name in config.objects)))
            return found

        self._tools = [load("tool", name) for name in rollout.tools]
        self._factory = load("environment", str(rollout.environment)) if rollout.environment else lambda: None
        self._first = self._factory()

    def offer(self, example: Example) -> Example:
        """Return the example with its tools' schemas in every view, and with no column counted as unread."""
        from transformers.utils import get_json_schema

        schemas = [get_json_schema(tool) for tool in self._tools_of(self._first)]
        if not schemas:
            return example
        tools = json.dumps(schemas)
        return example.with_views(lambda _, view: replace(view, tools=tools))

    def has_reward(self, example: Example) -> bool:
        """Return whether the row's environment has a `get_reward`."""
        return hasattr(self._first, "get_reward")

    def hosts(self, examples: Sequence[Example]) -> list[Host]:
        """Return a host for an episode of each example. Those of the call before are then over, and may be reused."""
        instances = [self._factory() for _ in examples]
        return [Host(example, made, self._tools_of(made)) for example, made in zip(examples, instances, strict=True)]

    def close(self) -> None:
        """End the threads that the hosts ran on."""

    def _tools_of(self, instance: Any) -> list[Callable[..., Any]]:
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        names = [] if "step" in names else [name for name in names if name not in ("reset", "get_reward")]
        return [*self._tools, *(getattr(instance, name) for name in names)]
