"""Checks of runs with the plug-ins of tests/support/plugins.py."""

import signal

import torch

from tests.support.checks.training.runs import layout, take_revealing_step
from tests.support.gradients import assert_step_matches
from tests.support.interruptions import train_until
from tests.support.naive import Naive, chosen
from tests.support.objectives import dense_divergence
from tests.support.oracle import load_plain
from tests.support.ranks import train
from tests.support.runs import assert_identical, checkpoint_names

PLUGINS = "tests.support.plugins"


def plugin(name, **arguments):
    return {"name": f"{PLUGINS}:{name}", "arguments": arguments}


def objective(name, **arguments):
    return {"loss.routing": "mine", "loss.objectives": {"mine": plugin(name, **arguments)}}


def check_a_late_teacher_and_weights_from_log_probabilities(folder, settings, ranks):
    changes = {
        "teachers.other.context": f"{PLUGINS}:with_hint",
        "loss.routing": f"{PLUGINS}:other_on_r3",
        "loss.token_weights": f"{PLUGINS}:by_likelihood",
        "rollout.temperature": 0.7,
        "rollout.samples_per_prompt": 2,
    }
    result = take_revealing_step(folder, settings | changes, ranks)

    naive = Naive(settings["student.model"], settings["data.train"], result.rollouts)
    large = load_plain(settings["teacher.model"]).requires_grad_(False)
    terms = []
    for reply in naive.samples():
        student = naive.read(naive.student, reply)
        teacher = naive.read_privileged(large, reply)
        loss = dense_divergence(student, teacher, reply.ids)
        if reply.row["id"] == "r3":
            other = naive.read(naive.initial, reply, f"It is a. {reply.row['prompt']}")
            loss = loss - (other.exp() * student).sum(-1)
        weights = (chosen(student, reply, 0.7) - chosen(teacher, reply, 0.7)).sigmoid().detach()
        terms.append(loss * weights)
    assert_step_matches(result, settings["student.model"], naive.gradient_of(torch.cat(terms).mean()))


def check_a_failure_on_one_rank_stops_all_and_keeps_the_last_whole_step(folder, settings, stage, fault):
    changes = objective("faulty", fault=fault, step=2) | layout(stage, 150) | {"train.steps": 3}
    result = train(folder, settings | changes, 2)
    result.refused(f"In step 2, the objective {PLUGINS}:faulty", "Step 1 is saved")
    assert len(result.steps) == 1
    assert result.steps[0]["micro_batches"] > 1
    assert checkpoint_names(result) == ["step-000001"]


def check_a_failure_after_a_steps_first_update_keeps_the_step_before(folder, settings):
    settings = settings | objective("faulty", fault="raises", step=2, when_moved=True)
    settings |= {"data.shuffle": False, "train.steps": 2, "train.mini_batches": 2, "train.learning_rate": 0.01}
    unbroken = train(folder / "unbroken", settings, 2, {"MENDED": 1}).succeeded()
    train(folder, settings, 2).refused("ZeroDivisionError", "Step 1 is saved")
    assert_identical(train(folder, settings, 2, {"MENDED": 1}).succeeded(), unbroken)


def check_a_callbacks_state_and_a_plugins_random_numbers_resume_exactly(folder, resumable, ranks):
    """Kill a run twice, and compare it with an unbroken one.

    The kills leave a checkpoint that was written before its step's evaluation, and then one without any.
    """
    settings = resumable | {"callbacks": f"{PLUGINS}:Journal", "loss.routing": f"{PLUGINS}:noisy"}
    settings |= {"data.eval": settings["data.train"], "train.eval_every": 2, "train.save_every": 1, "train.steps": 4}
    unbroken = train(folder / "unbroken", settings, ranks).succeeded()
    for step in (3, 4):
        train_until(step, folder, settings, ranks, signal.SIGKILL)
    resumed = train(folder, settings, ranks).succeeded()

    assert_identical(resumed, unbroken)
    journal = (unbroken.folder / "journal.txt").read_text()
    assert (resumed.folder / "journal.txt").read_text() == journal
    assert journal.splitlines()[:6] == [
        "evaluation 0: 0.0",
        "step 1 of 4: 6 samples",
        "save step-000001",
        "step 2 of 4: 6 samples",
        "save step-000002",
        "evaluation 2: 0.0",
    ]
    assert [step["custom/events"] for step in unbroken.steps] == [2, 4, 7, 9]
