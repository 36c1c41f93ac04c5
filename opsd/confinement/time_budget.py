"""A time budget for programs that the kernel's CPU limit would miss: those that sleep or start many processes."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from opsd.confinement.program import Program

_POLL_SECONDS = 0.2
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# The fields of /proc/PID/stat, counted from the state, with the CPU time of a process and of its exited children.
_CPU_TIMES = slice(11, 15)


class TimeBudget:
    """A budget for the total CPU time and the sleeping time of a program's process group, checked by polling.

    Time that the processes spend waiting for a busy CPU counts as neither.
    """

    def __init__(self, group: int, program: Program) -> None:
        self._group = group
        self._max_cpu_seconds = 2 * program.cpu_seconds + 1
        self._sleep_seconds_left: float = program.sleep_seconds or self._max_cpu_seconds
        self._next_poll = time.monotonic() + _POLL_SECONDS

    def seconds_to_next_poll(self) -> float:
        """Return how long it is until `is_spent` next inspects the processes, or 0 if that is due."""
        return max(0.0, self._next_poll - time.monotonic())

    def is_spent(self) -> bool:
        """Return whether the program has used too much CPU time, or has slept for too long.

        Call it repeatedly. It inspects the processes only once a polling interval, and returns False in between. An
        interval counts as sleep if no thread is runnable at its end.
        """
        if self.seconds_to_next_poll() > 0:
            return False
        self._next_poll = time.monotonic() + _POLL_SECONDS

        cpu_ticks = 0
        is_running = False
        for folder in self._process_folders():
            with suppress(OSError):  # the process has just exited
                cpu_ticks += sum(int(ticks) for ticks in _stat_fields(folder)[_CPU_TIMES])
                if not is_running:
                    thread_folders = (folder / "task").iterdir()
                    is_running = any(_stat_fields(thread)[0] == b"R" for thread in thread_folders)

        if not is_running:
            self._sleep_seconds_left -= _POLL_SECONDS
        return self._sleep_seconds_left <= 0 or cpu_ticks > self._max_cpu_seconds * _TICKS_PER_SECOND

    def _process_folders(self) -> Iterator[Path]:
        """Yield the /proc folder of each process in the program's process group."""
        for folder in Path("/proc").iterdir():
            with suppress(OSError):
                if folder.name.isdigit() and os.getpgid(int(folder.name)) == self._group:
                    yield folder


def _stat_fields(folder: Path) -> list[bytes]:
    """Return the fields of a process's or a thread's `stat` file, starting with its state."""
    # The fields follow the name, which is in parentheses and may itself contain spaces and parentheses.
    _, _, fields = (folder / "stat").read_bytes().rpartition(b")")
    return fields.split()
