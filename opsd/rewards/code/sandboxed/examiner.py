"""The examiner, which tests a program's functions from a process where the program cannot see or change the tests.

The verdict is this process's exit status, which is 0 only if the program has passed. Standard error has the reason for
a failure. Standard output gets a line as each call starts, so that the checker knows the failing input even if this
process is killed.
"""

import base64
import os
import pickle
import signal
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

from opsd.rewards.code.sandboxed.connection import ERROR_NOTE, Connection
from opsd.rewards.code.sandboxed.loading import describe_error, lift_limits, new_module
from opsd.rewards.code.sandboxed.quoting import quoted
from opsd.rewards.code.sandboxed.remote import BriefRepr
from opsd.rewards.code.sandboxed.results import same_result

_TESTS_FILE = "tests.py"
_RECURSION_LIMIT = 50_000


def examine(job_file: str) -> NoReturn:
    """Run the tests that `job_file` in the scratch folder holds, and exit with status 0 only if the program passes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or the tests could catch it, and go on
    # The program's process is forked before the tests are read, and their file is deleted before the program runs.
    examiner = Examiner()
    with open(job_file, "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
        job = pickle.loads(base64.b64decode(file.read()))
    os.unlink(job_file)  # noqa: PTH108
    lift_limits(_RECURSION_LIMIT)
    examiner.run(**job)


class Examiner:
    """The runner of one program's tests. Creating it forks the process in which the program will run."""

    def __init__(self) -> None:
        self._script = ""
        self._progress_fd = os.dup(1)
        self._feedback_fd = os.dup(2)
        # What the program and the tests print must not be taken for progress or feedback, so it is discarded.
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, 1)
        os.dup2(null_device, 2)
        self._connection = Connection.start(self._fail)

    def run(self, program: tuple[Any, ...], seconds: int, kind: str, tests: dict[str, Any]) -> NoReturn:
        """Load the program, run its tests, and exit with status 0 if it passes and 1 if it fails.

        Args:
            program: The arguments of `ProgramHost.load`.
            seconds: The program's CPU time for loading, and for each call.
            kind: `"calls"` or `"script"`.
            tests: The keyword arguments of `_run_calls` or `_run_script`.
        """
        self._connection.limit_calls(seconds)
        try:
            self._connection.request("load", *program)
            if kind == "calls":
                self._run_calls(**tests)
            else:
                self._run_script(**tests)
        except BaseException as error:
            self._fail(_error_feedback(error), _frames_of(error))
        os._exit(0)

    def _run_calls(self, name: str, calls: list[tuple[Any, ...]], tolerant: bool) -> None:
        """Call the program's function `name` on each test, and fail the program at the first result not accepted."""
        for arguments, keywords, accepted in calls:
            function = self._connection.request("find_function", name)
            if function is None:
                self._fail(f"The program defines no function {name}.")
            os.write(self._progress_fd, b"\n")
            result = self._connection.request("call_once", function, arguments, keywords)
            if not any(same_result(result, expected, tolerant) for expected in accepted):
                self._fail(f"The program gave\n{_brief(result)}\nand should have given\n{_brief(accepted[0])}")

    def _run_script(self, script: str, context: str, program_names: list[str], shared_classes: list[str]) -> None:
        """Run a test script after its context, with `program_names` bound to the program's values or their proxies."""
        namespace = vars(new_module("__main__", {}, context))
        self._connection.share_classes(shared_classes, namespace)
        values, error_lineages = self._connection.request("export", program_names, shared_classes)
        values |= {name: self._connection.error_class(lineage) for name, lineage in error_lineages.items()}
        program_values = {name: values[name] for name in program_names if name in values}
        if not program_values:
            self._fail(f"The program does not define {' or '.join(program_names)}.")
        namespace.update(program_values)

        self._script = script
        try:
            exec(compile(script, _TESTS_FILE, "exec"), namespace)
        except SystemExit as exit_request:
            if exit_request.code:
                raise

    def _fail(self, problem: str, frames: Iterable[tuple[FrameType, int]] | None = None) -> NoReturn:
        """Write why the program has failed, and exit at once, so that no test can catch the failure.

        For a script, the feedback also quotes the statement that was running in `frames`, or in the current stack.
        """
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            lines = [problem]
            if self._script:
                lines += self._describe_failing_test(frames or _current_frames())
            os.write(self._feedback_fd, "\n".join(lines).encode(errors="replace"))
        finally:
            os._exit(1)

    def _describe_failing_test(self, frames: Iterable[tuple[FrameType, int]]) -> list[str]:
        """Return feedback lines that quote the script's running statement, and its last call of the program."""
        lines = []
        line_numbers = [number for frame, number in frames if frame.f_code.co_filename == _TESTS_FILE]
        if line_numbers:
            lines += ["The test was", quoted(_statement_at(self._script, line_numbers[-1]))]
        if self._connection.last_call:
            name, arguments = self._connection.last_call
            argument_list = ", ".join(map(_brief, arguments))
            lines += ["Its last call was", quoted(f"{name}({argument_list})")]
            for result in self._connection.last_results:
                lines += ["which gave", _brief(result)]
        return lines


def _error_feedback(error: BaseException) -> str:
    """Return the feedback for an error that ended the tests, which either the program or a test has raised."""
    if hasattr(error, ERROR_NOTE):
        return f"The program failed: {quoted(getattr(error, ERROR_NOTE))}"
    return f"The program did not pass a test: {describe_error(error)}"


def _brief(value: Any) -> str:
    """Return a short `repr` of a value, for feedback."""
    return quoted(BriefRepr().repr(value))


def _frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames of an error's traceback with their line numbers, from the outermost to the innermost."""
    import traceback

    return list(traceback.walk_tb(error.__traceback__))


def _current_frames() -> list[tuple[FrameType, int]]:
    """Return the frames of the current stack with their line numbers, from the outermost to the innermost."""
    import traceback

    return list(traceback.walk_stack(sys._getframe()))[::-1]


def _statement_at(script: str, line: int) -> str:
    """Return the text of the innermost statement that spans a line."""
    import ast

    statements = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.stmt)]
    enclosing_statements = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    innermost = enclosing_statements[-1]
    return "\n".join(script.split("\n")[innermost.lineno - 1 : innermost.end_lineno])
