"""Running replies' programs against a row's tests in a sandbox, with feedback on why each one failed.

A program that reads standard input runs directly. One whose functions are tested runs under an examiner, a separate
process that holds the tests. See `sandboxed/`.
"""

import base64
import os
import pickle
import re
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opsd.confinement import Outcome, Program, Sandbox, SandboxError
from opsd.errors import UserError
from opsd.rewards.code.bundle import examiner_source, main_source
from opsd.rewards.code.imports import imports_for
from opsd.rewards.code.outputs import same_output
from opsd.rewards.code.replies import find_program
from opsd.rewards.code.sandboxed.quoting import QUOTED_CHARACTERS, quoted
from opsd.rewards.code.sandboxed.remote import BriefRepr
from opsd.rewards.code.suites import CallTest, Judge, ScriptTest, StdinTest, Suite
from opsd.rewards.custom import Score

_PROGRAMS_AT_ONCE = 8
# Call tests share a process up to these limits, so a row's large tests are sent only to a program that gets that far.
_BATCH_CALLS = 50
_BATCH_BYTES = 1_000_000
_SCRIPT_TIME_FACTOR = 10  # a script's time in all, as a multiple of that for one call
_MAX_FEEDBACK_CHARACTERS = 5 * QUOTED_CHARACTERS
_JOB_FILE = "job"
_NO_PROGRAM = "The reply has no program. Put it in a block between ```python and ```."


class CodeChecker:
    """A checker that runs the programs in replies against a row's tests, each in a sandbox."""

    def __init__(self, already_sandboxed: bool) -> None:
        """Start the sandbox, and raise a `UserError` unless a known correct program passes in it.

        The trial makes a machine that cannot confine programs stop a run at its start. With `already_sandboxed`,
        programs keep their resource limits but are not confined.
        """
        self._sandbox = Sandbox(confined=not already_sandboxed)
        trial = Suite(Judge(seconds=60), call_tests=(CallTest([21], {}, [42], size=0),), function="double")
        try:
            problem = self._first_failure("def double(number): return 2 * number", trial)
        except SandboxError as error:
            problem = str(error)
        if problem and already_sandboxed:
            raise UserError(f"The code grader cannot run programs here: {problem}")
        if problem:
            raise UserError(
                f"The code grader cannot confine programs here: {problem}\n"
                "It needs Linux 5.13 or later, with Landlock and seccomp enabled. If this job already runs in a "
                "sandbox where the model's programs can do no harm, set reward.already_sandboxed to true."
            )

    def run_tests(self, replies: Sequence[str], suite: Suite) -> list[Score]:
        """Score each reply 1 if its program passes every test, and otherwise 0 with the first failure as feedback.

        Programs run in parallel, and identical ones run only once.
        """
        programs = [find_program(reply, suite) for reply in replies]
        distinct_programs = list(dict.fromkeys(program for program in programs if program))
        thread_count = min(_PROGRAMS_AT_ONCE, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(thread_count) as pool:
            failures = pool.map(lambda program: self._first_failure(program, suite), distinct_programs)
            failure_by_program = dict(zip(distinct_programs, failures, strict=True))
        failure_by_program[""] = _NO_PROGRAM

        scores = []
        for program in programs:
            failure = failure_by_program[program]
            scores.append(Score(float(not failure), feedback=failure))
        return scores

    def _first_failure(self, program: str, suite: Suite) -> str:
        """Run tests until one fails, and return its feedback. Return an empty string if the program passes them all."""
        for failure in self._run_lazily(program, suite):
            if failure:
                return failure
        return ""

    def _run_lazily(self, program: str, suite: Suite) -> Iterator[str]:
        """Run the suite's tests on demand, yielding the feedback of each test or batch of calls, or "" for a pass."""
        for stdin_test in suite.stdin_tests:
            yield self._run_on_stdin(program, stdin_test, suite)
        for batch in _batches(suite.call_tests):
            yield self._run_calls(program, batch, suite)
        for script in suite.script_tests:
            yield self._run_script(program, script, suite)

    def _run_on_stdin(self, program: str, test: StdinTest, suite: Suite) -> str:
        """Run a program on one input, and return why it failed, or an empty string if its output is right.

        The expected output never enters the sandbox.
        """
        source = main_source(*_loading_arguments(program, suite))
        outcome = self._sandbox.run(Program(source, suite.judge.seconds, test.stdin))
        if outcome.timed_out or outcome.status < 0:
            problem = _termination_feedback(outcome, suite.judge)
        elif outcome.status:
            complaint = outcome.stderr.strip().rpartition("\n")[2] or f"exit status {outcome.status}"
            problem = f"The program failed: {quoted(complaint)}"
        elif same_output(outcome.stdout, test.stdout, suite.judge):
            return ""
        else:
            problem = f"The program gave\n{quoted(outcome.stdout)}\nand should have given\n{quoted(test.stdout)}"
        return f"{problem}\nIts input was\n{quoted(test.stdin)}"

    def _run_calls(self, program: str, batch: list[CallTest], suite: Suite) -> str:
        """Test a program's function on a batch of calls, and return why it failed, or an empty string if it passed."""
        calls = [(test.arguments, test.keywords, test.accepted) for test in batch]
        tests = {"name": suite.function, "calls": calls, "tolerant": suite.judge.tolerant}
        time_factor = len(batch) + 1  # loading the program has a time limit of its own
        outcome = self._examine(_loading_arguments(program, suite), "calls", tests, suite.judge, time_factor)
        problem = _examiner_feedback(outcome, suite.judge)

        # The examiner prints a line as it starts each call, so the last one started is the one that failed.
        started_tests = batch[: outcome.stdout.count("\n")]
        if problem and started_tests:
            return f"{problem}\nIts input was\n{_format_arguments(started_tests[-1])}"
        return problem

    def _run_script(self, program: str, script: ScriptTest, suite: Suite) -> str:
        """Test a program with a script of assertions, and return why it failed, or an empty string if it passed."""
        tests = {
            "script": script.source,
            "context": suite.context,
            "program_names": list(script.program_names),
            "shared_classes": list(script.shared_classes),
        }
        loading = _loading_arguments(program, suite, _shared_code(program, script))
        outcome = self._examine(loading, "script", tests, suite.judge, _SCRIPT_TIME_FACTOR)
        return _examiner_feedback(outcome, suite.judge)

    def _examine(self, loading: tuple[Any, ...], kind: str, tests: Any, judge: Judge, time_factor: int) -> Outcome:
        """Run an examiner in the sandbox, which loads the program in a second process and tests it from outside.

        Args:
            loading: The program and how to load it, from `_loading_arguments`.
            kind: `"calls"` or `"script"`.
            tests: The keyword arguments of the examiner's method for that kind.
            judge: The rules, which give the time limit of one test.
            time_factor: The examiner's total CPU time, as a multiple of that limit.
        """
        job = {"program": loading, "seconds": judge.seconds, "kind": kind, "tests": tests}
        examiner = Program(
            examiner_source(_JOB_FILE),
            cpu_seconds=time_factor * judge.seconds,
            files={_JOB_FILE: base64.b64encode(pickle.dumps(job)).decode()},
            sleep_seconds=2 * judge.seconds + 1,
        )
        return self._sandbox.run(examiner)


def _loading_arguments(program: str, suite: Suite, shared_code: str = "") -> tuple[Any, ...]:
    """Return (program, imports, context, recursion limit), as `run_as_main` and `ProgramHost.load` take them."""
    context = "\n".join([suite.context, shared_code])
    imports = {}
    if suite.judge.supplies_imports:
        imports = imports_for(_words(f"{context}\n{program}"))
    return program, imports, context, suite.judge.recursion_limit


def _shared_code(program: str, script: ScriptTest) -> str:
    """Return the code of a test script that the program needs too: its data classes, and the imports in use.

    An import is included if it is a `*` import, or if the program or one of those classes mentions its name.
    """
    classes = [code for name, code in script.shared_code if name in script.shared_classes]
    needed_names = {"*", *_words("\n".join([program, *classes]))}
    return "\n".join(code for name, code in script.shared_code if name in needed_names)


def _words(source: str) -> set[str]:
    """Return the words in a source text, which include all of the names that it could use."""
    return set(re.findall(r"\w+", source))


def _batches(tests: Sequence[CallTest]) -> Iterator[list[CallTest]]:
    """Group consecutive call tests into batches that stay within `_BATCH_CALLS` and `_BATCH_BYTES`."""
    batch: list[CallTest] = []
    size = 0
    for test in tests:
        if batch and (len(batch) == _BATCH_CALLS or size + test.size > _BATCH_BYTES):
            yield batch
            batch = []
            size = 0
        batch.append(test)
        size += test.size
    if batch:
        yield batch


def _examiner_feedback(outcome: Outcome, judge: Judge) -> str:
    """Return the feedback from an examiner's run: why the program failed, or an empty string if it passed."""
    if outcome.timed_out or outcome.status < 0:
        return _termination_feedback(outcome, judge)
    if outcome.status:
        return outcome.stderr[:_MAX_FEEDBACK_CHARACTERS].strip() or "The program did not pass a test."
    return ""


def _termination_feedback(outcome: Outcome, judge: Judge) -> str:
    """Return the feedback for a program that ran out of time or was killed by a signal."""
    if outcome.timed_out:
        return f"The program ran for more than {judge.seconds} seconds."
    return f"The program was ended by a signal: {signal.strsignal(-outcome.status)}."


def _format_arguments(test: CallTest) -> str:
    """Format a test's arguments as they would stand in a call, shortened for feedback."""
    brief_repr = BriefRepr().repr
    arguments = [brief_repr(argument) for argument in test.arguments]
    arguments += [f"{name}={brief_repr(value)}" for name, value in test.keywords.items()]
    return quoted(", ".join(arguments))
