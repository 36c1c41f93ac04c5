"""Running the coroutines of async rewards, even if the caller is inside an event loop, as it is in Jupyter."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
CoroutineRunner = Callable[[Coroutine[Any, Any, Any]], Any]

_SECONDS_TO_CANCEL = 1.0


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on this process's event loop for rewards, and return its result.

    If the wait is interrupted, for example by the time limit, the coroutine is cancelled.
    """
    if _reward_loop(os.getpid()).is_running():  # an earlier reward still blocks it, past its time limit
        _reward_loop.cache_clear()
    loop = _reward_loop(os.getpid())
    task = loop.create_task(coroutine)
    if _is_inside_a_loop():
        _finish_on_another_thread(task)
    else:
        _finish_on_this_thread(task)
    return task.result()


@cache
def _reward_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return the one event loop on which a process runs rewards. `pid` keys the cache, so a fork gets a new loop.

    A client's connections belong to the loop that opened them. A reward may keep a client in its module, where it
    outlives a call and even a run, so the loop has to live as long.
    """
    return asyncio.new_event_loop()


def _is_inside_a_loop() -> bool:
    """Return whether the calling thread is already running an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_until_done(task: asyncio.Task[Any]) -> None:
    """Run a task's loop until the task is done, leaving its result or its exception in the task."""
    task.get_loop().run_until_complete(asyncio.wait([task]))


def _finish_on_this_thread(task: asyncio.Task[Any]) -> None:
    """Run a task to its end on the calling thread, where a reward can use signals, and cancel it if interrupted."""
    try:
        _run_until_done(task)
    finally:
        if task.cancel():  # true only if the task has not finished
            _run_until_done(task)


def _finish_on_another_thread(task: asyncio.Task[Any]) -> None:
    """Run a task to its end on a new thread and wait for it, cancelling it if the wait is interrupted.

    This is for a caller that is inside an event loop, since a thread can run only one loop at a time.
    """
    finished: Future[None] = Future()

    def finish() -> None:
        """Run the task, and report its end, or what escaped from the loop, to the waiting thread."""
        try:
            _finish_on_this_thread(task)
        except BaseException as error:  # such as a reward's SystemExit, which the waiting thread raises in turn
            finished.set_exception(error)
        else:
            finished.set_result(None)

    thread = threading.Thread(target=finish, daemon=True)
    thread.start()
    try:
        finished.result()
    finally:
        if not task.done():
            task.get_loop().call_soon_threadsafe(task.cancel)
            thread.join(_SECONDS_TO_CANCEL)
