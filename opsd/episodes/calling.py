"""Runs the user's code on the right thread and within its time limit, while the engine goes on."""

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
from opsd.episodes.jobs import Job, Overdue, Worker
from opsd.episodes.main_thread import is_on_wrong_thread

log = logging.getLogger(__name__)

T = TypeVar("T")


class Abandoned(BaseException):
    """Ends work whose result nobody will ask for."""


class Place(Enum):
    """The thread on which a plain function runs."""

    MAIN = auto()
    HOME = auto()  # the one that made the environment's instance
    SPARE = auto()  # any other


@dataclass(frozen=True)
class Request:
    label: str  # such as "the tool search"
    function: Callable[[], Any]
    place: Place
    seconds: float | None


class Pending(Generic[T]):
    """Work that has been started."""

    def __init__(self) -> None:
        self.future: Future[Any] = Future()  # is done once it is time to call `result`, and never raises
        self._outcome: Future[T] = Future()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._is_awaited = threading.Event()

    @classmethod
    def of(cls, value: T) -> "Pending[T]":
        pending = cls()
        pending.perform(lambda: value)
        return pending

    @property
    def is_over(self) -> bool:
        return self._outcome.done()

    def result(self) -> T:
        """Wait for the work, and run those of its calls that need the main thread.

        A broken environment raises a `UserError` here, with its name and the row.
        """
        self._is_awaited.set()
        while not self.is_over and (job := self._jobs.get()):
            job.run()
        return self._outcome.result()

    def perform(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(work())
        except BaseException as error:  # `result` raises it
            self._outcome.set_exception(error)
        self._jobs.put(None)
        self._ask_for_result()

    def wait_for_main_thread(self) -> None:
        """Return once the main thread is in `result`, or the work has been abandoned."""
        self._ask_for_result()
        self._is_awaited.wait()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def abandon(self) -> None:
        self._is_awaited.set()

    def _ask_for_result(self) -> None:
        if not self.future.done():
            self.future.set_result(None)


class CallPool:
    """What all callers of a run share."""

    def __init__(self, most_calls: int | None) -> None:
        self.slots: AbstractContextManager[Any] = threading.Semaphore(most_calls) if most_calls else nullcontext()
        self.loop = EventLoop()
        self.gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # torch's number for none
        self.moved_to_main_thread: set[str] = set()  # the labels of calls that have failed on another


class Caller:
    """Makes the calls of one episode at a time. One thread conducts the work, and others run the user's code."""

    def __init__(self, pool: CallPool) -> None:
        self._pool = pool
        self._conductor = Worker("opsd-episode")
        self._home = Worker("opsd-environment")
        self._spare = Worker("opsd-tool")
        self._last_at_home: Job | None = None
        self._pending: Pending[Any] = Pending.of(None)
        self._is_closed = False
        self._has_overrun = False

    @property
    def is_reusable(self) -> bool:
        """Whether all work has ended by itself. A call that was cut short may still run, or have left a mess."""
        return self._pending.is_over and not self._has_overrun

    def start(self, work: Callable[[], T]) -> Pending[T]:
        """Begin work that may use `call` and `together`. The work before it must be over."""
        pending: Pending[T] = Pending()
        self._pending = pending
        self._conductor.submit(partial(pending.perform, work))
        return pending

    def call(self, request: Request) -> Any:
        """Return what a function returns, awaited if need be. Raise what it raises, or `Overdue`."""
        try:
            if is_async(request.function):
                with self._pool.slots:
                    self._require_open()
                    return self._pool.loop.run(request.function, request.seconds)
            return self._call_where_it_works(request).result()
        except Overdue:
            self._has_overrun = True
            raise

    def together(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Do tasks at once, which may make async calls alone."""
        pendings: list[Pending[T]] = [Pending() for _ in tasks]
        for pending, task in zip(pendings[1:], tasks[1:], strict=True):
            threading.Thread(target=pending.perform, args=(task,), name="opsd-episode", daemon=True).start()
        pendings[0].perform(tasks[0])
        return [pending.result() for pending in pendings]

    def close(self) -> None:
        """Start no further call, and end each thread once it is idle."""
        self._is_closed = True
        self._pending.abandon()
        for worker in (self._conductor, self._home, self._spare):
            worker.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise Abandoned

    def _call_where_it_works(self, request: Request) -> Future[Any]:
        """Make a call, and repeat it elsewhere if it says that it ran on the wrong thread."""
        if request.place is Place.MAIN or request.label in self._pool.moved_to_main_thread:
            return self._attempt(request, Place.MAIN)

        home_hangs = self._last_at_home is not None and not self._last_at_home.outcome.done()
        is_displaced = request.place is Place.HOME and home_hangs
        outcome = self._attempt(request, Place.SPARE if is_displaced else request.place)
        if not is_on_wrong_thread(outcome):
            return outcome
        if is_displaced:
            return self._attempt(request, Place.HOME)

        outcome = self._attempt(request, Place.MAIN)
        if not is_on_wrong_thread(outcome) and request.label not in self._pool.moved_to_main_thread:
            self._pool.moved_to_main_thread.add(request.label)
            log.warning(
                f"A call of {request.label} needed the main thread, and was repeated there. Later ones go there at "
                "once. If no call may ever start twice, set rollout.max_concurrent_calls to 1."
            )
        return outcome

    def _attempt(self, request: Request, place: Place) -> Future[Any]:
        """Run a plain function in one of the pool's slots, and return how it ended."""
        if place is Place.MAIN:
            self._pending.wait_for_main_thread()  # first, or calls that cannot run yet would take all the slots
        job = Job(partial(_on_gpu, self._pool.gpu, request.function))
        with self._pool.slots:
            self._require_open()
            self._submit(job, place, request.seconds)
            start = time.monotonic()
            if not job.wait(request.seconds):
                self._give_up_on(job, request, place)
                raise Overdue
            if job.outcome.exception() or not inspect.isawaitable(job.outcome.result()):
                return job.outcome

            # A plain function has returned a coroutine, as a lambda or a decorator around an async one does.
            seconds_left = request.seconds and max(0, request.seconds - (time.monotonic() - start))
            awaited: Future[Any] = Future()
            awaited.set_result(self._pool.loop.run(job.outcome.result, seconds_left))
            return awaited

    def _submit(self, job: Job, place: Place, seconds: float | None) -> None:
        """Hand a job to its thread, and wait until it has started."""
        if place is Place.HOME:
            if self._last_at_home and not self._last_at_home.wait(seconds):
                raise Overdue
            self._last_at_home = job
            self._home.submit(job.run)
        elif place is Place.SPARE:
            self._spare.submit(job.run)
        else:
            self._pending.submit(job)
        while not job.started.wait(timeout=1):  # a stop can take the main thread away
            self._require_open()

    def _give_up_on(self, job: Job, request: Request, place: Place) -> None:
        if job.outcome.done():
            return
        if place is Place.SPARE:
            self._spare.close()
            self._spare = Worker("opsd-tool")
        elif place is Place.MAIN:
            log.warning(f"A call of {request.label} is overdue and cannot be interrupted, so the run waits for it.")


def _on_gpu(gpu: int, function: Callable[[], T]) -> T:
    """Call a function with the rank's GPU as the current one. On a new thread, "cuda" would mean the node's first."""
    torch.cuda.set_device(gpu)
    return function()


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether a function, a partial or a callable instance is declared with `async def`."""
    if isinstance(function, partial):
        return is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
