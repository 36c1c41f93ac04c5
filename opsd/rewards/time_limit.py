"""A time limit for a user's function, which stays on the main thread so that it can use signals."""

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
    """The interruption of an overdue call. It is not an `Exception`, so that a retry loop does not swallow it."""


class TimeLimit:
    """A limit on the wall time of a call, enforced by a watchdog process. With `seconds=None` there is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._watchdog: HelperProcess | None = None

    def run(self, task: Callable[[], T], origin: str, timeout_message: str) -> T:
        """Call `task` and return its result, or raise a `UserError` with `timeout_message` if it takes too long.

        If the task cannot be interrupted, the watchdog prints the message after `origin`, the place of the row, and
        kills this process.
        """
        if self.seconds is None:
            return task()
        if not (self._watchdog and self._watchdog.is_running):
            self._watchdog = HelperProcess("watchdog.py")
        deadline = time.monotonic() + self.seconds
        is_running = True

        def interrupt(*_: object) -> None:
            """Handle the watchdog's signal by raising inside the task, unless the signal is early or late."""
            if is_running and time.monotonic() >= deadline:
                raise _Expired

        if threading.current_thread() is threading.main_thread():
            signal.signal(INTERRUPT, interrupt)
        self._watchdog.send([self.seconds, as_plain_text(f"error: {origin}: {timeout_message}")])
        try:
            result = task()
        except _Expired:
            raise UserError(timeout_message) from None
        finally:
            is_running = False
            self._watchdog.send(None)
        if time.monotonic() >= deadline:  # the task caught the interruption, so its result is not to be trusted
            raise UserError(timeout_message)
        return result
