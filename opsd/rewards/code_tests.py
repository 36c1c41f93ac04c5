"""The `code` reward: runs a reply's Python program on the row's tests in a sandbox, and says why it failed."""

import json
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, JsonValue, ValidationError, model_validator

from opsd.confinement import Outcome, Program, Sandbox, SandboxError
from opsd.errors import UserError
from opsd.rewards.custom import Score
from opsd.types import Example

_BLOCK = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)```", re.DOTALL | re.MULTILINE)
_WORKER = Path(__file__).with_name("code_worker.py")
_DEFAULT_SECONDS = 6
_AT_ONCE = 8  # programs
_QUOTED = 300  # characters of an input or an output, in feedback


class Case(NamedTuple):
    given: Any  # the standard input, or the function's arguments
    expected: Any


class Tests(BaseModel):
    """With LiveCodeBench's cases, as SDPO keeps them. A function's arguments are a line of JSON each."""

    inputs: list[str] = Field(min_length=1)
    outputs: list[str]
    fn_name: str | None = None
    time_limit: float | None = Field(default=None, gt=0, le=3600)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if len(self.inputs) != len(self.outputs):
            raise ValueError(f"it has {len(self.inputs)} inputs and {len(self.outputs)} outputs")
        self.cases()
        return self

    def cases(self) -> list[Case]:
        """The shortest first, since feedback quotes the first that fails."""
        pairs = sorted(zip(self.inputs, self.outputs, strict=True), key=lambda pair: len(pair[0]))
        if not self.fn_name:
            return [Case(*pair) for pair in pairs]
        return [Case([*map(json.loads, filter(str.strip, given.split("\n")))], json.loads(out)) for given, out in pairs]


def tests_of(example: Example) -> Tests:
    if (given := example.fields.get("tests")) is None:
        raise UserError("the row needs `tests`, to be scored by code")
    try:
        return Tests.model_validate_json(given) if isinstance(given, str) else Tests.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        raise UserError(f"`tests` should hold `inputs` and `outputs`, as lists of text ({cause})") from None


class CodeChecker:
    def __init__(self, already_sandboxed: bool) -> None:
        """Raise unless a right program passes, so that a machine that cannot confine programs stops a run at once."""
        self._sandbox = Sandbox(confined=not already_sandboxed)
        self._worker = _WORKER.read_text()
        trial = Tests(inputs=["21"], outputs=["42"], time_limit=60)
        try:
            problem = self._failure("print(2 * int(input()))", trial.cases()[0], trial)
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

    def run_tests(self, replies: Sequence[str], tests: Tests) -> list[Score]:
        """Score each reply's program. That is its longest code block, since a shorter one is often an example."""
        programs = [max(_BLOCK.findall(reply), key=len, default="") for reply in replies]
        cases = tests.cases()

        def score(program: str) -> Score:
            if not program.strip():
                return Score(0.0, "The reply has no program. Put it in a block between ```python and ```.")
            failure = next(filter(None, (self._failure(program, case, tests) for case in cases)), "")
            return Score(float(not failure), failure)

        distinct = list(dict.fromkeys(programs))
        with ThreadPoolExecutor(min(_AT_ONCE, len(os.sched_getaffinity(0)))) as pool:
            scores = dict(zip(distinct, pool.map(score, distinct), strict=True))
        return [scores[program] for program in programs]

    def _failure(self, program: str, case: Case, tests: Tests) -> str:
        """Return why the program fails a test, or nothing if it passes."""
        seconds = math.ceil(tests.time_limit or _DEFAULT_SECONDS)
        outcome = self._run(program, tests.fn_name, case.given, seconds)
        output = outcome.stdout
        if outcome.timed_out:
            problem = f"The program ran for more than {seconds} seconds."
        elif outcome.status:
            complaint = outcome.stderr.strip()[-_QUOTED:] or f"exit status {outcome.status}"
            problem = f"The program failed: {complaint}"
        elif _same_value(output, case.expected) if tests.fn_name else output.split() == case.expected.split():
            return ""
        else:
            expected = json.dumps(case.expected) if tests.fn_name else case.expected
            problem = f"The program gave\n{_quoted(output)}\nand should have given\n{_quoted(expected)}"
        given = ", ".join(map(json.dumps, case.given)) if tests.fn_name else case.given
        return f"{problem}\nIts input was\n{_quoted(given)}"

    def _run(self, program: str, function: str | None, given: Any, seconds: int) -> Outcome:
        """Run a program on one input. The expected output never leaves this process."""
        job = {"program": program, "function": function, "given": given if function else None}
        stdin = "" if function else given
        return self._sandbox.run(Program(self._worker, seconds, stdin, files={"job.json": json.dumps(job)}))


def _same_value(output: str, expected: JsonValue) -> bool:
    with suppress(ValueError):  # a program that left early has written nothing
        return bool(json.loads(output) == expected)
    return False


def _quoted(text: str) -> str:
    text = text.strip()
    return (text or "(nothing)") if len(text) <= _QUOTED else f"{text[:_QUOTED]} …"
