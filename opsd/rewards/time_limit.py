"""Bounds the time of a user's function, which stays on the main thread so that it can use signals."""

import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from opsd.errors import UserError, as_plain_text
from opsd.rewards.helper_process import HelperProcess
from opsd.rewards.watchdog import INTERRUPT

T = TypeVar("T")


class _Expired(BaseException):
    """Not an `Exception`, so that a loop of retries does not swallow it."""


class TimeLimit:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._watchdog: HelperProcess | None = None

    def run(self, task: Callable[[], T], origin: str, problem: str) -> T:
        """Raises `problem` at the limit. If the task will not be interrupted, it is printed and the process killed."""
        if self.seconds is None:
            return task()
        if not (self._watchdog and self._watchdog.is_running):
            self._watchdog = HelperProcess("watchdog.py")
        deadline, running = time.monotonic() + self.seconds, True

        def interrupt(*_: object) -> None:
            if running and time.monotonic() >= deadline:
                raise _Expired

        if threading.current_thread() is threading.main_thread():
            signal.signal(INTERRUPT, interrupt)
        self._watchdog.send([self.seconds, as_plain_text(f"error: {origin}: {problem}")])
        try:
            result = task()
        except _Expired:
            raise UserError(problem) from None
        finally:
            running = False
            self._watchdog.send(None)
        if time.monotonic() >= deadline:  # it caught the interruption, so its result is not to be trusted
            raise UserError(problem)
        return result
