"""Calls that one thread runs while another waits for them, and can interrupt them."""

import ctypes
import signal
import sqlite3
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from opsd.plugins import FAILURES

Task = Callable[[], Any]

SECONDS_TO_UNWIND = 0.25  # for a call that has been interrupted, after which it counts as hanging
_WAKE_UP = signal.SIGURG  # ignored by default, so one that arrives late does no harm


class Overdue(BaseException):
    """Ends a call at its time limit. It is no `Exception`, so that a loop of retries does not swallow it."""


class Job:
    """One call of a plain function."""

    def __init__(self, function: Task) -> None:
        self.started = threading.Event()
        self.outcome: Future[Any] = Future()
        self._function = function
        self._lock = threading.Lock()
        self._running_on: int | None = None

    def run(self) -> None:
        """Call the function on this thread. Ctrl-C and a request to stop are recorded, and raised here too."""
        try:
            with _woken_by_signal():
                value = self._call()
        except BaseException as error:
            self.outcome.set_exception(error)
            if not isinstance(error, (*FAILURES, Overdue)):
                raise
        else:
            self.outcome.set_result(value)

    def wait(self, seconds: float | None) -> bool:
        """Wait for the call, and return whether it ended in time. One that did not is interrupted."""
        if wait([self.outcome], seconds).done:
            return True
        with self._lock:
            if self._running_on is not None:
                self._interrupt(self._running_on)
                self._running_on = None
        wait([self.outcome], SECONDS_TO_UNWIND)
        return False

    def _call(self) -> Any:
        try:
            self._running_on = threading.get_ident()
            self.started.set()
            return self._function()
        finally:
            with self._lock:
                self._running_on = None

    def _interrupt(self, thread: int) -> None:
        _interrupt_queries(thread)
        raise_overdue_in(thread)
        if thread == threading.main_thread().ident:
            signal.pthread_kill(thread, _WAKE_UP)


class Worker:
    """A daemon thread that runs what it is given, in order. It starts with its first task.

    It ends once its tasks are done and it has been closed or forgotten, as it is when a start-up fails.
    """

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._tasks,), name=name, daemon=True)
        self.close = weakref.finalize(self, self._tasks.put, None)
        self.close.atexit = False

    def submit(self, task: Task) -> None:
        self._tasks.put(task)
        if self._thread.ident is None:
            self._thread.start()


def _serve(tasks: SimpleQueue[Task | None]) -> None:
    while task := tasks.get():
        with suppress(BaseException):  # a task has already passed it on to the thread that waits
            task()
        del task  # it refers to the worker, which could then never be forgotten


def raise_overdue_in(thread: int) -> None:
    """Raise `Overdue` in a thread when it next runs Python.

    Leaving a busy loop to itself is no choice, since it would compete with training for the interpreter from then on.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))


@contextmanager
def _woken_by_signal() -> Iterator[None]:
    """Let a signal break into a sleep or a read. Python runs handlers on the main thread alone."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Entering the handler is enough, since the `Overdue` that is waiting is raised in it.
    earlier = signal.signal(_WAKE_UP, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(_WAKE_UP, earlier)


def _interrupt_queries(thread: int) -> None:
    """Abort the SQLite query that a thread is in. Models write endless ones, and no exception reaches into them."""
    frame = sys._current_frames()[thread]
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    attributes = vars(frame.f_locals["self"]) if hasattr(frame.f_locals.get("self"), "__dict__") else {}
    for value in (*values, *map(attributes.get, names)):
        connection = value.connection if isinstance(value, sqlite3.Cursor) else value
        if isinstance(connection, sqlite3.Connection):
            with suppress(sqlite3.ProgrammingError):  # it is closed
                connection.interrupt()
