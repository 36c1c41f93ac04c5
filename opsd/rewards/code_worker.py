"""Runs one program on one test, within limits. code_tests.py starts it as a script, so it imports nothing of opsd."""

import json
import os
import resource
import sys
import traceback
import typing
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

_MEMORY, _OUTPUT = 2 * 2**30, 64 * 2**20  # bytes
_FILE = "solution.py"


def run(program: str, function: str | None, given: Any) -> None:
    code = compile(program, _FILE, "exec")
    # A problem's signature says `List[int]`, and programs copy it without the import.
    names = {name: getattr(typing, name) for name in typing.__all__}
    if not function:
        exec(code, names | {"__name__": "__main__"})
        return
    names["__name__"] = "solution"
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        exec(code, names)
        if function not in names and "Solution" not in names:
            sys.exit(f"it defines no function {function}")
        result = (names.get(function) or getattr(names["Solution"](), function))(*given)
    print(json.dumps(result))


def main() -> None:
    job = json.loads(Path(sys.argv.pop()).read_text())
    seconds = job.pop("seconds")
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    for kind, most in ((resource.RLIMIT_AS, _MEMORY), (resource.RLIMIT_FSIZE, _OUTPUT), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(kind, (most, most))
    try:
        run(**job)
    except Exception as error:  # the program's own, which becomes its feedback
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE]
        sys.exit(f"{type(error).__name__}: {error!s:.200}" + (f", on line {lines[-1]}" if lines else ""))


if __name__ == "__main__":
    main()
