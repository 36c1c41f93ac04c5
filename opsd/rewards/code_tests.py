"""The `code` reward: runs a reply's Python program on the row's tests, and says why it failed. It is no sandbox."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, JsonValue, ValidationError, model_validator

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


def run_tests(replies: Sequence[str], tests: Tests) -> list[Score]:
    """A reply's program is its longest code block, since a shorter one is often an example of its use."""
    programs, cases = [max(_BLOCK.findall(reply), key=len, default="") for reply in replies], tests.cases()

    def score(program: str) -> Score:
        if not program.strip():
            return Score(0.0, "The reply has no program. Put it in a block between ```python and ```.")
        failure = next(filter(None, (_failure(program, case, tests) for case in cases)), "")
        return Score(float(not failure), failure)

    distinct = list(dict.fromkeys(programs))
    with ThreadPoolExecutor(min(_AT_ONCE, len(os.sched_getaffinity(0)))) as pool:
        scores = dict(zip(distinct, pool.map(score, distinct), strict=True))
    return [scores[program] for program in programs]


def _failure(program: str, case: Case, tests: Tests) -> str:
    """Empty if the program passes."""
    seconds = math.ceil(tests.time_limit or _DEFAULT_SECONDS)
    given = ", ".join(map(json.dumps, case.given)) if tests.fn_name else case.given
    job = {"program": program, "function": tests.fn_name, "given": case.given, "seconds": seconds}
    status, output, complaint = _run(job, seconds)
    if status in (None, -signal.SIGXCPU):
        problem = f"The program ran for more than {seconds} seconds."
    elif status:
        problem = f"The program failed: {complaint.strip()[-_QUOTED:] or f'exit status {status}'}"
    elif _same_value(output, case.expected) if tests.fn_name else output.split() == case.expected.split():
        return ""
    else:
        expected = json.dumps(case.expected) if tests.fn_name else case.expected
        problem = f"The program gave\n{_quoted(output)}\nand should have given\n{_quoted(expected)}"
    return f"{problem}\nIts input was\n{_quoted(given)}"


def _same_value(output: str, expected: JsonValue) -> bool:
    with suppress(ValueError):  # a program that left early has written nothing
        return bool(json.loads(output) == expected)
    return False


def _run(job: dict[str, Any], seconds: int) -> tuple[int | None, str, str]:
    """The exit status, None if it had to be ended, and what it wrote to its two streams."""
    # Without the job's own variables, which hold its keys.
    environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
    environment["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    with TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("input", "output", "errors")]
        paths[0].write_bytes(b"" if job["function"] else job["given"].encode(errors="replace"))
        Path(folder, "job").write_text(json.dumps(job if job["function"] else job | {"given": None}))
        Path(folder, "work").mkdir()
        with paths[0].open("rb") as stdin, paths[1].open("w+b") as stdout, paths[2].open("w+b") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-P", str(_WORKER), str(Path(folder, "job"))],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=Path(folder, "work"),
                env=environment,
                start_new_session=True,
            )
            try:
                status = process.wait(2 * seconds + 1)  # the worker limits CPU time, which one that sleeps never uses
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            stdout.seek(0)
            stderr.seek(0)
            return status, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace")


def _quoted(text: str) -> str:
    text = text.strip()
    return (text or "(nothing)") if len(text) <= _QUOTED else f"{text[:_QUOTED]} …"
