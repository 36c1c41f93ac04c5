"""Handling of requests to stop: a scheduler's SIGTERM, Ctrl-C, or the death of the launcher."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stopped(BaseException):
    """The exception that ends a job on a signal. It is not an `Exception`, so that no library swallows it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


class StopRequest:
    """A record of the signal that has asked the job to stop, if any.

    Normally the signal is only noted, and the trainer acts on it between steps. Inside `interrupting`, where the work
    can be thrown away, it raises `Stopped` at once.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._may_interrupt = False
        self._is_deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the stop signals during the block, and restore the previous handlers afterwards."""
        # Python lets only the main thread set signal handlers.
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _STOP_SIGNALS if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Let a stop signal raise `Stopped` anywhere in the block, which must change no weight and write no file."""
        try:
            self._may_interrupt = True
            if self.signal is not None:
                raise Stopped(self.signal)
            yield
        finally:
            self._may_interrupt = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Postpone an interruption until the block ends.

        Use it inside `interrupting`, around collective calls, which must not be left half made.
        """
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        self._raise_if_interruptible()

    def end_interrupting(self) -> None:
        """End the effect of `interrupting` before its block does, so that later signals are only noted."""
        self._may_interrupt = False

    def _raise_if_interruptible(self) -> None:
        """Raise `Stopped` if a signal has arrived and the current work may be interrupted."""
        if self.signal is not None and self._may_interrupt and not self._is_deferred:
            self._may_interrupt = False
            raise Stopped(self.signal)

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        """Note the first stop signal, and interrupt the current work if that is allowed."""
        # A second Ctrl-C exits at once. A second SIGTERM must not, since Slurm sends every rank two.
        if number == self.signal == signal.SIGINT:
            os._exit(128 + number)
        self.signal = self.signal or number
        self._raise_if_interruptible()


def has_launcher(environment: Mapping[str, str]) -> bool:
    """Return whether the environment variables show that `accelerate launch` or `torchrun` started this process."""
    return "ACCELERATE_MIXED_PRECISION" in environment or "TORCHELASTIC_RUN_ID" in environment


def stop_with_launcher() -> None:
    """Start a thread that sends this process SIGTERM when its parent, the launcher, dies.

    A killed launcher would otherwise leave its ranks running, and they would keep the run folder locked.
    """
    launcher_pid = os.getppid()

    def wait_for_launcher_exit() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_launcher_exit, daemon=True).start()
