"""Requests to stop: a scheduler's SIGTERM, Ctrl-C, or the death of the launcher."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stopped(BaseException):
    """Not an `Exception`, so that no library swallows it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


class StopRequest:
    """A signal is noted and acted on between steps, unless it arrives during work that can be thrown away."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._may_interrupt = self._is_deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()  # Python's rule
        earlier = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """The block must change no weight and write no file."""
        try:
            self._may_interrupt = True
            if self.signal is not None:
                raise Stopped(self.signal)
            yield
        finally:
            self._may_interrupt = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside `interrupting`, for collective calls that must not be left half made."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        self._interrupt()

    def end_interrupting(self) -> None:
        self._may_interrupt = False

    def _interrupt(self) -> None:
        if self.signal is not None and self._may_interrupt and not self._is_deferred:
            self._may_interrupt = False
            raise Stopped(self.signal)

    def _receive(self, number: int, _: FrameType | None) -> None:
        # A second Ctrl-C exits at once. A second SIGTERM must not, since Slurm sends every rank two.
        if number == self.signal == signal.SIGINT:
            os._exit(128 + number)
        self.signal = self.signal or number
        self._interrupt()


def has_launcher(environment: Mapping[str, str]) -> bool:
    return "ACCELERATE_MIXED_PRECISION" in environment or "TORCHELASTIC_RUN_ID" in environment


def stop_with_launcher() -> None:
    """A killed launcher leaves its ranks running, and they would keep the run folder from the next job."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
