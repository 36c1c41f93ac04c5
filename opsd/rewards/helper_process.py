"""A small Python process that runs beside a rank and exchanges lines of JSON with it."""

import json
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any


class HelperProcess:
    """A child process that runs one of this package's scripts.

    The script must exit when its input closes, which is how it ends with its parent. A fresh interpreter is safe beside
    CUDA and threads, unlike a fork, and it does not import the main module again as `multiprocessing` would.

    Attributes:
        end: Kills the process when called. It also runs when this object is collected, and at exit.
    """

    def __init__(self, script: str) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name(script))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.end = weakref.finalize(self, _kill, self._process)

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited yet."""
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        """Write a message to the process's input, as one line of JSON."""
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        """Wait for the process's next line of JSON and return its value, or None if the process has exited."""
        assert self._process.stdout
        return json.loads(self._process.stdout.readline() or "null")


def _kill(process: subprocess.Popen[str]) -> None:
    """Kill a process, close its pipes and wait for it."""
    with process:
        process.kill()
