"""The script that keeps the time for `time_limit.py`. A thread could not, while hung code holds Python's lock."""

import json
import os
import select
import signal
import sys

INTERRUPT = signal.SIGURG  # ignored by default, so a late one does no harm. Rewards use SIGALRM themselves.
_ATTEMPTS, _PAUSE = 10, 0.5  # a reward's clean-up can hang too


def watch(parent: int) -> None:
    """Lines come in pairs: the seconds and the last words for a call, and then that the call has ended."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    lines = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)  # `select` cannot see into a buffer
    while line := lines.readline():
        seconds, last_words = json.loads(line)
        for wait, number in ((seconds, INTERRUPT), *[(_PAUSE, INTERRUPT)] * _ATTEMPTS, (_PAUSE, signal.SIGKILL)):
            if select.select([lines], [], [], wait)[0]:
                break
            if os.getppid() != parent:
                return
            if number == signal.SIGKILL:
                print(last_words, file=sys.stderr, flush=True)
            os.kill(parent, number)
        lines.readline()


if __name__ == "__main__":
    watch(os.getppid())
