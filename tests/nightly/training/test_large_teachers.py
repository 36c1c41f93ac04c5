"""Sharded and offloaded teachers, in the layouts and families that the short suite leaves out."""

from functools import partial

import pytest

from tests.support.checks.training import large_teachers
from tests.support.checks.training.large_teachers import SHARDED, SHARDED_EMA, record_replies
from tests.support.checks.training.runs import NO_CHECKPOINTS, assert_same_final_weights, write_text_task
from tests.support.ema import assert_an_ema_is_right_and_resumes
from tests.support.ranks import train
from tests.support.runs import assert_close, assert_identical
from tests.support.steps import around_each_step

STREAMED = SHARDED | {"train.zero_stage": 3, "eval.gather_weights": False}


@pytest.fixture(scope="module")
def text_run(resumable, tmp_path_factory):
    return resumable | write_text_task(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize(("ranks", "stage"), [(2, 0), (2, 3), (3, 1)])
def test_a_sharded_teacher_gives_the_oracle(tmp_path, base, ranks, stage):
    large_teachers.check_sharded_step(tmp_path, base | {"train.zero_stage": stage}, ranks)


def test_deepspeeds_own_gather_gives_the_same_run(tmp_path, text_run):
    settings = text_run | STREAMED | {"teacher.model": "ema", "data.eval": text_run["data.train"], "train.steps": 2}
    by_deepspeed = train(tmp_path / "deepspeed", settings, 3, prepare=large_teachers.gather_as_a_gpu_does).succeeded()
    assert_identical(by_deepspeed, train(tmp_path, settings, 3).succeeded())


@pytest.mark.parametrize(("ranks", "stage", "prompts"), [(2, 2, 1), (3, 3, 2)])
def test_ranks_without_an_image_or_without_work(tmp_path, base, ranks, stage, prompts):
    large_teachers.check_ranks_without_an_image_or_without_work(tmp_path, base, ranks, stage, prompts)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5", "gemma3"])
def test_experts_recurrent_layers_and_the_plain_path(tmp_path, base, name):
    large_teachers.check_sharded_family(tmp_path, base, name)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"teacher.model": "self", "train.zero_stage": 2}),
        (3, {"teacher.model": "self", "train.zero_stage": 3, "teacher.offload": True}),
        (2, {"train.sequence_parallel_size": 2}),
        (1, {}),
        (2, {"teacher.placement": "auto", "teacher.offload": True, "teacher.model": "self", "train.zero_stage": 3}),
    ],
    ids=["self", "self, shards on the host", "sequence groups", "one rank", "offloaded self"],
)
def test_other_placements(tmp_path, base, ranks, settings):
    large_teachers.check_placement(tmp_path, base | SHARDED | settings, ranks)


def test_streamed_vision_models_decode_the_same_replies(tmp_path, resumable):
    def replies(folder, changes, ranks):
        settings = resumable | NO_CHECKPOINTS | {"train.steps": 1} | changes
        train(folder, settings, ranks, prepare=partial(record_replies, folder)).succeeded()
        return (folder / "replies.txt").read_text()

    whole = replies(tmp_path / "whole", {}, 1)
    assert "\nteacher [" in whole
    assert replies(tmp_path / "streamed", STREAMED, 3) == whole


def test_a_sharded_ema_of_all_weights_is_the_average_on_paper_and_resumes(tmp_path, resumable):
    assert_an_ema_is_right_and_resumes(tmp_path, resumable | {"teacher.placement": "sharded"}, lora=None)


def test_a_sharded_ema_resumes_bit_for_bit_and_on_other_ranks(tmp_path, text_run):
    settings = text_run | SHARDED_EMA
    unbroken = train(tmp_path / "unbroken", settings, 2, prepare=large_teachers.require_only_a_share).succeeded()
    assert_identical(large_teachers.check_resuming_elsewhere(tmp_path / "two", settings, {}, 2, unbroken), unbroken)
    large_teachers.check_resuming_elsewhere(tmp_path / "three", settings, {"train.zero_stage": 3}, 3, unbroken)


def test_a_sharded_ema_of_adapters_is_the_average_on_paper_and_resumes(tmp_path, text_run):
    assert_an_ema_is_right_and_resumes(tmp_path, text_run | {"teacher.placement": "sharded"}, lora={"r": 2})


def require_the_students_shards():
    def wrapper(pipeline, take, _):
        student, teacher = (dict(backbone.decoder.named_parameters()) for backbone in pipeline.models.backbones)
        students_shard = student["layers.0.mlp.up_proj.base_layer.weight"].ds_tensor
        assert teacher["layers.0.mlp.up_proj.weight"].ds_tensor.data_ptr() == students_shard.data_ptr()
        return take()

    around_each_step(wrapper)


def test_lora_steps_under_zero_3_with_a_self_teacher_that_uses_the_students_shards(tmp_path, text_run):
    settings = text_run | NO_CHECKPOINTS | {"teacher.model": "self", "student.lora": {"r": 2}, "train.steps": 3}
    settings["train.activation_checkpointing"] = True
    alone = train(tmp_path / "alone", settings).succeeded()
    sharded = train(tmp_path, settings | SHARDED | {"train.zero_stage": 3}, 2, prepare=require_the_students_shards)
    assert_close(sharded.succeeded(), alone)
    assert_same_final_weights(sharded, alone)
