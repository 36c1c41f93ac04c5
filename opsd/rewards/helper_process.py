"""A small Python process beside a rank, which is sent lines of JSON."""

import json
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any


class HelperProcess:
    """Runs a script of this folder, which must end when its input does: that is how it ends with its parent.

    A fresh interpreter is safe beside CUDA and threads, as a fork is not, and unlike multiprocessing's it does not
    import the main module again.
    """

    def __init__(self, script: str) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name(script))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.end = weakref.finalize(self, _end, self._process)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        """None if the process has ended."""
        assert self._process.stdout
        return json.loads(self._process.stdout.readline() or "null")


def _end(process: subprocess.Popen[str]) -> None:
    with process:
        process.kill()
