"""The script that enforces the limit of `time_limit.py`.

It is a process because a thread could not run while hung code holds the GIL.
"""

import json
import os
import select
import signal
import sys

INTERRUPT = signal.SIGURG  # ignored by default, so a late one does no harm. Rewards use SIGALRM themselves.
_REPEATED_INTERRUPTS = 10  # a reward's clean-up can hang too
_PAUSE_SECONDS = 0.5


def watch(parent_pid: int) -> None:
    """Interrupt the parent process when one of its calls is overdue, and kill it if the interruptions do not help.

    The parent writes two lines for each call. The first is the JSON list `[seconds, message]`, where the message is
    printed before a kill. The second signals that the call has ended.
    """
    # A request to stop reaches all of a job's processes, but the job still finishes its step.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)
    lines = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)  # `select` cannot see into a buffer
    while line := lines.readline():
        seconds, message = json.loads(line)
        escalation = [(seconds, INTERRUPT)]
        escalation += [(_PAUSE_SECONDS, INTERRUPT)] * _REPEATED_INTERRUPTS
        escalation.append((_PAUSE_SECONDS, signal.SIGKILL))
        for wait_seconds, signal_number in escalation:
            readable, _, _ = select.select([lines], [], [], wait_seconds)
            if readable:  # the call has ended
                break
            if os.getppid() != parent_pid:  # the parent has exited
                return
            if signal_number == signal.SIGKILL:
                print(message, file=sys.stderr, flush=True)
            os.kill(parent_pid, signal_number)
        lines.readline()


if __name__ == "__main__":
    watch(os.getppid())
