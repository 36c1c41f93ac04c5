"""Runs the commands that print JSON lines, `opsd convert` and `opsd grade`, with their messages kept apart."""

import json
import os
import subprocess
import sys
from functools import partial

from tests.support.files import REPOSITORY, read_rows, write_rows
from tests.support.ranks import Result, run_ranks


def run_forked(folder, *arguments):
    """Run a command in a forked rank. Return the rows that it printed, and a result that holds its messages."""
    printed = folder / "printed.jsonl"
    result = run_ranks(folder, list(map(str, arguments)), prepare=partial(_print_to, printed))
    return read_rows(printed), result


def _print_to(path):
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)


def run_fresh(folder, *arguments, python_options=()):
    """Do as `run_forked` does in a new interpreter, to see what a command imports or how its process ends."""
    command = [sys.executable, *python_options, "-m", "opsd", *map(str, arguments)]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, encoding="utf-8", timeout=100)
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    return rows, Result(process.returncode, process.stderr, folder)


def check_a_hung_reward_ends_the_process(folder, how, status):
    """Grade with a reward that hangs in the way that `how` names, and expect a message with its name and row."""
    replies = write_rows(folder / "replies.jsonl", [{"text": "reply", "answer": "7"}])
    reward = json.dumps({"name": "tests.support.rewards:hangs", "arguments": {"how": how}})
    _, result = run_fresh(folder, "grade", "--reward.functions", reward, "--reward.timeout", "0.3", replies)
    result.refused("line 1", "rewards:hangs did not return within reward.timeout (0.3 s)")
    assert result.status == status
