"""Synchronous calls that run on one thread, while another waits for them and interrupts them at a timeout."""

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

from opsd.plugins import PLUGIN_ERRORS

Task = Callable[[], Any]

SECONDS_TO_UNWIND = 0.25  # the time that an interrupted call gets to exit, after which it counts as hanging
_WAKE_UP_SIGNAL = signal.SIGURG  # ignored by default, so one that arrives late does no harm


class CallTimeout(BaseException):
    """Raised in a call of the user's code, and to its caller, when the call exceeds its timeout.

    It is not an `Exception`, so that a retry loop in the user's code does not swallow it.
    """


class Job:
    """One call of a synchronous function. One thread calls `run`, and another calls `wait`.

    Attributes:
        started: Set when the function is about to be called.
        outcome: The function's result or exception.
    """

    def __init__(self, function: Task) -> None:
        self.started = threading.Event()
        self.outcome: Future[Any] = Future()
        self._function = function
        self._lock = threading.Lock()
        self._thread_id: int | None = None  # set only while the call can be interrupted

    def run(self) -> None:
        """Call the function on this thread, and store its result or exception in `outcome`.

        Ctrl-C and a request to stop the run are stored too, and are also raised here.
        """
        try:
            with _interruptible_by_signal():
                value = self._call()
        except BaseException as error:
            self.outcome.set_exception(error)
            if not isinstance(error, (*PLUGIN_ERRORS, CallTimeout)):
                raise
        else:
            self.outcome.set_result(value)

    def wait(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds for the call, and return whether it finished in time.

        If it did not, it is interrupted and gets a moment to exit. It may still be running when this returns.
        """
        if wait([self.outcome], timeout).done:
            return True
        with self._lock:
            if self._thread_id is not None:
                self._interrupt(self._thread_id)
                self._thread_id = None
        wait([self.outcome], SECONDS_TO_UNWIND)
        return False

    def _call(self) -> Any:
        """Call the function, and meanwhile publish this thread's id so that `wait` can interrupt it."""
        try:
            self._thread_id = threading.get_ident()
            self.started.set()
            return self._function()
        finally:
            with self._lock:
                self._thread_id = None

    def _interrupt(self, thread_id: int) -> None:
        """Raise `CallTimeout` in a thread, and break it out of an SQLite query or the main thread's sleep or read."""
        _interrupt_sqlite_queries(thread_id)
        raise_timeout_in(thread_id)
        if thread_id == threading.main_thread().ident:
            signal.pthread_kill(thread_id, _WAKE_UP_SIGNAL)


class WorkerThread:
    """A daemon thread that runs submitted tasks in order. It starts with its first task.

    It exits after its queued tasks once `close` is called, or once this object is garbage collected, as happens when a
    run fails to start.
    """

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()  # None makes the thread exit
        self._thread = threading.Thread(target=_run_tasks, args=(self._tasks,), name=name, daemon=True)
        self.close = weakref.finalize(self, self._tasks.put, None)
        self.close.atexit = False

    def submit(self, task: Task) -> None:
        """Queue a task, and start the thread if this is its first."""
        self._tasks.put(task)
        if self._thread.ident is None:
            self._thread.start()


def _run_tasks(tasks: SimpleQueue[Task | None]) -> None:
    """Run the tasks of a queue one by one until it yields None. This is the body of a `WorkerThread`."""
    while task := tasks.get():
        with suppress(BaseException):  # the task has already passed its error to the thread that waits for it
            task()
        del task  # it refers to the `WorkerThread`, which could otherwise never be garbage collected


def raise_timeout_in(thread_id: int) -> None:
    """Raise `CallTimeout` in another thread, as soon as it next executes Python code.

    A timed-out busy loop cannot simply be left running, since it would compete with training for the GIL from then on.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(CallTimeout))


@contextmanager
def _interruptible_by_signal() -> Iterator[None]:
    """Let the wake-up signal break into a blocking sleep or read, so that a pending `CallTimeout` is raised.

    This has an effect only on the main thread, since Python runs signal handlers nowhere else.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # The handler needs no body: the pending `CallTimeout` is raised as soon as it is entered.
    previous_handler = signal.signal(_WAKE_UP_SIGNAL, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(_WAKE_UP_SIGNAL, previous_handler)


def _interrupt_sqlite_queries(thread_id: int) -> None:
    """Abort any SQLite query that a thread is running. Models write endless ones, and no exception can reach into them.

    The connection is looked for in the thread's current frame: among its locals, and among the globals and the
    attributes of `self` that its code names.
    """
    frame = sys._current_frames()[thread_id]
    names = frame.f_code.co_names
    candidates = list(frame.f_locals.values())
    candidates += [frame.f_globals.get(name) for name in names]
    instance = frame.f_locals.get("self")
    if hasattr(instance, "__dict__"):
        attributes = vars(instance)
        candidates += [attributes.get(name) for name in names]

    for candidate in candidates:
        connection = candidate.connection if isinstance(candidate, sqlite3.Cursor) else candidate
        if isinstance(connection, sqlite3.Connection):
            with suppress(sqlite3.ProgrammingError):  # the connection is closed
                connection.interrupt()
