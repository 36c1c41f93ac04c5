"""A fault in mid-run keeps the last whole step, and no command writes over what is not its run's."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.checks.checkpoints.lost_images import assert_a_bad_image_costs_no_step
from tests.support.files import copy_checkpoint, read_rows, write_picture, write_rows
from tests.support.interruptions import train_until
from tests.support.ranks import run_ranks, train
from tests.support.runs import snapshot


@pytest.fixture(scope="module")
def quick(base):
    return base | {"teacher.model": "self", "train.zero_stage": 0, "train.steps": 3, "train.prompts_per_step": 2}


@pytest.fixture(scope="module")
def stopped(quick, tmp_path_factory):
    return train_until(1, tmp_path_factory.mktemp("stopped"), quick).folder


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"epoch": 1, "loss": 0.3}\n'),
        ("metrics.jsonl", '{"step": 7, "loss": 0.3}\n'),
        ("rollouts.jsonl", '{"text": "mine"}\n'),
        ("config.yaml", "# My notes\nstudent: {model: a}\ndata: {train: b}\n"),
        ("config.yaml", "- not settings\n"),
    ],
)
def test_someones_own_file_is_refused_and_kept(tmp_path, quick, name, content):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(content)
    train(tmp_path, quick).refused(f"holds {name}, which opsd did not write")
    assert (tmp_path / "run" / name).read_text() == content


@pytest.mark.parametrize("model", ["live", "ema"])
def test_a_teacher_cannot_start_to_follow_the_student(tmp_path, quick, stopped, model):
    shutil.copytree(stopped, tmp_path / "run")
    train(tmp_path, quick | {"teacher.model": model}).refused(f'teacher.model was "self" and is now "{model}"')


@pytest.mark.parametrize("side", ["student", "teacher"])
def test_a_changed_chat_template_is_refused(tmp_path, quick, stopped, student, side):
    shutil.copytree(stopped, tmp_path / "run")
    template = Path(copy_checkpoint(student, tmp_path / "model"), "chat_template.jinja")
    template.write_text("Be brief. " + template.read_text())
    train(tmp_path, quick | {f"{side}.model": str(template.parent)}).refused(f"{side}.model has another chat template")


def test_a_finished_run_names_the_settings_that_differ(tmp_path, quick):
    folder = train(tmp_path, quick | {"train.steps": 1}).succeeded().folder
    output = train(tmp_path, quick | {"train.steps": 1, "train.eval_every": 7}).succeeded().output
    assert "train.eval_every was 50 and is now 7" in output and "already finished" in output
    saved = folder / "config.yaml"
    saved.write_text(saved.read_text().replace("beta: 0.5", "beta: 1.0"))
    before = snapshot(folder)
    run_ranks(tmp_path, ["train", "--config", str(saved)]).refused("loss.beta was 0.5 and is now 1.0")
    assert snapshot(folder) == before


def test_an_image_that_goes_bad_costs_no_step_and_the_advice_works(tmp_path, base):
    assert_a_bad_image_costs_no_step(tmp_path, base, ranks=1, stage=0)


def test_in_a_blend_a_lost_rows_turn_stays_with_its_source(tmp_path, quick):
    rows = [{"id": n, "prompt": "Q", "image": write_picture(tmp_path / f"{n}.png", 28, 28, n)} for n in range(4)]
    sources = [{"path": write_rows(tmp_path / f"{n}.jsonl", rows[n : n + 2]), "weight": 1} for n in (0, 2)]
    settings = quick | {"data.train": sources, "data.shuffle": False, "rollout.samples_per_prompt": 1}
    train_until(1, tmp_path, settings)
    (tmp_path / "1.png").unlink()
    rollouts = train(tmp_path, settings | {"data.skip_bad_rows": True}).succeeded().rollouts
    assert [each["id"] for each in rollouts] == [0, 2, 0, 3, 0, 2]


def test_skipping_does_not_let_changed_rows_pass(tmp_path, quick, stopped, rows):
    shutil.copytree(stopped, tmp_path / "run")
    *same, last = read_rows(rows)
    changed = write_rows(tmp_path / "new.jsonl", [*same, last | {"images": ["gone.png"]}])
    settings = {"data.train": changed, "data.media_root": str(Path(rows).parent), "data.skip_bad_rows": True}
    train(tmp_path, quick | settings).refused("data.train has other rows")


def test_a_reward_that_is_not_a_number_costs_no_step(tmp_path, quick, monkeypatch):
    reward = "def reward(completion_ids, trainer_state, **_):\n    return [{} for ids in completion_ids]\n"
    (tmp_path / "fickle.py").write_text(reward.format("float('nan') if trainer_state.global_step else ids[0]"))
    monkeypatch.syspath_prepend(tmp_path)
    settings = quick | {"loss.routing": "grpo", "reward.functions": ["fickle:reward"]}
    train(tmp_path, settings, 2).refused("fickle:reward", "nan", "Step 1 is saved")
    (tmp_path / "fickle.py").write_text(reward.format("ids[0]"))
    assert "Resuming after step 1" in train(tmp_path, settings).succeeded().output


def cap_memory():
    import resource

    import psutil

    limit = psutil.Process().memory_info().vms + 3 * 2**30
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@pytest.mark.parametrize("column", ["prompt", "teacher_prompt"])
def test_a_row_of_thirty_million_characters_is_refused_under_a_cap_on_memory(tmp_path, quick, column):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Q", column: "word " * 6_000_000}))
    result = train(tmp_path, quick | {"data.train": str(tmp_path / "rows.jsonl")}, prepare=cap_memory)
    result.refused("line 1", "prompt has at least", "context of 4096")
