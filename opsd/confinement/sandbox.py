"""The job's side of a sandbox: it hands programs to supervisors, which are small processes that run one at a time."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from opsd.confinement.program import STOP_SIGNALS, Outcome, Program, SandboxError


class Sandbox:
    """Runs each program in a fresh interpreter with an empty scratch folder. Threads may share one.

    Without `confined`, a program keeps its limits and its bare environment, but has the rights of the job.
    """

    def __init__(self, confined: bool = True) -> None:
        self._confined = confined
        self._idle: list[_Supervisor] = []
        self._lock = threading.Lock()

    def run(self, program: Program) -> Outcome:
        """Run a program to its end. Raise `SandboxError` if it could not be confined, started or watched."""
        supervisor = self._take_supervisor()
        try:
            outcome = supervisor.run(program)
            if -outcome.status in STOP_SIGNALS:
                # A request to stop the job reached the program too, and must not decide its result.
                outcome = supervisor.run(program)
        except BaseException:
            supervisor.end()
            raise
        with self._lock:
            self._idle.append(supervisor)
        return outcome

    def _take_supervisor(self) -> "_Supervisor":
        with self._lock:
            while self._idle:
                supervisor = self._idle.pop()
                if supervisor.is_running:
                    return supervisor
        return _Supervisor(self._confined)


class _Supervisor:
    """A process that runs `supervisor.py`. Forking the job instead would be unsafe beside CUDA and threads."""

    def __init__(self, confined: bool) -> None:
        # It must find this copy of opsd and its libraries, however the job came by them.
        search_path = [str(folder) for folder in sys.path if folder]
        package_root = str(Path(__file__).parents[2])
        if package_root not in search_path:
            search_path.insert(0, package_root)
        mode = "confined" if confined else "unconfined"
        with _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "opsd.confinement.supervisor", mode],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
                start_new_session=True,  # so that it can clean up after the job's process group is killed
            )
        self.end = weakref.finalize(self, _end, self._process)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def run(self, program: Program) -> Outcome:
        assert self._process.stdout
        with suppress(BrokenPipeError):  # it has ended, and its last line may say why
            print(json.dumps(asdict(program)), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line.endswith("\n"):
            raise SandboxError(f"the sandbox's supervisor ended with status {self._process.wait()}")
        reply = json.loads(line)
        if "failure" in reply:
            raise SandboxError(reply["failure"])
        return Outcome(**reply)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block requests to stop. A process started meanwhile inherits that, so it can finish the job's last step."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _end(process: subprocess.Popen[str]) -> None:
    """Ask a supervisor to end, by an empty line. Closing its input is not enough, since forked workers share it."""
    assert process.stdin
    with suppress(BrokenPipeError), process:
        print(file=process.stdin, flush=True)
