"""Runs each measurement in a process of its own, which inherits no memory and prints only errors."""

import importlib
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")

_READY = "ready"
_RESULT = "result"
_DONE = "done"
_SECONDS_TO_EXIT = 20


class MeasurementFailed(Exception):
    """A process has died or run out of time. It has printed its own traceback, if it had one."""


class Worker:
    """A process that imports `modules` at once, and then waits for one task. Until then it holds no GPU memory."""

    def __init__(self, modules: Sequence[str] = (), timeout: float | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, modules))
        self._process.start()
        far_end.close()  # so that reading fails once the process has died
        self._timeout = timeout

    def wait_for_imports(self) -> None:
        self._connection.poll(self._timeout)

    def results(self, task: Callable[..., Iterable[T]], *arguments: Any) -> Iterator[T]:
        """Yield what the task yields, as it comes. The process is gone afterwards, and so is its memory."""
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        try:
            self._receive(deadline)
            self._connection.send((task, arguments))
            kind, value = self._receive(deadline)
            while kind == _RESULT:
                yield value
                kind, value = self._receive(deadline)
        finally:
            self.close()

    def result(self, task: Callable[..., T], *arguments: Any) -> T:
        (value,) = self.results(partial(_as_only_result, task), *arguments)
        return value

    def close(self) -> None:
        """Kill the process. It has nothing to save, and unloading torch in good order takes seconds."""
        self._process.kill()
        self._process.join(_SECONDS_TO_EXIT)
        self._connection.close()

    def _receive(self, deadline: float | None) -> tuple[str, Any]:
        seconds_left = None if deadline is None else max(0, deadline - time.monotonic())
        if not self._connection.poll(seconds_left):
            raise MeasurementFailed(f"it was stopped after {self._timeout:g} s (--timeout)")
        try:
            return self._connection.recv()
        except (EOFError, ConnectionResetError):
            self._process.join(_SECONDS_TO_EXIT)
            raise MeasurementFailed(f"its process ended with status {self._process.exitcode}") from None


class Workers:
    """Hands out workers. Those that were started ahead have their imports behind them when their turn comes."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._waiting: dict[tuple[str, ...], list[Worker]] = defaultdict(list)

    def start_ahead(self, modules: tuple[str, ...]) -> None:
        self._waiting[modules].append(Worker(modules, self._timeout))

    def wait_for_imports(self) -> None:
        for workers in self._waiting.values():
            for worker in workers:
                worker.wait_for_imports()

    def take(self, modules: tuple[str, ...] = ()) -> Worker:
        if self._waiting[modules]:
            return self._waiting[modules].pop()
        return Worker(modules, self._timeout)

    def close(self) -> None:
        for workers in self._waiting.values():
            for worker in workers:
                worker.close()


def _as_only_result(task: Callable[..., T], *arguments: Any) -> Iterator[T]:
    yield task(*arguments)


def _serve(connection: Connection, modules: Sequence[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log each of its starts and stops
    for module in modules:
        importlib.import_module(module)
    connection.send((_READY, None))
    try:
        task, arguments = connection.recv()
    except EOFError:  # the benchmark was stopped before this process's turn
        return
    for value in task(*arguments):
        connection.send((_RESULT, value))
    connection.send((_DONE, None))
