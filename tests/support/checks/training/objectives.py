"""Checks of the built-in objectives, their routing and moving teachers, against float64 oracles."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import rewards
from tests.support.checks.training.runs import LUCKY, take_revealing_step
from tests.support.files import copy_checkpoint, edited_weights, read_rows, write_rows
from tests.support.gradients import assert_step_matches
from tests.support.objectives import oracle_objectives
from tests.support.oracle import oracle_step
from tests.support.ranks import train
from tests.support.runs import undocumented


def everywhere(**route):
    return dict.fromkeys(("right", "wrong", "all_wrong"), route)


MIXED = {"right": {"grpo": 2, "rlsd": 0.5}, "wrong": {"distil": 3, "grpo": 1}, "all_wrong": {"sft": 0.25, "distil": 1}}
# The routing as it is set, the table that it stands for, and the divergence's settings.
CASES = {
    "sft": ("sft", everywhere(sft=1), {}),
    "grpo": ("grpo", everywhere(grpo=1), {}),
    "rlsd": ("rlsd", everywhere(rlsd=1), {}),
    "dyme": ("dyme", everywhere(grpo=1) | {"all_wrong": {"sft": 1}}, {}),
    "distil_on_wrong, sampled": (
        "distil_on_wrong",
        everywhere(distil=1) | {"right": {"grpo": 1}},
        {"sampled_token": True},
    ),
    "all four, clipped top-k": (MIXED, MIXED, {"clip": 0.01, "top_k": 20, "beta": 0, "chunk_tokens": 7}),
}


def _luck_less_half_the_length(**columns):
    pairs = zip(rewards.lucky(**columns), rewards.length(**columns), strict=True)
    return [luck - length / 2 for luck, length in pairs]


def check_objective(folder, settings, case, ranks=1):
    """Take one step with the routing of `CASES[case]` and two weighted rewards, and compare it with the oracle."""
    routing, table, loss = CASES[case]
    functions = ["tests.support.rewards:lucky", {"name": "tests.support.rewards:length", "weight": -0.5}]
    changes = LUCKY | {"loss.routing": routing, "rollout.temperature": 0.8, "reward.functions": functions}
    changes |= {f"loss.{key}": value for key, value in loss.items()}
    result = take_revealing_step(folder, settings | changes, ranks)

    student = settings["student.model"]
    samples = [] if case == "sft" else result.rollouts
    inputs = student, settings["teacher.model"], settings["data.train"], samples
    expected = oracle_objectives(*inputs, table, rewards.lucky, _luck_less_half_the_length, 0.8, **loss)
    assert_step_matches(result, student, expected)

    (step,) = result.steps
    if len({str(route) for route in table.values()}) > 1:
        shares = [step[f"route/{outcome}"] for outcome in table]
        assert min(shares) > 0
        assert sum(shares) == pytest.approx(1)
    assert undocumented(name for name in step if "tests.support" not in name) == []


def check_ranks_that_route_differently(folder, base, stage, routing):
    """Check a step in which only one rank has a right sample. Under `dyme` the other does SFT, and else nothing."""
    student = base["student.model"]
    path = Path(base["data.train"])
    rows = write_rows(path.with_name(f"two-{stage}-{routing}.jsonl"), read_rows(path)[:2])
    settings = {"data.train": rows, "train.prompts_per_step": 2, "data.answer_match": "tests.support.rewards:only_r0"}
    result = take_revealing_step(folder, base | settings | {"loss.routing": routing, "train.zero_stage": stage}, 2)

    _, table, _ = CASES[routing]
    judge = rewards.only_r0
    expected = oracle_objectives(student, base["teacher.model"], rows, result.rollouts, table, judge, judge)
    assert_step_matches(result, student, expected)


def check_a_moving_teacher_scores_with_its_moved_weights(folder, settings, rate, ranks):
    """Check the second step of an unbroken run, and of one that resumes on one rank. A rate of 1 is a live teacher.

    The tower trains, so cached outputs of the teacher's would show.
    """
    moving = {"teacher.model": "live"} if rate == 1 else {"teacher.model": "ema", "teacher.ema_rate": rate}
    settings = settings | moving | {"student.freeze": [], "train.learning_rate": 0.02, "rollout.samples_per_prompt": 1}
    after_one_step = train(folder, settings, ranks).succeeded()
    student = copy_checkpoint(after_one_step.folder / "final", folder / "student")
    teacher = copy_checkpoint(settings["student.model"], folder / "teacher")
    with edited_weights(teacher) as weights:
        for name, trained in load_file(f"{student}/model.safetensors").items():
            weights[name].lerp_(trained, rate)

    unbroken = train(folder / "unbroken", settings | {"train.steps": 2}, ranks).succeeded()
    resumed = train(folder, settings | {"train.steps": 2}).succeeded()
    assert resumed.rollouts == unbroken.rollouts
    samples = [rollout for rollout in unbroken.rollouts if rollout["step"] == 2]
    expected, _ = oracle_step(student, teacher, settings["data.train"], samples)
    for result in (unbroken, resumed):
        assert {name: result.steps[1][name] for name in expected} == pytest.approx(expected, rel=2e-4)
