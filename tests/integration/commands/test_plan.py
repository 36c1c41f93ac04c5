"""`opsd plan`, and the settings that are `auto`."""

import json
import os
import re
from functools import partial

import pytest
import torch
import yaml

from opsd.models import PretrainedModel
from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_json, write_rows
from tests.support.interruptions import train_until
from tests.support.published import ASSEMBLED, without_weights
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_close, assert_identical

AUTO = dict.fromkeys(
    ("train.max_tokens_per_micro_batch", "rollout.max_cache_tokens", "train.activation_checkpointing"), "auto"
)


def plan(folder, settings, gpus=8, memory=80, *flags):
    arguments = ["plan", "--config", write_config(folder, settings), "--gpus", str(gpus), "--gpu-memory", str(memory)]
    result = run_ranks(folder, [*arguments, *flags])
    return result if result.status else result.output


def planned(folder, settings, gpus=8, memory=80, *flags):
    output = plan(folder, settings, gpus, memory, "--json", *flags)
    return json.loads(output[output.index("{\n") :])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A student of 0.8B weights and a teacher of 4.1B, of which only the configs exist."""
    folder = tmp_path_factory.mktemp("wide")
    tiny = checkpoints.text_model(folder / "tiny")

    def widened(name, hidden):
        copy = copy_checkpoint(tiny, folder / name)
        (folder / name / "model.safetensors").unlink()
        sizes = {"hidden_size": hidden, "intermediate_size": 16 * hidden, "num_hidden_layers": 4, "head_dim": 128}
        with edited_json(f"{copy}/config.json") as config:
            config.update(sizes)
        return copy

    rows = write_rows(folder / "rows.jsonl", [{"prompt": "?" * 500, "answer": "4"}])
    settings = {
        "student.model": widened("student", 2048),
        "teacher.model": widened("teacher", 4608),
        "data.train": rows,
    }
    return settings | {"rollout.samples_per_prompt": 4, "rollout.max_new_tokens": 1024, "train.prompts_per_step": 64}


def test_the_parts_add_up_and_follow_the_layout(tmp_path, wide):
    whole = planned(tmp_path, wide)
    (first, *_), weights = whole["devices"], whole["checkpoint_gb"] / 12
    assert len(whole["devices"]) == 8 and sum(first["parts_gb"].values()) == pytest.approx(whole["peak_gb"], abs=1e-4)
    assert first["parts_gb"]["weights"] == pytest.approx(2 * weights) and whole["fits"]
    assert first["parts_gb"]["optimizer"] == pytest.approx(12 * weights / 8, rel=1e-4)
    tokens = 64 * (524 + 4096)
    assert whole["step_flops"]["training"] == pytest.approx(6e9 * weights * tokens, rel=0.1)
    sharded = planned(tmp_path, wide | {"teacher.placement": "sharded"})["devices"][0]["parts_gb"]
    assert sharded["teachers"] < 0.25 * first["parts_gb"]["teachers"]
    assert not (tmp_path / "run").exists()


def test_teachers_on_gpus_of_their_own_and_in_host_memory(tmp_path, wide):
    spanning = planned(tmp_path, wide | {"teacher.placement": "span"}, 4, 80, "--ranks", "1")
    student, *others = (each["parts_gb"] for each in spanning["devices"])
    assert student["teachers"] < 0.5 and [each["weights"] for each in others] == [0, 0, 0]
    offloaded = planned(tmp_path, wide | {"teacher.offload": True}, 1)
    assert offloaded["host_gb"] - spanning["host_gb"] == pytest.approx(
        sum(each["teachers"] for each in others), rel=0.01
    )


@pytest.mark.parametrize("memory", [24, 8, 3])
def test_the_suggested_change_fits_and_each_part_of_it_is_needed(tmp_path, wide, memory):
    found = planned(tmp_path, wide, 8, memory)
    change = found["suggestion"]["settings"]
    assert not found["fits"] and found["peak_gb"] > memory
    served = {"rollout.url": "127.0.0.1:1"} if "rollout.engine" in change else {}
    after = planned(tmp_path, wide | change | served, 8, memory)
    assert after["fits"] and after["peak_gb"] == found["suggestion"]["peak_gb"] and after["suggestion"] is None
    for key in list(change)[:2]:
        assert not planned(tmp_path, wide | served | {k: v for k, v in change.items() if k != key}, 8, memory)["fits"]


def test_a_suggestion_leaves_auto_as_it_is_and_room_for_it(tmp_path, wide):
    found = planned(tmp_path, wide | AUTO, 8, 8)
    change = found["suggestion"]["settings"]
    after = planned(tmp_path, wide | AUTO | change, 8, 8)
    assert not found["fits"] and change.keys().isdisjoint(AUTO) and after["peak_gb"] == found["suggestion"]["peak_gb"]
    assert after["fits"] and after["auto"]["rollout.max_cache_tokens"] > found["auto"]["rollout.max_cache_tokens"]


def test_vllm_is_suggested_where_the_whole_student_does_not_fit(tmp_path, wide):
    settings = wide | {"student.model": wide["teacher.model"], "teacher.model": "self", "rollout.max_new_tokens": 64}
    said = plan(tmp_path, settings, 64, 7)
    assert re.search("It does not fit.*--train.zero_stage 3.*--rollout.engine vllm.*whole weights", said, re.S), said
    assert "No change of layout fits" in plan(tmp_path, settings, 1, 1)


def test_auto_takes_more_of_a_larger_gpu(tmp_path, wide):
    small, large = (planned(tmp_path, wide | AUTO, 8, memory) for memory in (16, 141))
    assert small["fits"] and large["fits"]
    assert small["auto"]["train.max_tokens_per_micro_batch"] < large["auto"]["train.max_tokens_per_micro_batch"]
    assert [each["auto"]["train.activation_checkpointing"] for each in (small, large)] == [True, False]


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ({}, ["--nodes", "3"], "do not divide among 3 node(s)"),
        ({"train.sequence_parallel_size": 3}, [], "train.sequence_parallel_size is 3"),
        ({"train.max_tokens_per_micro_batch": "big"}, [], "should be a whole number above 0, or auto"),
        ({"teacher.url": "127.0.0.1:1"}, [], "loss.top_k"),
    ],
)
def test_a_mistake(tmp_path, wide, settings, flags, words):
    plan(tmp_path, wide | settings, 8, 80, *flags).refused(words)


def with_memory(size):
    from opsd.setup import auto_settings

    auto_settings.device_memory = lambda _: size


def test_auto_changes_no_result_and_is_settled_anew_by_each_job(tmp_path, resumable, unbroken):
    roomy = train(tmp_path / "roomy", resumable | AUTO, 2).succeeded()
    assert "train.activation_checkpointing is false" in roomy.output and roomy.steps[0]["micro_batches"] == 1
    assert_close(roomy, unbroken)
    assert yaml.safe_load((roomy.folder / "config.yaml").read_text())["rollout"]["max_cache_tokens"] == "auto"
    train_until(2, tmp_path / "same", resumable | AUTO, 2)
    assert_identical(train(tmp_path / "same", resumable | AUTO, 2).succeeded(), roomy)
    train_until(2, tmp_path, resumable | AUTO)
    tight = train(tmp_path, resumable | AUTO, prepare=partial(with_memory, 1e6)).succeeded()
    assert "train.activation_checkpointing is true" in tight.output and "may not fit" in tight.output
    assert tight.steps[-1]["micro_batches"] > 1
    assert_close(tight, unbroken)


def with_a_fuller_second_node():
    """As if its teachers had no free GPU to go to."""
    from opsd.planning import memory

    if os.environ["RANK"] == "1":
        memory._RESERVE = 1e9


def test_nodes_that_differ_all_take_the_leanest_values(tmp_path, resumable, unbroken):
    settings = resumable | AUTO | {"train.zero_stage": 3, "train.rank_timeout": 30}
    mixed = train(tmp_path, settings, 2, prepare=with_a_fuller_second_node).succeeded()
    assert "max_tokens_per_micro_batch is 256" in mixed.output and "checkpointing is true" in mixed.output
    assert "may not fit" in mixed.output
    assert_close(mixed, unbroken)


@pytest.mark.parametrize("name", ASSEMBLED)
def test_an_assembled_config_has_the_published_number_of_weights(tmp_path, name):
    model = PretrainedModel.open("student", without_weights(name, tmp_path), {}).skeleton(torch.bfloat16)
    assert round(sum(map(torch.numel, model.parameters())) / 1e9, 1) == ASSEMBLED[name]["billions"]
