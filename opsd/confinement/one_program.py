"""Runs a program for a user's tool, confined as the `code` grader's programs are."""

import os
from functools import cache

from opsd.confinement.program import Outcome, Program, SandboxError
from opsd.confinement.sandbox import Sandbox
from opsd.errors import UserError


def run_python(source: str, *, stdin: str = "", cpu_seconds: int = 5) -> Outcome:
    """Run Python source in a fresh, confined interpreter, and return its `stdout`, `stderr`, `status` and `timed_out`.

    Threads may call it at once. A machine that cannot confine programs raises a `UserError`, and runs nothing.
    """
    if not isinstance(source, str) or not isinstance(stdin, str):
        raise UserError("the program and its input should be text")
    if not isinstance(cpu_seconds, int) or cpu_seconds < 1:
        raise UserError(f"cpu_seconds should be a whole number of 1 or more, and is {cpu_seconds!r}")
    try:
        return _sandbox(os.getpid()).run(Program(source, cpu_seconds, stdin))
    except SandboxError as error:
        raise SandboxError(
            f"opsd.run_python cannot confine programs here: {error}\n"
            "It needs Linux 5.13 or later, with Landlock and seccomp enabled."
        ) from None


@cache
def _sandbox(process: int) -> Sandbox:
    """Return the process's sandbox. It is kept, since starting a supervisor takes longer than a short program."""
    return Sandbox()
