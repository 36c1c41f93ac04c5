"""The caller's side of a sandbox, which hands programs to supervisor processes that each run one at a time."""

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
    """A runner of untrusted programs, each in a fresh interpreter with an empty scratch folder.

    Threads may share a sandbox, which starts a supervisor for each program that runs at the same time. With
    `confined=False`, a program still has its resource limits and a minimal environment, but has all of the caller's
    access rights.
    """

    def __init__(self, confined: bool = True) -> None:
        self._confined = confined
        self._idle_supervisors: list[_SupervisorProcess] = []
        self._lock = threading.Lock()

    def run(self, program: Program) -> Outcome:
        """Run a program to its end, and return its outcome.

        A program that a stop signal kills is run once more, since a scheduler sends those to every process of a job.

        Raises:
            SandboxError: If the program could not be confined, started or watched.
        """
        supervisor = self._acquire_supervisor()
        try:
            outcome = supervisor.run(program)
            if -outcome.status in STOP_SIGNALS:
                # A request to stop the job reached the program too, and must not decide its result.
                outcome = supervisor.run(program)
        except BaseException:
            supervisor.end()
            raise
        with self._lock:
            self._idle_supervisors.append(supervisor)
        return outcome

    def _acquire_supervisor(self) -> "_SupervisorProcess":
        """Remove a live supervisor from the idle pool and return it, or start a new one if there is none."""
        with self._lock:
            while self._idle_supervisors:
                supervisor = self._idle_supervisors.pop()
                if supervisor.is_running:
                    return supervisor
        return _SupervisorProcess(self._confined)


class _SupervisorProcess:
    """A handle on a process that runs `supervisor.py`.

    It is a fresh interpreter, since forking the training process would be unsafe beside CUDA and threads.

    Attributes:
        end: Stops the process when called. It also runs when this object is collected, and at exit.
    """

    def __init__(self, confined: bool) -> None:
        # The supervisor must import this same copy of opsd and its libraries, however this process found them.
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
        self.end = weakref.finalize(self, _stop_supervisor, self._process)

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited yet."""
        return self._process.poll() is None

    def run(self, program: Program) -> Outcome:
        """Send a program to the supervisor and wait for its outcome. Raise `SandboxError` if the supervisor fails."""
        assert self._process.stdout
        with suppress(BrokenPipeError):  # it has ended, and its last line may say why
            print(json.dumps(asdict(program)), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line.endswith("\n"):
            raise SandboxError(f"the sandbox's supervisor ended with status {self._process.wait()}")
        response = json.loads(line)
        if "failure" in response:
            raise SandboxError(response["failure"])
        return Outcome(**response)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block the signals that ask a job to stop, within the `with` block.

    A process started meanwhile inherits the mask, so it survives such a signal while the job finishes its step.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _stop_supervisor(process: subprocess.Popen[str]) -> None:
    """Ask a supervisor to exit by sending it an empty line, and wait until it has.

    Closing its input is not enough, since forked workers share that pipe.
    """
    assert process.stdin
    with suppress(BrokenPipeError), process:
        print(file=process.stdin, flush=True)
