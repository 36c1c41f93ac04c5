"""Revisions and a hub that cannot be reached, with a cache made here and a closed port on loopback."""

import json
import shutil

import pytest
from huggingface_hub import constants

from tests.support import checkpoints
from tests.support.files import write_rows
from tests.support.ranks import free_port, run_ranks, train

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40


def use_the_given_hub():
    import os

    constants.HF_HUB_CACHE, endpoint = os.environ["CACHE"], os.environ["ENDPOINT"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    constants.ENDPOINT = endpoint


@pytest.fixture
def hub(tmp_path):
    """`v1` and `main` have different weights."""
    repository = tmp_path / "cache/models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate((("v1", OLD), ("main", NEW))):
        checkpoints.text_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / branch).write_text(commit)
    return repository


@pytest.fixture
def offline(tmp_path):
    environment = {"CACHE": tmp_path / "cache", "ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    return {"environment": environment, "prepare": use_the_given_hub}


@pytest.fixture
def settings(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "teacher_prompt": "So Q"}])
    small = {"train.steps": 1, "train.zero_stage": 0, "train.prompts_per_step": 1, "rollout.max_new_tokens": 3}
    return {"student.model": NAME, "data.train": rows, "student.lora": {}} | small


@pytest.mark.parametrize("key", ["student.revision", "student.processor.revision"])
def test_a_revision_pins_the_weights_and_is_recorded_and_the_cache_serves_at_once(
    tmp_path, hub, offline, settings, key
):
    pinned = train(tmp_path / "pinned", settings | {key: "v1"}, **offline).succeeded()
    plain = train(tmp_path / "plain", settings | {"student.model": str(hub / "snapshots" / OLD)}).succeeded()
    assert pinned.steps[0]["loss"] == plain.steps[0]["loss"]
    assert f"at commit {OLD} in the cache. The hub cannot be asked" in pinned.output and "Retrying" not in pinned.output
    manifest = json.loads((pinned.folder / "checkpoints/step-000001/checkpoint.json").read_text())
    assert manifest["run"]["revisions"] == {"student": OLD, "teacher": OLD}


def test_a_teacher_has_a_revision_of_its_own(tmp_path, hub, offline, settings):
    pinned = train(tmp_path / "pinned", settings | {"teacher.revision": "v1"}, **offline).succeeded()
    folders = {"student.model": str(hub / "snapshots" / NEW), "teacher.model": str(hub / "snapshots" / OLD)}
    assert pinned.steps[0]["loss"] == train(tmp_path / "plain", settings | folders).succeeded().steps[0]["loss"]


def test_a_run_keeps_its_commit_after_the_branch_has_moved(tmp_path, hub, offline, settings):
    train(tmp_path, settings, **offline).succeeded()
    (hub / "refs/main").write_text(OLD)
    assert "Resuming after step 1" in train(tmp_path, settings | {"train.steps": 2}, **offline).succeeded().output
    export = ["export", str(tmp_path / "run"), str(tmp_path / "model"), "--merge-lora"]
    assert f"at commit {NEW}" in run_ranks(tmp_path, export, **offline).succeeded().output
    changed = settings | {"train.steps": 3, "student.revision": "v1"}
    train(tmp_path, changed, **offline).refused("student.model has other weights")


def test_a_run_without_a_teacher_pins_none(tmp_path, hub, offline, settings):
    rows = write_rows(tmp_path / "answered.jsonl", [{"prompt": "Q", "answer": "a"}])
    settings |= {"loss.routing": "sft", "data.train": rows}
    train(tmp_path, settings, **offline).succeeded()
    assert "not used" not in train(tmp_path, settings | {"train.steps": 2}, **offline).succeeded().output


def test_a_model_that_is_not_cached_is_refused_at_once(tmp_path, hub, offline, settings):
    shutil.rmtree(hub)
    train(tmp_path, settings, **offline).refused("student.model", "not in the cache, and the hub cannot be asked")
