"""Reward functions that a random model earns some of the time."""

import os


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
