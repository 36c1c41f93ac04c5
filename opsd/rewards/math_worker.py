"""The script that runs math-verify for `mathematics.py`, in a process that can be ended in mid-calculation."""

import json
import logging
import signal
import sys


def serve() -> None:
    # A request to stop reaches all of a job's processes, and must not change the grades of its last step.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    results, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)  # of its own time limit being off
    from math_verify import parse, verify

    print("true", file=results, flush=True)
    for line in sys.stdin:
        seconds, *pair = json.loads(line)
        # The kernel ends the process, wherever it is. It counts CPU time, so a busy host changes no grade.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        gold, reply = (parse(text, parsing_timeout=None) for text in pair)
        equal = verify(gold, reply, timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(equal)), file=results, flush=True)


if __name__ == "__main__":
    serve()
