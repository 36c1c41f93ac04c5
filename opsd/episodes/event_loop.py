"""The background event loop that all async tools and environments of a run share."""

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

from opsd.episodes.jobs import SECONDS_TO_UNWIND, CallTimeout, raise_timeout_in

# The name of the tasks that opsd starts. Other tasks, such as an HTTP client's, stay with the loop between runs.
_TASK_NAME = "opsd-call"


class EventLoop:
    """An asyncio loop on a daemon thread, which starts with the first call.

    If a call blocks the loop for good, that loop is abandoned, and later calls get a new one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: _LoopThread | None = None

    def run(self, function: Callable[[], Awaitable[Any]], timeout: float | None) -> Any:
        """Await `function()` on the background loop, and block until it returns its result.

        If it runs for longer than `timeout` seconds, it is cancelled, and `CallTimeout` is raised.
        """
        thread = self._current_thread()
        call = _AsyncCall(function)
        thread.loop.call_soon_threadsafe(call.begin)
        while not call.started.wait(SECONDS_TO_UNWIND):
            # Another call is blocking the loop. If the loop has been abandoned for that, start again on a new one.
            if thread.is_ending and call.withdraw():
                return self.run(function, timeout)
        if wait([call.outcome], timeout).done:
            return call.outcome.result()

        thread.loop.call_soon_threadsafe(call.task.cancel)
        # A task that does not reach an `await` cannot be cancelled. Interrupt it, and failing that abandon the loop.
        if asyncio.current_task(thread.loop) is call.task:
            raise_timeout_in(thread.ident or 0)
        wait([call.outcome], SECONDS_TO_UNWIND)
        if asyncio.current_task(thread.loop) is call.task:
            thread.end()
        raise CallTimeout

    def close(self) -> None:
        """Cancel the calls that still run, and wait briefly for the loop's thread to exit."""
        if self._thread:
            self._thread.end()
            self._thread.join(SECONDS_TO_UNWIND)

    def _current_thread(self) -> "_LoopThread":
        """Return the thread of the event loop, and start a new one if there is none or the last one is ending."""
        with self._lock:
            if self._thread is None or self._thread.is_ending:
                self._thread = _LoopThread()
                self._thread.start()
                # Also end the thread if this object is garbage collected without being closed.
                finalizer = weakref.finalize(self, self._thread.end)
                finalizer.atexit = False
            return self._thread


class _AsyncCall:
    """One call of an async function, which runs on the event loop while another thread waits for its `outcome`."""

    task: asyncio.Task[None]  # set by `begin`

    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        self.started = threading.Event()
        self.outcome: Future[Any] = Future()
        self._function = function

    def begin(self) -> None:
        """Schedule the call as an asyncio task. This must run on the event loop's thread."""
        self.task = asyncio.create_task(self._run(), name=_TASK_NAME)

    def withdraw(self) -> bool:
        """Prevent the call from ever starting. Return False if it has already started."""
        return self.outcome.cancel()

    async def _run(self) -> None:
        """Await the function, unless the call was withdrawn, and store its result or its error in `outcome`."""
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
    """A daemon thread that runs an asyncio loop, reusing an idle one from an earlier run if there is any."""

    def __init__(self) -> None:
        super().__init__(name="opsd-event-loop", daemon=True)
        self.is_ending = False
        self._has_stopped = False
        try:
            self.loop = _idle_loops(os.getpid()).get_nowait()
        except Empty:
            self.loop = asyncio.new_event_loop()

    def run(self) -> None:
        """Run the event loop until `end` stops it, and then leave the loop for a later run to reuse."""
        while not self._has_stopped:
            # These can escape from a task that the user's code has started, and must not end the loop.
            with suppress(CallTimeout, SystemExit):
                self.loop.run_forever()
        _idle_loops(os.getpid()).put(self.loop)

    def end(self) -> None:
        """Ask the loop to cancel opsd's calls and stop. Any thread may call this, and it does not wait."""
        if not self.is_ending:
            self.is_ending = True
            self.loop.call_soon_threadsafe(self._cancel_and_stop)

    def _cancel_and_stop(self) -> None:
        """Cancel the tasks that opsd started, and stop the loop. Tasks of the user's code are left for the next run."""
        for task in asyncio.all_tasks(self.loop):
            if task.get_name() == _TASK_NAME:
                task.cancel()
        self._has_stopped = True
        self.loop.call_soon(self.loop.stop)


@cache
def _idle_loops(pid: int) -> LifoQueue[asyncio.AbstractEventLoop]:
    """Return the stack of stopped event loops that earlier runs of this process have left for reuse.

    A client or a lock in a tool's module belongs to the loop that first used it, so the next run needs that loop again.
    `pid` is only the cache's key, so that a forked process starts with no loops.
    """
    return LifoQueue()
