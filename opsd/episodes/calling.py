"""Background calls of the user's tools and environments, each on a suitable thread and within a timeout."""

import inspect
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from opsd.episodes.event_loop import EventLoop
from opsd.episodes.jobs import CallTimeout, Job, WorkerThread
from opsd.episodes.main_thread import is_on_wrong_thread

log = logging.getLogger(__name__)

T = TypeVar("T")


class CallerClosed(BaseException):
    """Raised in background work to end it, once its `Caller` is closed and nobody will ask for the result."""


class CallThread(Enum):
    """The thread on which a synchronous function of the user's runs."""

    MAIN = auto()
    OWNER = auto()  # the thread that created the environment's instance
    SPARE = auto()  # a thread that nothing is tied to, and that is replaced if a call hangs


@dataclass(frozen=True)
class UserCall:
    """One call of the user's code, with its arguments bound."""

    label: str  # names the code in messages, such as "the tool search"
    function: Callable[[], Any]
    thread: CallThread  # ignored for an async function, which runs on the event loop
    timeout: float | None  # in seconds


class PendingWork(Generic[T]):
    """A handle on background work, some of whose calls may have to run on the main thread.

    The main thread runs those calls while it waits in `result`.

    Attributes:
        future: Done once the main thread should call `result`, because the work has either finished or needs that
            thread. It never raises.
    """

    def __init__(self) -> None:
        self.future: Future[Any] = Future()
        self._outcome: Future[T] = Future()
        self._main_thread_jobs: SimpleQueue[Job | None] = SimpleQueue()  # None marks the end of the work
        self._main_thread_is_waiting = threading.Event()

    @classmethod
    def completed(cls, value: T) -> "PendingWork[T]":
        """Return work that has already finished, with `value` as its result."""
        pending = cls()
        pending.run(lambda: value)
        return pending

    @property
    def is_done(self) -> bool:
        """Whether the work has returned or raised."""
        return self._outcome.done()

    def result(self) -> T:
        """Wait for the work and return its result, meanwhile running those of its calls that need the main thread.

        Whatever the work raised is raised here. For a broken environment that is a `UserError` with its name and the
        data row.
        """
        self._main_thread_is_waiting.set()
        while not self.is_done:
            job = self._main_thread_jobs.get()
            if job is None:
                break
            job.run()
        return self._outcome.result()

    def run(self, work: Callable[[], T]) -> None:
        """Run `work` on this thread, store its result or its error, and wake whoever waits for it."""
        try:
            self._outcome.set_result(work())
        except BaseException as error:  # `result` raises it
            self._outcome.set_exception(error)
        self._main_thread_jobs.put(None)
        self._notify_main_thread()

    def wait_for_main_thread(self) -> None:
        """Ask the main thread to call `result`, and block until it does or until the work is abandoned."""
        self._notify_main_thread()
        self._main_thread_is_waiting.wait()

    def submit_to_main_thread(self, job: Job) -> None:
        """Queue a job for the main thread to run while it waits in `result`."""
        self._main_thread_jobs.put(job)

    def abandon(self) -> None:
        """Unblock work that waits for the main thread, which will never ask for its result."""
        self._main_thread_is_waiting.set()

    def _notify_main_thread(self) -> None:
        """Complete `future` if it is not done yet, which signals the engine to call `result`."""
        if not self.future.done():
            self.future.set_result(None)


class CallPool:
    """The state that all `Caller`s of a run share.

    Attributes:
        concurrency_limit: Entered for each call, to enforce `rollout.max_concurrent_calls`.
        loop: The event loop of all async calls.
        gpu: The index of this rank's GPU, or -1 without one, for which `torch.cuda.set_device` does nothing.
        main_thread_labels: The labels of calls that have failed on another thread, and go straight to the main thread.
    """

    def __init__(self, max_concurrent_calls: int | None) -> None:
        self.concurrency_limit: AbstractContextManager[Any] = nullcontext()
        if max_concurrent_calls:
            self.concurrency_limit = threading.Semaphore(max_concurrent_calls)
        self.loop = EventLoop()
        self.gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        self.main_thread_labels: set[str] = set()


class Caller:
    """The threads that call the user's code for one episode at a time.

    A supervisor thread runs opsd's side of the work and enforces the timeouts, while other threads run the user's code.
    """

    def __init__(self, pool: CallPool) -> None:
        self._pool = pool
        self._supervisor = WorkerThread("opsd-episode")
        self._owner_thread = WorkerThread("opsd-environment")
        self._spare_thread = WorkerThread("opsd-tool")
        self._last_owner_job: Job | None = None
        self._pending: PendingWork[Any] = PendingWork.completed(None)
        self._is_closed = False
        self._has_timed_out = False

    @property
    def is_reusable(self) -> bool:
        """Whether another episode may use this caller: its work is done, and none of its calls has timed out.

        A call that was interrupted may still be running, or may have left its environment in a bad state.
        """
        return self._pending.is_done and not self._has_timed_out

    def start(self, work: Callable[[], T]) -> PendingWork[T]:
        """Start `work` on the supervisor thread, and return at once. The previous work must be done.

        The work may use `call` and `run_concurrently`.
        """
        pending: PendingWork[T] = PendingWork()
        self._pending = pending
        self._supervisor.submit(partial(pending.run, work))
        return pending

    def call(self, call: UserCall) -> Any:
        """Run a function of the user's, synchronous or async, and block until it returns its value.

        Raises whatever the function raises, or `CallTimeout` if it exceeds its timeout.
        """
        try:
            if is_async(call.function):
                with self._pool.concurrency_limit:
                    self._raise_if_closed()
                    return self._pool.loop.run(call.function, call.timeout)
            return self._call_with_thread_fallback(call).result()
        except CallTimeout:
            self._has_timed_out = True
            raise

    def run_concurrently(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run tasks at the same time, and return their results in order. The tasks may make only async calls.

        The first task runs on this thread, and each of the others on a new one.
        """
        handles: list[PendingWork[T]] = [PendingWork() for _ in tasks]
        for pending, task in zip(handles[1:], tasks[1:], strict=True):
            threading.Thread(target=pending.run, args=(task,), name="opsd-episode", daemon=True).start()
        handles[0].run(tasks[0])
        return [pending.result() for pending in handles]

    def close(self) -> None:
        """Prevent any further call, and let each thread exit once it is idle. This does not wait for them."""
        self._is_closed = True
        self._pending.abandon()
        for worker in (self._supervisor, self._owner_thread, self._spare_thread):
            worker.close()

    def _raise_if_closed(self) -> None:
        """Raise `CallerClosed` if `close` has been called, which ends the background work."""
        if self._is_closed:
            raise CallerClosed

    def _call_with_thread_fallback(self, call: UserCall) -> Future[Any]:
        """Run a synchronous call on its preferred thread, and retry elsewhere if it fails with a wrong-thread error.

        If the retry on the main thread works, this warns once, and later calls with that label go there directly.
        Returns the finished future of the last attempt.
        """
        if call.thread is CallThread.MAIN or call.label in self._pool.main_thread_labels:
            return self._call_on(CallThread.MAIN, call)

        # If an earlier call still hangs on the environment's thread, the spare thread is tried first.
        owner_is_busy = self._last_owner_job is not None and not self._last_owner_job.outcome.done()
        is_diverted = call.thread is CallThread.OWNER and owner_is_busy
        outcome = self._call_on(CallThread.SPARE if is_diverted else call.thread, call)
        if not is_on_wrong_thread(outcome):
            return outcome
        if is_diverted:
            return self._call_on(CallThread.OWNER, call)

        outcome = self._call_on(CallThread.MAIN, call)
        if not is_on_wrong_thread(outcome) and call.label not in self._pool.main_thread_labels:
            self._pool.main_thread_labels.add(call.label)
            log.warning(
                f"A call of {call.label} needed the main thread, and was repeated there. Later ones go there at "
                "once. If no call may ever start twice, set rollout.max_concurrent_calls to 1."
            )
        return outcome

    def _call_on(self, thread: CallThread, call: UserCall) -> Future[Any]:
        """Run a synchronous call on `thread`, within the concurrency limit, and return its finished future.

        Raises `CallTimeout` if the call exceeds its timeout.
        """
        if thread is CallThread.MAIN:
            # Wait before entering the limit, or calls that cannot run yet would use it all up.
            self._pending.wait_for_main_thread()
        job = Job(partial(_call_with_gpu, self._pool.gpu, call.function))
        with self._pool.concurrency_limit:
            self._raise_if_closed()
            self._start_job(job, thread, call.timeout)
            start_time = time.monotonic()
            if not job.wait(call.timeout):
                self._handle_hung_job(job, call, thread)
                raise CallTimeout
            if job.outcome.exception() or not inspect.isawaitable(job.outcome.result()):
                return job.outcome

            # The function has returned a coroutine, as a lambda or a decorator around an async function does.
            seconds_left = call.timeout
            if call.timeout:
                seconds_left = max(0, call.timeout - (time.monotonic() - start_time))
            awaited: Future[Any] = Future()
            awaited.set_result(self._pool.loop.run(job.outcome.result, seconds_left))
            return awaited

    def _start_job(self, job: Job, thread: CallThread, timeout: float | None) -> None:
        """Submit a job to `thread`, and block until it has started.

        Raises `CallTimeout` if the environment's thread is still busy with an earlier job after `timeout` seconds.
        """
        if thread is CallThread.OWNER:
            if self._last_owner_job and not self._last_owner_job.wait(timeout):
                raise CallTimeout
            self._last_owner_job = job
            self._owner_thread.submit(job.run)
        elif thread is CallThread.SPARE:
            self._spare_thread.submit(job.run)
        else:
            self._pending.submit_to_main_thread(job)
        # If the run is stopped, the main thread may never pick up the job.
        while not job.started.wait(timeout=1):
            self._raise_if_closed()

    def _handle_hung_job(self, job: Job, call: UserCall, thread: CallThread) -> None:
        """Deal with a timed-out job that ignored its interruption: replace a spare thread, or warn for the main one."""
        if job.outcome.done():
            return
        if thread is CallThread.SPARE:
            self._spare_thread.close()
            self._spare_thread = WorkerThread("opsd-tool")
        elif thread is CallThread.MAIN:
            log.warning(f"A call of {call.label} is overdue and cannot be interrupted, so the run waits for it.")


def _call_with_gpu(gpu: int, function: Callable[[], T]) -> T:
    """Call a function with this rank's GPU as the current device. On a new thread, "cuda" would mean GPU 0."""
    torch.cuda.set_device(gpu)
    return function()


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether a function, a partial or a callable instance is declared with `async def`."""
    if isinstance(function, partial):
        return is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
