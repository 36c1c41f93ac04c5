"""The script that compares answers for `MathChecker`, in a process that can be killed in mid-calculation."""

import json
import logging
import signal
import sys
from pathlib import Path


def serve() -> None:
    """Compare pairs of math answers from standard input, until it closes.

    The first line of output is `true`, which signals that the worker has started. After that, each input line is the
    JSON list `[cpu_seconds, gold, reply]`, and is answered with `true` or `false`. A comparison that exceeds its CPU
    time kills the process.
    """
    # A request to stop reaches all of a job's processes, and must not change the grades of its last step.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)
    for signal_number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(signal_number, signal.SIG_DFL)
    results = sys.stdout
    sys.stdout = sys.stderr  # so that nothing a library prints is taken for a result
    logging.disable(logging.WARNING)  # math-verify warns that its own time limit is off
    sys.path.insert(0, str(Path(__file__).parents[2]))  # a checkout need not be installed
    from opsd.rewards.mathematics.comparison import same_answer

    print("true", file=results, flush=True)
    for line in sys.stdin:
        seconds, gold, reply = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # the kernel ends the process, wherever it is
        is_equal = same_answer(gold, reply)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(is_equal), file=results, flush=True)


if __name__ == "__main__":
    serve()
