"""The event loop that all async tools and environments of a run share."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from queue import Empty, LifoQueue
from typing import Any

from opsd.episodes.jobs import SECONDS_TO_UNWIND, Overdue, raise_overdue_in

_CALL = "opsd-call"  # the name of our tasks. Others, such as a client's, rest with the loop between runs.


class EventLoop:
    """Runs on a daemon thread from the first call on. A call that blocks it for good costs that loop, and no more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: _LoopThread | None = None

    def run(self, function: Callable[[], Awaitable[Any]], seconds: float | None) -> Any:
        """Wait for an async call. Raise `Overdue` if it runs for longer than `seconds`."""
        thread = self._current_thread()
        call = _AsyncCall(function)
        thread.loop.call_soon_threadsafe(call.begin)
        while not call.started.wait(SECONDS_TO_UNWIND):  # another call is blocking the loop
            if thread.is_ending and call.withdraw():
                return self.run(function, seconds)
        if wait([call.outcome], seconds).done:
            return call.outcome.result()

        thread.loop.call_soon_threadsafe(call.task.cancel)
        if asyncio.current_task(thread.loop) is call.task:
            raise_overdue_in(thread.ident or 0)
        wait([call.outcome], SECONDS_TO_UNWIND)
        if asyncio.current_task(thread.loop) is call.task:
            thread.end()
        raise Overdue

    def close(self) -> None:
        """Cancel the calls that still run, and end the thread."""
        if self._thread:
            self._thread.end()
            self._thread.join(SECONDS_TO_UNWIND)

    def _current_thread(self) -> "_LoopThread":
        with self._lock:
            if self._thread is None or self._thread.is_ending:
                self._thread = _LoopThread()
                self._thread.start()
                weakref.finalize(self, self._thread.end).atexit = False
            return self._thread


class _AsyncCall:
    task: asyncio.Task[None]

    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        self.started = threading.Event()
        self.outcome: Future[Any] = Future()
        self._function = function

    def begin(self) -> None:
        self.task = asyncio.create_task(self._run(), name=_CALL)

    def withdraw(self) -> bool:
        """Keep the call from starting, and return whether that was in time."""
        return self.outcome.cancel()

    async def _run(self) -> None:
        if not self.outcome.set_running_or_notify_cancel():
            return
        try:
            self.started.set()
            value = await self._function()
        except BaseException as error:  # a SystemExit would otherwise stop the loop
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(value)


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="opsd-event-loop", daemon=True)
        self.is_ending = False
        self._has_stopped = False
        try:
            self.loop = _resting_loops(os.getpid()).get_nowait()
        except Empty:
            self.loop = asyncio.new_event_loop()

    def run(self) -> None:
        while not self._has_stopped:
            with suppress(Overdue, SystemExit):  # out of a task that a call has started
                self.loop.run_forever()
        _resting_loops(os.getpid()).put(self.loop)

    def end(self) -> None:
        if not self.is_ending:
            self.is_ending = True
            self.loop.call_soon_threadsafe(self._cancel_and_stop)

    def _cancel_and_stop(self) -> None:
        for task in asyncio.all_tasks(self.loop):
            if task.get_name() == _CALL:
                task.cancel()
        self._has_stopped = True
        self.loop.call_soon(self.loop.stop)


@cache
def _resting_loops(process: int) -> LifoQueue[asyncio.AbstractEventLoop]:
    """Return the loops of the process's earlier runs.

    A client or a lock in a tool's module belongs to the loop that first used it, so the next run needs that loop again.
    """
    return LifoQueue()
