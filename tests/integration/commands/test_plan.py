"""`opsd plan`, and the settings that are `auto`."""

import re
from functools import partial

import pytest
import torch
import yaml

from opsd.commands.plan import describe, summary
from opsd.distributed import Topology, single_process_world
from opsd.planning import Cluster, Workload
from opsd.preprocessing import open_inputs
from tests.support.checks.commands.plan_command import (
    AUTO,
    FIXED,
    check_the_published_number_of_weights,
    check_the_suggested_change_fits_and_is_needed,
    plan,
    planned,
    wide_settings,
)
from tests.support.interruptions import train_until
from tests.support.parts import make_config
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_close


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return wide_settings(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def plan_of(wide, tmp_path_factory):
    """Plans for eight GPUs in this process. The models are traced once, since no layout changes what they take."""
    config = make_config(wide)
    inputs = open_inputs(config, single_process_world(), tmp_path_factory.mktemp("charts"), training_ranks=8)
    workload = Workload.of(inputs, config, torch.bfloat16)
    topology = Topology(8, tuple(torch.device("cuda", index) for index in range(8)))

    def plan_of(settings, memory):
        return summary(workload, make_config(settings), Cluster(topology, 8, memory * 1e9))

    return plan_of


def test_the_parts_add_up_and_follow_the_layout(tmp_path, wide, plan_of):
    whole = planned(tmp_path, wide | FIXED)
    (first, *_), weights = whole["devices"], whole["checkpoint_gb"] / 12
    assert len(whole["devices"]) == 8 and sum(first["parts_gb"].values()) == pytest.approx(whole["peak_gb"], abs=1e-4)
    assert first["parts_gb"]["weights"] == pytest.approx(2 * weights) and whole["fits"]
    assert first["parts_gb"]["optimizer"] == pytest.approx(12 * weights / 8, rel=1e-4)
    tokens = 64 * (524 + 4096)
    assert whole["step_flops"]["training"] == pytest.approx(6e9 * weights * tokens, rel=0.1)
    sharded = plan_of(wide | FIXED | {"teacher.placement": "sharded"}, memory=80)["devices"][0]["parts_gb"]
    assert sharded["teachers"] < 0.25 * first["parts_gb"]["teachers"]
    assert not (tmp_path / "run").exists()


def test_teachers_on_gpus_of_their_own_and_in_host_memory(tmp_path, wide):
    spanning = planned(tmp_path, wide | FIXED | {"teacher.placement": "span"}, 4, 80, "--ranks", "1")
    student, *others = (each["parts_gb"] for each in spanning["devices"])
    assert student["teachers"] < 0.5 and [each["weights"] for each in others] == [0, 0, 0]
    offloaded = planned(tmp_path, wide | {"teacher.offload": True}, 1)
    assert offloaded["host_gb"] - spanning["host_gb"] == pytest.approx(
        sum(each["teachers"] for each in others), rel=0.01
    )


def test_the_suggested_change_fits_and_each_part_of_it_is_needed(wide, plan_of):
    check_the_suggested_change_fits_and_is_needed(plan_of, wide, memory=10)


def test_a_suggestion_leaves_auto_as_it_is_and_room_for_it(wide, plan_of):
    found = plan_of(wide | AUTO, memory=10)
    change = found["suggestion"]["settings"]
    after = plan_of(wide | AUTO | change, memory=10)
    assert not found["fits"] and change.keys().isdisjoint(AUTO) and after["peak_gb"] == found["suggestion"]["peak_gb"]
    assert after["fits"] and after["auto"]["rollout.max_cache_tokens"] > found["auto"]["rollout.max_cache_tokens"]


def test_vllm_is_suggested_where_the_whole_student_does_not_fit(tmp_path, wide):
    settings = wide | {"student.model": wide["teacher.model"], "teacher.model": "self", "rollout.max_new_tokens": 64}
    said = plan(tmp_path, settings, 64, 9).succeeded().output
    assert re.search("It does not fit.*--train.zero_stage 3.*--rollout.engine vllm.*whole weights", said, re.S), said


def test_nothing_is_suggested_where_no_layout_fits(wide, plan_of):
    hopeless = plan_of(wide, memory=0.1)
    assert hopeless["suggestion"] is None
    assert "No change of layout fits" in describe(hopeless)


def test_auto_takes_more_of_a_larger_gpu(wide, plan_of):
    small = plan_of(wide | AUTO, memory=18)
    large = plan_of(wide | AUTO, memory=141)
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


def with_memory(size, available=None):
    from opsd.setup import device_memory

    device_memory.device_memory = lambda _: device_memory.DeviceMemory(size, available or size)


def with_a_gpus_defaults():
    from opsd.setup import auto_settings

    auto_settings._has_gpus = lambda _: True


def with_a_model_that_cannot_be_traced():
    from opsd.planning.profile import Profile

    def needs_values(*_, **__):
        raise NotImplementedError("Cannot copy out of meta tensor")

    with_a_gpus_defaults()
    Profile._trace = needs_values


def test_auto_changes_no_result_and_is_settled_anew_by_each_job(tmp_path, resumable, unbroken):
    roomy = train_until(5, tmp_path, resumable | AUTO)
    assert "train.activation_checkpointing is false" in roomy.output
    assert roomy.steps[0]["micro_batches"] == 1
    assert yaml.safe_load((roomy.folder / "config.yaml").read_text())["rollout"]["max_cache_tokens"] == "auto"

    tight = train(tmp_path, resumable | AUTO, prepare=partial(with_memory, 1e6)).succeeded()
    assert "train.activation_checkpointing is true" in tight.output
    assert "may not fit" in tight.output
    assert tight.steps[-1]["micro_batches"] > 1
    assert_close(tight, unbroken)


def test_a_resumed_job_keeps_to_the_memory_that_others_left_the_last_one(tmp_path, resumable):
    def values_of(result):
        return re.search(r"For .* GB, .*", result.output)[0]

    settings = resumable | AUTO | {"train.lr_schedule": "constant", "data.eval": None}
    crowded = train(tmp_path, settings | {"train.steps": 1}, prepare=partial(with_memory, 8e9, 1e6)).succeeded()
    alone = train(tmp_path, settings | {"train.steps": 2}, prepare=partial(with_memory, 8e9)).succeeded()
    assert "train.activation_checkpointing is true" in values_of(crowded)
    assert values_of(alone) == values_of(crowded)


def test_a_cpu_does_not_plan_unless_it_is_asked_to(unbroken):
    assert "planned peak" not in unbroken.output
    assert yaml.safe_load((unbroken.folder / "config.yaml").read_text())["loss"]["chunk_tokens"] is None


def test_a_model_that_cannot_be_traced_trains_with_lean_values(tmp_path, base):
    result = train(tmp_path, base, prepare=with_a_model_that_cannot_be_traced).succeeded()
    assert re.search("warning: The run cannot be planned: .*Cannot copy out of meta tensor", result.output)
    assert "train.max_tokens_per_micro_batch is 4096" in result.output
    assert result.steps


@pytest.mark.parametrize("command", ["eval", "probe"])
def test_commands_that_only_sample_plan_their_cache(tmp_path, resumable, command):
    arguments = [command, "--config", write_config(tmp_path, resumable)]
    result = run_ranks(tmp_path, arguments, prepare=with_a_gpus_defaults).succeeded()
    assert re.search(r" rollout.max_cache_tokens is \d+\. The planned peak", result.output), result.output


def test_an_assembled_config_has_the_published_number_of_weights(tmp_path):
    check_the_published_number_of_weights(tmp_path, "Qwen3-VL-8B-Instruct")
