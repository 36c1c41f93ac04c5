"""The process that starts programs for `sandbox.py`, confines them, and kills all that they started.

It reads a `Program` as JSON from each line of its input, and answers with a line that holds an `Outcome` or a failure.
It exits at an empty line or at the end of its input, which is how it ends with the job. The rules are built once, so a
program costs little more than starting its interpreter.
"""

import ctypes
import fcntl
import json
import os
import resource
import select
import signal
import site
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from seccompy.notify import Listener

from opsd.confinement.files import file_rules
from opsd.confinement.program import Outcome, Program, SandboxError
from opsd.confinement.system_calls import Gatekeeper, system_call_filter
from opsd.confinement.time_budget import TimeBudget

_LIMITS = {resource.RLIMIT_AS: 4 * 2**30, resource.RLIMIT_FSIZE: 64 * 2**20, resource.RLIMIT_CORE: 0}  # bytes
_PR_SET_CHILD_SUBREAPER = 36
_STARTED = b"started"
# The interpreter reports that it is up before it runs any of the program, so no program can fake a failure to start.
# Only then does it unblock signals, so that a request to stop the job is no such failure either.
_BOOTSTRAP = """
import _signal, os, sys
source = open(sys.argv.pop(), encoding="utf-8", errors="surrogatepass").read()
channel = int(sys.argv.pop())
os.write(channel, b"started")
os.close(channel)
_signal.pthread_sigmask(_signal.SIG_SETMASK, [])
exec(compile(source, "<program>", "exec"))
"""


class Supervisor:
    """A runner of programs, one at a time, each as a child process with resource limits.

    Its files, including the programs' scratch folder, are in `folder`. With `confined`, each child is also restricted
    by Landlock and seccomp.
    """

    def __init__(self, folder: Path, confined: bool) -> None:
        self._confined = confined
        self._scratch = folder / "scratch"
        self._source = folder / "source"
        self._stdin = folder / "stdin"
        self._stdout = folder / "stdout"
        self._stderr = folder / "stderr"
        self._scratch.mkdir()
        streams = (self._source, self._stdin, self._stdout, self._stderr)
        for path in streams:
            path.touch()
        if confined:
            try:
                self._file_rules = file_rules(self._scratch, streams)
            except OSError as error:
                raise SandboxError(f"Landlock could not be set up: {error}") from None
            self._system_call_filter = system_call_filter()

        # A program's orphans become children of this process, which can then wait until the last one is gone.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # Each signal writes to this pipe, so that `_wait` can poll for a child's exit along with its other events.
        self._wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only a signal that has a handler wakes `_wait`

    def run(self, program: Program) -> Outcome:
        """Run a program until it exits or its time is spent, then kill its processes and empty the scratch folder."""
        self._source.write_text(program.source, "utf-8", "surrogatepass")
        self._stdin.write_text(program.stdin, "utf-8", "replace")
        with ExitStack() as cleanup:
            cleanup.callback(self._empty_scratch)
            for name, text in program.files.items():
                (self._scratch / name).write_text(text, "utf-8")
            process, listener = self._start(program, cleanup)
            has_exited = self._wait(process.pid, listener, TimeBudget(process.pid, program))
        return Outcome(
            status=process.returncode,
            timed_out=not has_exited or process.returncode == -signal.SIGXCPU,
            stdout=self._stdout.read_bytes().decode(errors="replace"),
            stderr=self._stderr.read_bytes().decode(errors="replace"),
        )

    def _start(self, program: Program, cleanup: ExitStack) -> tuple[subprocess.Popen[bytes], Listener | None]:
        """Start a program in a new session, and wait until its interpreter reports that it is up.

        What must be undone afterwards, including killing the program, is registered on `cleanup`.

        Returns:
            The process, and the listener of its seccomp filter, which is None if it is not confined.

        Raises:
            SandboxError: If the child could not be restricted, or Python did not start in it.
        """
        channel, child_channel = socket.socketpair()
        cleanup.enter_context(channel)
        lifeline = os.pipe()
        for descriptor in lifeline:
            cleanup.callback(os.close, descriptor)

        def prepare_child() -> None:
            """Tie the forked child's life to the supervisor's and restrict it, or exit so that nothing runs."""
            try:
                _die_when_pipe_closes(lifeline)
                self._restrict(program, child_channel)
            except (OSError, ValueError) as error:
                os.write(2, f"{type(error).__name__}: {error}".encode())
                os._exit(1)

        with (
            child_channel,
            self._stdin.open("rb") as stdin,
            self._stdout.open("wb") as stdout,
            self._stderr.open("wb") as stderr,
        ):
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(child_channel.fileno()), self._source],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=self._scratch,
                env=self._environment(),
                pass_fds=[child_channel.fileno()],
                start_new_session=True,
                preexec_fn=prepare_child,  # safe, since this process has one thread
            )
        cleanup.callback(_kill_process_group, process)

        listener = None
        if self._confined:
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if descriptors:
                listener = cleanup.enter_context(Listener(descriptors[0]))
        if channel.recv(len(_STARTED)) != _STARTED:
            error_output = self._stderr.read_text(errors="replace").strip()[-500:]
            raise SandboxError(f"Python did not start in the sandbox: {error_output or 'it gave no reason'}")
        return process, listener

    def _environment(self) -> dict[str, str]:
        """Return a program's environment variables. The job's own are left out, since they hold its secrets."""
        return {
            "HOME": str(self._scratch),
            "TMPDIR": str(self._scratch),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "OMP_NUM_THREADS": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONUSERBASE": site.getuserbase() if site.ENABLE_USER_SITE else str(self._scratch),
            "PYTHONUTF8": "1",
        }

    def _restrict(self, program: Program, channel: socket.socket) -> None:
        """Limit and confine the calling process irreversibly. The child calls this just before it executes Python.

        The listener of its seccomp filter is sent to the supervisor over `channel`.
        """
        resource.setrlimit(resource.RLIMIT_CPU, (program.cpu_seconds, program.cpu_seconds + 1))
        for resource_id, limit in _LIMITS.items():
            resource.setrlimit(resource_id, (limit, limit))
        if self._confined:
            self._file_rules.restrict()
            listener = self._system_call_filter.load()
            assert listener
            with listener:
                socket.send_fds(channel, [b"\0"], [listener.fileno()])

    def _wait(self, pid: int, listener: Listener | None, budget: TimeBudget) -> bool:
        """Wait for a program to exit, deciding meanwhile on the system calls that its seccomp filter defers.

        Return True if it exited, and False if its time was spent first. The supervisor itself exits if the process that
        started it closes or writes to its input meanwhile.
        """
        poller = select.poll()
        poller.register(sys.stdin, select.POLLIN)
        poller.register(self._wakeup_reader, select.POLLIN)
        if listener:
            poller.register(listener, select.POLLIN)
            gatekeeper = Gatekeeper(listener, group=pid)
        # WNOWAIT leaves the process unreaped, so its pid cannot be reused before `_kill_process_group` signals it.
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if budget.is_spent():
                return False
            for descriptor, events in poller.poll(1000 * budget.seconds_to_next_poll()):
                if descriptor == sys.stdin.fileno():  # the job has ended, or waits no longer
                    sys.exit()
                elif descriptor == self._wakeup_reader:
                    os.read(self._wakeup_reader, 4096)
                elif events & select.POLLIN:
                    gatekeeper.answer()
                else:  # the filter's last process is ending
                    poller.unregister(descriptor)
        return True

    def _empty_scratch(self) -> None:
        """Delete what a program left in the scratch folder.

        `shutil.rmtree` would fail on folders that are unreadable or very deeply nested.
        """
        if any(self._scratch.iterdir()):
            subprocess.run(["chmod", "-R", "u+rwX", self._scratch], check=True)
            subprocess.run(["find", self._scratch, "-mindepth", "1", "-delete"], check=True)


def _die_when_pipe_closes(lifeline: tuple[int, int]) -> None:
    """Have the kernel kill the caller's process group when either end of the pipe `lifeline` is closed.

    Only the supervisor keeps the pipe open, so this ends the program even if the supervisor is killed outright.
    """
    for descriptor in lifeline:
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a program and all of the processes that it started, and wait until they are gone."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-process.pid, 0)


def serve(confined: bool) -> None:
    """Run each program that arrives as a line of JSON on standard input, and print its outcome as another.

    An empty line or the end of the input stops the loop. So does a failure of the sandbox, which is printed as
    `{"failure": message}`.
    """
    try:
        with TemporaryDirectory(prefix="opsd-sandbox-") as folder:
            supervisor = Supervisor(Path(folder), confined)
            while line := sys.stdin.readline().strip():
                outcome = supervisor.run(Program(**json.loads(line)))
                print(json.dumps(asdict(outcome)), flush=True)
    except BrokenPipeError:
        os._exit(1)  # the job is gone, and a normal exit would try to write to it again
    except (SandboxError, OSError, subprocess.SubprocessError) as error:
        print(json.dumps({"failure": str(error)}), flush=True)


if __name__ == "__main__":
    serve(confined=sys.argv[1] != "unconfined")
