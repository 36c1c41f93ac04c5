"""Adapters, run folders and checkpoints as the models of a new run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from opsd.holders import open_model
from opsd.setup import load_for_inference
from tests.support import checkpoints
from tests.support.adapters import load_adapted, write_adapter, write_merged
from tests.support.files import write_rows
from tests.support.oracle import load_plain
from tests.support.parts import CPU
from tests.support.ranks import train
from tests.support.runs import final_weights, snapshot

IDS = torch.tensor([[5, 60, 7, 80, 9]])


def logits_of(holder):
    return load_for_inference(open_model("student", str(holder), {}), torch.float32, CPU)(IDS).logits


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    rows = [{"prompt": f"Count to {number}."} for number in range(4)]
    return {
        "student.model": checkpoints.text_model(folder / "student"),
        "teacher.model": checkpoints.text_model(folder / "teacher", seed=1),
        "data.train": write_rows(folder / "rows.jsonl", rows),
        "rollout.max_new_tokens": 4,
        "train.prompts_per_step": 4,
        "train.steps": 2,
        "train.save_every": 1,
        "train.learning_rate": 1e-2,
    }


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 3)])
def test_adapters_give_the_loss_of_their_merged_models(tmp_path, base, student, teacher, ranks, stage):
    adapters = {}
    merged = {}
    for role, whole in (("student", student), ("teacher", teacher)):
        adapters[f"{role}.model"] = write_adapter(whole, tmp_path / f"{role}-adapter")
        merged[f"{role}.model"] = write_merged(whole, adapters[f"{role}.model"], tmp_path / f"{role}-merged")
    found = train(tmp_path / "adapters", base | adapters | {"train.zero_stage": stage}, ranks).succeeded()
    expected = train(tmp_path / "merged", base | merged).succeeded()
    assert [row["completion_ids"] for row in found.rollouts] == [row["completion_ids"] for row in expected.rollouts]
    assert found.steps[0]["loss"] == pytest.approx(expected.steps[0]["loss"], rel=1e-4)

    # The same adapter went on training, and plain PEFT loads it over the same base.
    assert json.loads((found.folder / "final/adapter_config.json").read_text())["base_model_name_or_path"] == student
    before = load_adapted(student, adapters["student.model"]).state_dict()
    after = load_adapted(student, found.folder / "final").state_dict()
    assert before.keys() == after.keys()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if "lora_" in name and "language_model" in name}


def test_each_form_of_a_run_is_its_model_through_a_chain_of_runs(tmp_path, settings):
    """Whole weights, then an adapter over their checkpoint, then that adapter again, then a wider one."""
    stages = [{}, {"student.lora": {"r": 2}}, {}, {"student.lora": {"r": 3}}]
    start = settings["student.model"]
    for number, changes in enumerate(stages):
        result = train(tmp_path / str(number), settings | changes | {"student.model": start}).succeeded()
        run = result.folder
        assert [step["step"] for step in result.steps] == [1, 2]
        # No folder holds the base of these adapters, so their final/ is whole, and plain transformers loads it.
        expected = load_plain(run / "final", torch.float32)(IDS).logits
        assert not torch.allclose(expected, logits_of(start), atol=1e-2)
        start = str(run / "checkpoints/step-000002")
        for holder in (run, run / "final", start):
            torch.testing.assert_close(logits_of(holder), expected, rtol=1e-4, atol=1e-4)
    shutil.rmtree(run / "final")
    torch.testing.assert_close(logits_of(run), expected, rtol=1e-4, atol=1e-4)


def test_a_run_from_an_adapter_resumes_over_that_adapter_only(tmp_path, settings):
    first = train(tmp_path / "first", settings | {"student.lora": {"r": 2}}).succeeded().folder
    before = snapshot(first)
    settings = settings | {
        "student.model": str(first),
        "teacher.model": "ema",
        "teacher.prompt_template": "So {{ prompt }}",
    }
    unbroken = train(tmp_path / "unbroken", settings).succeeded()
    assert (
        load_file(unbroken.folder / "final/adapter_model.safetensors").keys()
        == load_file(first / "final/adapter_model.safetensors").keys()
    )

    train(tmp_path, settings | {"train.steps": 1}).succeeded()
    other = {"student.model": str(first / "checkpoints/step-000001")}
    train(tmp_path, settings | other).refused("student.model has other weights")
    resumed = train(tmp_path, settings).succeeded()
    assert final_weights(resumed.folder) == final_weights(unbroken.folder)
    assert snapshot(first) == before
