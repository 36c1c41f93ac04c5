"""Kills a run at a seeded moment. The same command must end in the unbroken run's logs and weights, bit for bit."""

import random
from functools import partial

import pytest

from tests.support.checks.checkpoints.resumes import three_steps
from tests.support.interruptions import arm, event_counts
from tests.support.ranks import train
from tests.support.runs import assert_identical, checkpoint_names

LAYOUTS = {
    "ZeRO-2": {"train.zero_stage": 2},
    "ZeRO-3": {"train.zero_stage": 3, "student.freeze": []},
    "LoRA": {"train.zero_stage": 3, "student.lora": {"r": 2}, "teacher.model": "self"},
}

KINDS = ("save", "backward", "delete", "rename", "optimizer", "save", "inference", "log", "final", "forward")


@pytest.fixture(scope="module", params=LAYOUTS)
def killable(request, resumable, tmp_path_factory):
    """Return a layout's name, its settings, its unbroken run, and how often each rank met each kind of event."""
    folder = tmp_path_factory.mktemp("whole")
    # The first checkpoint is deleted. The second is of an evaluated step, so it can stay as the best.
    settings = three_steps(resumable) | {"train.keep_checkpoints": 1} | LAYOUTS[request.param]
    whole = train(folder, settings, 2, prepare=partial(arm, folder)).succeeded()
    return request.param, settings, whole, [event_counts(folder, rank) for rank in (0, 1)]


def assert_survives_a_kill(tmp_path, killable, kill_moment):
    """Kill one rank, resume, and compare. At every third moment, the next job is killed too, as it reads."""
    layout, settings, whole, counts = killable
    chance = random.Random(f"{layout} {kill_moment}")
    kind = KINDS[kill_moment % len(KINDS)]
    rank = chance.choice([rank for rank in (0, 1) if kind in counts[rank]])
    moment = (rank, kind, chance.randint(1, counts[rank][kind]))

    killed = train(tmp_path, settings, 2, prepare=partial(arm, tmp_path, moment))
    assert killed.status != 0, killed.output
    assert not (tmp_path / "events-0.json").exists(), killed.output
    if kind in ("save", "delete"):
        assert any(name.endswith(".partial") for name in checkpoint_names(killed))

    has_checkpoint = any(not name.endswith(".partial") for name in checkpoint_names(killed))
    has_finished = (killed.folder / "final").exists()
    if kill_moment % 3 == 2 and has_checkpoint and not has_finished:
        again = train(tmp_path, settings, 2, prepare=partial(arm, tmp_path, (0, "load", 20)))
        assert again.status != 0, again.output

    resumed = train(tmp_path, settings, 2).succeeded()
    assert "damaged" not in resumed.output
    assert_identical(resumed, whole)
    assert checkpoint_names(resumed) == checkpoint_names(whole)
