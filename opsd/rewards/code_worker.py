"""Runs one program on one test. code_tests.py sends this file's text into a sandbox, where opsd cannot be imported."""

import json
import os
import sys
import traceback
import typing
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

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
    job_file = Path("job.json")
    job = json.loads(job_file.read_text())
    job_file.unlink()
    try:
        run(**job)
    except Exception as error:  # the program's own, which becomes its feedback
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE]
        sys.exit(f"{type(error).__name__}: {error!s:.200}" + (f", on line {lines[-1]}" if lines else ""))


if __name__ == "__main__":
    main()
