"""A run's tools and environments, loaded and checked."""

import json
import logging
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from opsd.config import BUILTIN_REWARDS, Config
from opsd.episodes.calling import Caller, CallPool, Place, is_async
from opsd.episodes.factories import Factory, Seat
from opsd.episodes.hosts import Host, OfferedTool, Toolbox
from opsd.episodes.main_thread import why_main_thread
from opsd.episodes.reset_row import ResetRow
from opsd.episodes.tools import describe_tool
from opsd.errors import UserError, nearest_hint
from opsd.plugins import Plugin, fingerprint, import_plugin
from opsd.types import ColumnRole, Example, View

log = logging.getLogger(__name__)

_CHOOSING_COLUMN = "environment"


@dataclass
class _Venue:
    """Where a row's episodes are played: an environment, if the run has any, and the tools that go with it."""

    factory: Factory | None
    toolbox: Toolbox
    seats: list[Seat] = field(default_factory=list)

    @cached_property
    def schemas(self) -> str:
        schemas = [offered.tool.schema for offered in self.toolbox.tools.values()]
        return json.dumps(schemas) if schemas else ""

    def with_tools(self, view: View) -> View:
        """Return the view with these tools, and after them those that its row lists under other names."""
        if not view.tools:
            return replace(view, tools=self.schemas, runs_calls=True)
        listed = json.loads(view.tools)
        others = [tool for tool in listed if tool.get("function", {}).get("name") not in self.toolbox.tools]
        return replace(view, tools=json.dumps([*json.loads(self.schemas), *others]), runs_calls=True)

    def drop_spoiled_seats(self) -> None:
        spoiled = [seat for seat in self.seats if not seat.caller.is_reusable]
        for seat in spoiled:
            seat.caller.close()
            self.seats.remove(seat)


class Environments:
    def __init__(self, config: Config) -> None:
        """Load `rollout.tools` and `rollout.environment`, of which one at least is set."""
        rollout = config.rollout
        self.plugins: list[Plugin] = []  # of the kinds "tool" and "environment", for the run's identity
        self._config = config
        self._pool = CallPool(rollout.max_concurrent_calls)
        self._rows_choose = isinstance(rollout.environment, dict)
        self._venues: dict[str | None, _Venue] = {}

        tools = [self._load_tool(path) for path in rollout.tools]
        self.has_async_code = any(is_async(plugin.target) for plugin in self.plugins)
        try:
            if isinstance(rollout.environment, dict):
                for name, path in rollout.environment.items():
                    self._open_venue(name, path, tools)
            else:
                self._open_venue(None, rollout.environment, tools)
        except BaseException:
            self.close()
            raise

    def offer(self, example: Example) -> Example:
        """Return the example with its tools' schemas in every view. An environment counts as reading every column."""
        venue = self._venue_of(example)
        if venue.schemas:
            example = example.with_views(lambda _, view: venue.with_tools(view))
        if venue.factory is None:
            return example
        unread = (ColumnRole.UNREAD, ColumnRole.BOX_BY_SIZE)
        roles = {column: ColumnRole.OTHER if role in unread else role for column, role in example.roles.items()}
        return replace(example, roles=roles)

    def has_reward(self, example: Example) -> bool:
        """Return whether the row's environment has a `get_reward`."""
        factory = self._venue_of(example).factory
        return factory is not None and factory.has_reward

    def run_async(self, awaitable: Awaitable[Any]) -> Any:
        """Await a reward function on the tools' loop. As in TRL, they may share a client, which belongs to one loop."""
        return self._pool.loop.run(lambda: awaitable, seconds=None)

    def hosts(self, examples: Sequence[Example]) -> list[Host]:
        """Return a host for an episode of each example. Those of the call before are then over, and may be reused."""
        for venue in self._venues.values():
            venue.drop_spoiled_seats()
        withheld = [_CHOOSING_COLUMN] if self._rows_choose else []
        rows = {id(example): ResetRow(example, withheld) for example in examples}
        seats_taken = Counter[int]()
        hosts = []
        for example in examples:
            venue = self._venue_of(example)
            if seats_taken[id(venue)] == len(venue.seats):
                venue.seats.append(Seat(Caller(self._pool)))
            seat = venue.seats[seats_taken[id(venue)]]
            seats_taken[id(venue)] += 1
            hosts.append(Host(rows[id(example)], seat, venue.factory, venue.toolbox))
        return hosts

    def close(self) -> None:
        """End the threads that the hosts ran on, without waiting for a call that still runs."""
        for venue in self._venues.values():
            while venue.seats:
                venue.seats.pop().caller.close()
        self._pool.loop.close()

    def _venue_of(self, example: Example) -> _Venue:
        if not self._rows_choose:
            return self._venues[None]
        names = [str(name) for name in self._venues]
        chosen = example.fields.get(_CHOOSING_COLUMN)
        if chosen is None:
            raise UserError(f"the row has no `{_CHOOSING_COLUMN}`, which should be one of {', '.join(names)}")
        if str(chosen) not in names:
            raise UserError(
                f"`{_CHOOSING_COLUMN}` is {chosen!r:.100}, and rollout.environment has only {', '.join(names)}."
                f"{nearest_hint(str(chosen), names)}"
            )
        return self._venues[str(chosen)]

    def _load(self, kind: str, path: str, setting: str) -> Plugin:
        objects = self._config.objects
        found = import_plugin(path, setting, objects)
        plugin = Plugin(kind, path, found, fingerprint(found, path in objects))
        self.plugins.append(plugin)
        return plugin

    def _load_tool(self, path: str) -> OfferedTool:
        plugin = self._load("tool", path, "rollout.tools")
        tool = describe_tool(plugin.target, f"rollout.tools: {path}")
        place = Place.MAIN if not is_async(plugin.target) and self._needs_main_thread(plugin) else Place.SPARE
        return OfferedTool(tool, lambda _: plugin.target, place)

    def _open_venue(self, name: str | None, path: str | None, tools: Sequence[OfferedTool]) -> None:
        rollout = self._config.rollout
        by_name: dict[str, OfferedTool] = {}
        venue = _Venue(None, Toolbox(by_name, rollout.tool_timeout))
        self._venues[name] = venue
        if path is not None:
            plugin = self._load("environment", path, "rollout.environment")
            place = Place.MAIN if self._needs_main_thread(plugin) else Place.HOME
            venue.factory = Factory(plugin, place, rollout.environment_timeout)
            venue.factory.examine(self._pool, venue.seats)
            self.has_async_code |= venue.factory.has_async_methods
            methods = [OfferedTool(tool, attrgetter(method), place) for method, tool in venue.factory.methods.items()]
            tools = [*tools, *methods]
            if not tools and not venue.factory.has_step:
                raise plugin.error(
                    "has no `step` and no other public method, and rollout.tools is empty, so nothing could answer "
                    "the student"
                )
        for offered in tools:
            if by_name.setdefault(offered.tool.name, offered) is not offered:
                among = f"rollout.tools and the methods of {path}" if path else "rollout.tools"
                raise UserError(f"two tools are named `{offered.tool.name}`, among {among}. Rename one of them.")

    def _needs_main_thread(self, plugin: Plugin) -> bool:
        if self._config.rollout.max_concurrent_calls == 1:
            return True
        reason = why_main_thread(plugin.target, plugin.kind == "environment" and self._has_reward_functions())
        if reason:
            log.info(f"The {plugin.kind} {plugin.name} uses {reason}, so its calls take turns on the main thread.")
        return reason is not None

    def _has_reward_functions(self) -> bool:
        """Return whether the user's own code grades, which is then given the environments."""
        reward = self._config.reward
        names = [self._config.data.answer_match, *(function.name for function in reward.functions)]
        for case in reward.cases.values():
            names += [case.answer_match, *(function.name for function in case.functions or ())]
        return any(name and name not in BUILTIN_REWARDS for name in names)
