"""The loading and validation of a run's tools and environments, and their assignment to episodes."""

import json
import logging
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from opsd.config import BUILTIN_REWARDS, Config
from opsd.episodes.calling import Caller, CallPool, CallThread, is_async
from opsd.episodes.executors import CallableTool, EpisodeExecutor, Toolbox
from opsd.episodes.factories import EnvironmentFactory, PooledInstance
from opsd.episodes.main_thread import why_main_thread
from opsd.episodes.reset_row import ResetRow
from opsd.episodes.tools import describe_tool
from opsd.errors import UserError, did_you_mean
from opsd.plugins import Plugin, fingerprint, import_plugin
from opsd.types import ColumnRole, Example, View

log = logging.getLogger(__name__)

_ENVIRONMENT_COLUMN = "environment"  # chooses a row's environment if `rollout.environment` is a mapping


@dataclass
class _EnvironmentPool:
    """One environment of the settings, with its tools and its reusable instances.

    A run that has only tools has one pool, without a factory.
    """

    factory: EnvironmentFactory | None
    toolbox: Toolbox
    instances: list[PooledInstance] = field(default_factory=list)

    @cached_property
    def schemas(self) -> str:
        """The JSON list of the tools' schemas, or an empty string if there are no tools."""
        schemas = [tool.description.schema for tool in self.toolbox.tools.values()]
        return json.dumps(schemas) if schemas else ""

    def with_tools(self, view: View) -> View:
        """Return a model's view of an example with this pool's tools in its prompt.

        Tools that the data row already lists come after them, unless they have the same name as one of the pool's.
        """
        if not view.tools:
            return replace(view, tools=self.schemas, runs_calls=True)
        schemas = json.loads(self.schemas)
        for row_schema in json.loads(view.tools):
            name = row_schema.get("function", {}).get("name")
            if name not in self.toolbox.tools:
                schemas.append(row_schema)
        return replace(view, tools=json.dumps(schemas), runs_calls=True)

    def drop_unusable_instances(self) -> None:
        """Close and remove the instances on which a call has timed out or is still running."""
        unusable = [instance for instance in self.instances if not instance.caller.is_reusable]
        for instance in unusable:
            instance.caller.close()
            self.instances.remove(instance)


class Environments:
    """All tools and environments of a run, and the threads that they run on. Call `close` when the run ends.

    Attributes:
        plugins: The loaded tools and environment factories, which are part of the run's identity.
        has_async_code: Whether any tool or any method of an environment is async.
    """

    def __init__(self, config: Config) -> None:
        """Load and validate `rollout.tools` and `rollout.environment`, of which at least one must be set."""
        rollout = config.rollout
        self.plugins: list[Plugin] = []
        self._config = config
        self._call_pool = CallPool(rollout.max_concurrent_calls)
        self._rows_choose_environment = isinstance(rollout.environment, dict)
        self._pools: dict[str | None, _EnvironmentPool] = {}  # the key is None unless the rows choose

        tools = [self._load_tool(path) for path in rollout.tools]
        self.has_async_code = any(is_async(plugin.target) for plugin in self.plugins)
        try:
            if isinstance(rollout.environment, dict):
                for name, path in rollout.environment.items():
                    self._add_pool(name, path, tools)
            else:
                self._add_pool(None, rollout.environment, tools)
        except BaseException:
            self.close()
            raise

    def add_tools(self, example: Example) -> Example:
        """Return the example with the schemas of its tools added to every model's view of it.

        If it has an environment, its unused columns are also marked as used, since `reset` may take any of them.
        """
        pool = self._pool_for(example)
        if pool.schemas:
            example = example.with_views(lambda _, view: pool.with_tools(view))
        if pool.factory is None:
            return example

        unused_roles = (ColumnRole.UNREAD, ColumnRole.BOX_BY_SIZE)
        roles = dict(example.roles)
        for column, role in example.roles.items():
            if role in unused_roles:
                roles[column] = ColumnRole.OTHER
        return replace(example, roles=roles)

    def has_reward(self, example: Example) -> bool:
        """Return whether the example has an environment with a `get_reward` method."""
        factory = self._pool_for(example).factory
        return factory is not None and factory.has_reward

    def run_async(self, awaitable: Awaitable[Any]) -> Any:
        """Run an async reward function's call on the tools' event loop, and return its result.

        As in TRL, rewards and tools may share a client, and a client works on only one loop.
        """
        return self._call_pool.loop.run(lambda: awaitable, timeout=None)

    def executors_for(self, examples: Sequence[Example]) -> list[EpisodeExecutor]:
        """Return an executor for one episode of each example, each with an environment instance to itself.

        The instances are reused from call to call, so the episodes of the previous call must have ended.
        """
        for pool in self._pools.values():
            pool.drop_unusable_instances()
        withheld_columns = [_ENVIRONMENT_COLUMN] if self._rows_choose_environment else []
        reset_rows = {id(example): ResetRow(example, withheld_columns) for example in examples}

        num_assigned = Counter[int]()  # instances, by the id of their pool
        executors = []
        for example in examples:
            pool = self._pool_for(example)
            index = num_assigned[id(pool)]
            num_assigned[id(pool)] += 1
            if index == len(pool.instances):
                pool.instances.append(PooledInstance(Caller(self._call_pool)))
            executor = EpisodeExecutor(reset_rows[id(example)], pool.instances[index], pool.factory, pool.toolbox)
            executors.append(executor)
        return executors

    def close(self) -> None:
        """Shut down the threads and the event loop of the user's code, without waiting for a call that still runs."""
        for pool in self._pools.values():
            while pool.instances:
                pool.instances.pop().caller.close()
        self._call_pool.loop.close()

    def _pool_for(self, example: Example) -> _EnvironmentPool:
        """Return the pool of an example's environment. Raise a `UserError` if its row must name one and does not."""
        if not self._rows_choose_environment:
            return self._pools[None]
        names = [str(name) for name in self._pools]
        listed_names = ", ".join(names)
        requested_name = example.fields.get(_ENVIRONMENT_COLUMN)
        if requested_name is None:
            raise UserError(f"the row has no `{_ENVIRONMENT_COLUMN}`, which should be one of {listed_names}")
        if str(requested_name) not in names:
            hint = did_you_mean(str(requested_name), names)
            raise UserError(
                f"`{_ENVIRONMENT_COLUMN}` is {requested_name!r:.100}, and rollout.environment has only {listed_names}."
                f"{hint}"
            )
        return self._pools[str(requested_name)]

    def _load_plugin(self, kind: str, path: str, setting: str) -> Plugin:
        """Import the tool or environment that `setting` names by `path`, and record it in `plugins`."""
        objects = self._config.objects  # those that were passed to the Python API instead of an import path
        target = import_plugin(path, setting, objects)
        plugin = Plugin(kind, path, target, fingerprint(target, path in objects))
        self.plugins.append(plugin)
        return plugin

    def _load_tool(self, path: str) -> CallableTool:
        """Import one of `rollout.tools`, derive its schema, and choose the thread that it runs on."""
        plugin = self._load_plugin("tool", path, "rollout.tools")
        description = describe_tool(plugin.target, f"rollout.tools: {path}")
        needs_main_thread = not is_async(plugin.target) and self._needs_main_thread(plugin)
        thread = CallThread.MAIN if needs_main_thread else CallThread.SPARE
        return CallableTool(description, lambda _: plugin.target, thread)

    def _add_pool(self, name: str | None, path: str | None, shared_tools: Sequence[CallableTool]) -> None:
        """Load an environment and register its pool, whose tools are `shared_tools` and its own public methods.

        Args:
            name: Its key in `rollout.environment`, or None if that is no mapping.
            path: The import path of its factory, or None in a run that has only tools.
            shared_tools: The tools of `rollout.tools`.

        Raises:
            UserError: If it has neither `step` nor any tool, or if two tools have the same name.
        """
        rollout = self._config.rollout
        tools_by_name: dict[str, CallableTool] = {}
        pool = _EnvironmentPool(None, Toolbox(tools_by_name, rollout.tool_timeout))
        self._pools[name] = pool  # registered first, so that `close` ends its threads if anything below raises

        tools = list(shared_tools)
        if path is not None:
            plugin = self._load_plugin("environment", path, "rollout.environment")
            thread = CallThread.MAIN if self._needs_main_thread(plugin) else CallThread.OWNER
            pool.factory = EnvironmentFactory(plugin, thread, rollout.environment_timeout)
            pool.factory.inspect_first_instances(self._call_pool, pool.instances)
            self.has_async_code |= pool.factory.has_async_methods
            for method_name, description in pool.factory.tool_methods.items():
                tools.append(CallableTool(description, attrgetter(method_name), thread))
            if not tools and not pool.factory.has_step:
                raise plugin.error(
                    "has no `step` and no other public method, and rollout.tools is empty, so nothing could answer "
                    "the student"
                )

        for tool in tools:
            tool_name = tool.description.name
            if tool_name in tools_by_name:
                sources = f"rollout.tools and the methods of {path}" if path else "rollout.tools"
                raise UserError(f"two tools are named `{tool_name}`, among {sources}. Rename one of them.")
            tools_by_name[tool_name] = tool

    def _needs_main_thread(self, plugin: Plugin) -> bool:
        """Return whether a tool or environment must run on the main thread, and log why if its code is the reason."""
        if self._config.rollout.max_concurrent_calls == 1:
            return True
        is_used_by_rewards = plugin.kind == "environment" and self._has_custom_rewards()
        reason = why_main_thread(plugin.target, is_used_by_rewards)
        if reason:
            log.info(f"The {plugin.kind} {plugin.name} uses {reason}, so its calls take turns on the main thread.")
        return reason is not None

    def _has_custom_rewards(self) -> bool:
        """Return whether any reward function or answer check is the user's code, which is passed the environments."""
        reward = self._config.reward
        names: list[str | None] = [self._config.data.answer_match]
        names += [function.name for function in reward.functions]
        for case in reward.cases.values():
            names.append(case.answer_match)
            names += [function.name for function in case.functions or ()]
        return any(name and name not in BUILTIN_REWARDS for name in names)
