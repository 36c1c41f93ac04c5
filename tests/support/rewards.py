"""Reward functions that a random model earns some of the time."""

import asyncio
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress


def lucky(completion_ids, id, **_):
    """No sample of r1 or r3 is right."""
    return [float(ids[0] % 2 == 0 and row not in ("r1", "r3")) for ids, row in zip(completion_ids, id, strict=True)]


def only_r0(completion_ids, id, **_):
    return [float(row == "r0" and sample == 0) for sample, row in enumerate(id)]


def never(completions, **_):
    return [0.0] * len(completions)


def length(completion_ids, **_):
    return [len(ids) / 8 for ids in completion_ids]


def fails_on_r4(id, **_):
    return [1 / (row != "r4") for row in id]


def returning(value):
    return lambda **_: value


async def echoes_what_it_is_given(prompts, completions, completion_ids, solution, hint, trainer_state, **_):
    assert prompts[0] == [{"role": "user", "content": "Q"}] and (solution[0], hint[0]) == ("A", "H")
    assert trainer_state.global_step == 4 and len(completion_ids) == len(completions)
    return [None if each[0]["content"] == "skip" else len(each[0]["content"]) for each in completions]


def of_this_rank(completions, **_):
    """Unlike on each rank, as a judge that samples would be."""
    return [float(number == int(os.environ.get("RANK", 0))) for number in range(len(completions))]


def exits_on_r4(id, **_):
    return sys.exit() if "r4" in id else [0.0] * len(id)


def hangs(how):
    def after_its_own_alarm():
        signal.alarm(100)
        signal.alarm(0)
        time.sleep(1000)

    def in_a_pool(kind):
        with kind(1) as pool:
            pool.submit(time.sleep, 1000).result()

    def and_hides_it():
        with suppress(BaseException):
            time.sleep(1000)
        return [1.0]

    ways = {
        "after its own alarm": after_its_own_alarm,
        "in asyncio": lambda: asyncio.sleep(1000),
        "in a thread": lambda: in_a_pool(ThreadPoolExecutor),
        "in a process": lambda: in_a_pool(ProcessPoolExecutor),
        "and hides it": and_hides_it,
        "in C": lambda: sum(range(10**18)),
    }
    return lambda **_: ways[how]()


def uses_an_alarm(completions):
    """As math-verify does. It takes no other keyword, and prints."""
    signal.signal(signal.SIGALRM, lambda *_: print("the alarm rang"))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    signal.pause()
    return [0.5] * len(completions)


def reads_clashing_columns(completions, row_completions, row_self, ground_truth, **_):
    assert completions[0][0]["content"] == "reply"
    return [row_completions[0] + row_self[0] + ground_truth[0]["target"]]


def lucky_with_feedback(completion_ids, id, **_):
    """A wrong sample is told how it began, except in r3."""
    scores = lucky(completion_ids, id)
    said = [
        "" if score or id[0] == "r3" else f"It began with {ids[0]}."
        for score, ids in zip(scores, completion_ids, strict=True)
    ]
    return [{"score": score, "feedback": feedback} for score, feedback in zip(scores, said, strict=True)]
