"""A sandbox's input, its result, and its error."""

import signal
from dataclasses import dataclass, field

from opsd.errors import UserError

# A scheduler sends these to every process of a job, to ask it to stop after the step that it is in.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class SandboxError(UserError):
    """The error for a failure of the sandbox itself, which implies nothing about the program."""


@dataclass(frozen=True)
class Program:
    """A Python program to run in a sandbox, with its input and its time limits.

    Attributes:
        source: The program's code.
        cpu_seconds: The CPU time that each of its processes may use.
        stdin: The text of its standard input.
        files: The text of each file that the scratch folder starts with, by name.
        sleep_seconds: How long it may wait with none of its processes running. None means `2 * cpu_seconds + 1`.
    """

    source: str
    cpu_seconds: int
    stdin: str = ""
    files: dict[str, str] = field(default_factory=dict)
    sleep_seconds: int | None = None


@dataclass(frozen=True)
class Outcome:
    """The result of running a program in a sandbox.

    Attributes:
        status: The exit status, or the negative number of the signal that ended the program.
        timed_out: Whether the program was ended for exceeding a time limit.
        stdout: What it wrote to standard output.
        stderr: What it wrote to standard error.
    """

    status: int
    timed_out: bool
    stdout: str
    stderr: str
