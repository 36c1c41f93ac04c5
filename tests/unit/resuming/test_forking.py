"""What `train.fork_from` may name, and what it may change. No model is loaded."""

import shutil
from pathlib import Path

import pytest

from opsd.checkpoints import read_manifest
from opsd.config import build_config
from opsd.distributed.world import single_process_world
from opsd.errors import UserError
from opsd.reporting import ForkOrigin, write_fork_origin
from opsd.resuming import check_fork_folders, claim_output_dir, fork_start, stage_fork
from opsd.resuming.run_settings import fork_advice
from tests.support.files import FIXTURES
from tests.support.parts import make_config
from tests.support.runs import snapshot

STEP_2 = "parent/checkpoints/step-000002"
SETTINGS = read_manifest(FIXTURES / "release-0.2.0/stopped/checkpoints/step-000002").run.settings


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "release-0.2.0/stopped", "parent")
    shutil.copytree(FIXTURES / "release-0.2.0/finished", "finished")
    (tmp_path / "young").mkdir()
    (tmp_path / "young/metrics.jsonl").write_text('{"step": 1}\n')


def stage(changes):
    """Do what a job does before it reads its rows, and return where it would start."""
    config = build_config(SETTINGS, {"output_dir": "runs/fork", "train.fork_from": "parent"} | changes)
    world = single_process_world()
    check_fork_folders(config)
    with claim_output_dir(config, world):
        return stage_fork(config, world)


def damage(checkpoint):
    next(checkpoint.glob("zero/*/exp_avg.pt")).write_bytes(b"x")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train.fork_from": "nowhere"}, "nowhere does not exist"),
        ({"train.fork_from": "parent/checkpoints/step-000009"}, "does not exist. That run has .*step-000002"),
        ({"train.fork_from": "parent/config.yaml"}, "is a file"),
        ({"train.fork_from": "young"}, "no checkpoint yet"),
        ({"train.fork_from": "."}, "holds no checkpoint"),
        ({"train.fork_from": "finished/final"}, "without the optimizer's state.*/finished\\..*student.model"),
        ({"output_dir": "parent"}, "is the run that train.fork_from names"),
        ({"output_dir": "young/../parent", "train.fork_from": STEP_2}, "is the run that train.fork_from names"),
        ({"output_dir": "parent/lower"}, "is inside"),
        ({"output_dir": "finished"}, "holds another run"),
        ({"output_dir": "young"}, "holds another run"),
        ({"train.steps": 2}, "after step 2, and train.steps is 2"),
        ({"student.lora.r": 7}, "student.lora.r was .* and is now 7\n.*student.model"),
        ({"student.lora.alpha": 7}, "student.lora.alpha was"),
        ({"student.lora": None}, "student.lora was"),
        ({"student.freeze": []}, "student.freeze was"),
        ({"student.dtype": "bfloat16"}, "student.dtype was"),
        ({"student.quantization": "nf4"}, "student.quantization was"),
    ],
)
def test_bad_input_is_named_and_changes_no_folder(tmp_path, changes, cause):
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=cause):
        stage(changes)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["parent", "parent/", "parent/checkpoints", STEP_2, "latest"])
def test_each_name_of_a_checkpoint_gives_one_origin(tmp_path, name):
    (tmp_path / "latest").symlink_to(STEP_2)
    start = stage({"train.fork_from": name, "student.dtype": "float32"})
    assert start.parent.origin == ForkOrigin(run=tmp_path / "parent", checkpoint=tmp_path / STEP_2, step=2)
    assert max(line["step"] for line in start.history) == 2


def test_a_run_gives_its_last_whole_checkpoint_and_a_damaged_one_is_refused(tmp_path):
    damage(shutil.copytree(tmp_path / STEP_2, tmp_path / "parent/checkpoints/step-000003"))
    assert stage({}).parent.origin.checkpoint == tmp_path / STEP_2
    damage(tmp_path / STEP_2)
    with pytest.raises(UserError, match=r"step-000002 is damaged: .*exp_avg\.pt has 1 bytes"):
        stage({"train.fork_from": STEP_2})
    with pytest.raises(UserError, match=r"each checkpoint in .* is damaged"):
        stage({})
    assert not (tmp_path / "runs").exists()


def test_a_checkpoint_that_is_pruned_while_it_is_copied_gives_way_to_the_next(tmp_path, monkeypatch):
    def copy_after_pruning(source, *arguments, copy=fork_start.copy_checkpoint):
        if source.name == "step-000002":
            shutil.copytree("finished/checkpoints/step-000004", "parent/checkpoints/step-000004")
            shutil.rmtree(source)
        return copy(source, *arguments)

    monkeypatch.setattr(fork_start, "copy_checkpoint", copy_after_pruning)
    assert stage({"train.steps": 9}).step == 4


def test_each_moving_teacher_gets_the_weights_that_the_parent_kept_for_it():
    ema = {"model": "ema"}
    earlier = make_config({"teacher": ema, "teachers": {"twin": ema, "renewed": ema, "frozen": {"model": "self"}}})
    manifest = read_manifest(Path(STEP_2))  # it has the weights of `teacher`, which stand for all that move alike
    manifest = manifest.model_copy(update={"run": manifest.run.model_copy(update={"settings": earlier.resolved()})})
    teachers = {"twin": ema | {"ema_rate": 0.5}, "renewed": {"model": "live", "update_every": 2}, "frozen": ema}
    sources = fork_start._teacher_weight_sources(manifest, make_config({"teachers": teachers | {"new": ema}}))
    assert sources == {
        "teachers.twin": "teacher",
        "teachers.renewed": None,
        "teachers.frozen": None,
        "teachers.new": None,
    }


def test_a_fork_goes_on_only_from_its_own_parent(tmp_path):
    write_fork_origin(
        tmp_path / "finished", ForkOrigin(run=tmp_path / "gone", checkpoint=tmp_path / "gone/step", step=2)
    )
    for name in ("gone", None):
        check_fork_folders(make_config({"output_dir": "finished", "train.fork_from": name}))
    with pytest.raises(UserError, match=r"a fork of .*gone/step, and not of parent"):
        check_fork_folders(make_config({"output_dir": "finished", "train.fork_from": "parent"}))


def test_a_fork_is_offered_only_where_it_would_be_allowed():
    def offer(changes, step=50):
        earlier = {"output_dir": "my run", "data.eval_fraction": 0.1}
        return fork_advice(make_config(earlier), make_config(earlier | changes), step)

    assert offer({"loss.beta": 1}).endswith("add: --train.fork_from 'my run' --output_dir 'my run-fork'")
    assert "raise train.steps above 100" in offer({"loss.beta": 1}, step=100)
    assert "student.model" in offer({"student.lora": {}})
    assert "fork_from" not in offer({"student.lora": {}})
    assert offer({"seed": 1}) == ""
    assert offer({"loss.beta": 1}, step=None) == ""
