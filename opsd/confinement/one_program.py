"""The public way to run a program for a user's tool, confined as the programs of the `code` check are."""

import os
from functools import cache

from opsd.confinement.program import Outcome, Program, SandboxError
from opsd.confinement.sandbox import Sandbox
from opsd.errors import UserError


def run_python(source: str, *, stdin: str = "", cpu_seconds: int = 5) -> Outcome:
    """Run Python source in a fresh, confined interpreter, and return its output and exit status.

    Use it in a tool that runs code which a model has written. The program starts in an empty scratch folder, which is
    the only folder that it can write to, and which is emptied afterwards. It can import the standard library and
    installed packages, except those installed in editable mode. It cannot read your project's files, use the network,
    or see your environment variables other than `LD_LIBRARY_PATH`. Each of its processes is limited to 4 GiB of
    address space, and each file that it writes to 64 MiB.

    A program that fails or runs out of time does not raise here: the result reports it. Several threads may call this
    function at once.

    Args:
        source: The program.
        stdin: The text that the program reads from standard input.
        cpu_seconds: The program's limit of CPU time, in whole seconds. It is also stopped once it has spent about
            `2 * cpu_seconds + 1` seconds asleep or waiting.

    Returns:
        An object with four attributes. `stdout` and `stderr` are what the program printed, as text. `status` is its
        exit status, or the negative number of the signal that ended it. `timed_out` is whether it ran out of time.

    Raises:
        UserError: If an argument is invalid, or if this machine cannot confine programs, in which case nothing is run.
            Confinement needs Linux 5.13 or later, with Landlock and seccomp enabled.

    Example::

        import opsd

        outcome = opsd.run_python("print(int(input()) * 2)", stdin="21")
        assert outcome.status == 0
        assert outcome.stdout.strip() == "42"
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
def _sandbox(pid: int) -> Sandbox:
    """Return the one sandbox of a process. `pid` keys the cache, so that a fork gets a new sandbox.

    It is reused because starting a supervisor takes longer than running a short program.
    """
    return Sandbox()
