"""A row divided among real ranks gives the float64 oracle's loss and gradients, and the same samples."""

import json
from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.checks.training import sequence_parallel
from tests.support.checks.training.runs import (
    NO_CHECKPOINTS,
    TRAINED_TOWER,
    layout,
    take_revealing_step,
    write_text_task,
)
from tests.support.checks.training.sequence_parallel import DIVIDED
from tests.support.ranks import train
from tests.support.runs import assert_close


@pytest.fixture(scope="module")
def rollouts(base, tmp_path_factory):
    return take_revealing_step(tmp_path_factory.mktemp("alone"), base).rollouts


@pytest.fixture(scope="module")
def text_task(tmp_path_factory):
    return write_text_task(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(4, layout(2, 400), id="two groups, ZeRO-2, a frozen tower"),
        pytest.param(2, layout(3) | TRAINED_TOWER, id="one group, ZeRO-3, a trained tower"),
    ],
)
def test_a_step_matches_the_oracle(tmp_path, base, rollouts, ranks, settings):
    sequence_parallel.check_divided_step(tmp_path, base | settings, ranks, 2, rollouts)


def test_qwen3_vl_with_experts_images_and_videos(tmp_path, base):
    build = partial(checkpoints.qwen3_vl, model_type="qwen3_vl_moe")
    sequence_parallel.check_family(tmp_path, base, build, ("image", "video"))


def test_key_heads_that_the_ranks_do_not_divide(tmp_path, base):
    sequence_parallel.check_key_heads_that_the_ranks_do_not_divide(tmp_path, base, new_tokens=5)


def divergences_in_the_report(result, step):
    record = json.loads((result.folder / f"samples/step-{step:06}.json").read_text())
    completions = [completion for example in record["examples"] for completion in example["completions"]]
    return [token["divergence"] for completion in completions for token in completion["tokens"]]


def test_a_run_with_evaluation_can_be_divided_from_its_checkpoint_on(tmp_path, resumable, text_task):
    settings = resumable | text_task | {"data.eval": text_task["data.train"], "train.eval_every": 2, "train.steps": 4}
    settings |= {"train.lr_schedule": "constant", "teacher.model": "ema", "train.zero_stage": 3}
    whole = train(tmp_path / "whole", settings).succeeded()
    train(tmp_path, settings | {"train.steps": 2}).succeeded()
    divided = train(tmp_path, settings | DIVIDED, 2).succeeded()

    assert_close(divided, whole)
    accuracies = [line["eval/accuracy"] for line in whole.evaluations]
    assert [line["eval/accuracy"] for line in divided.evaluations] == accuracies
    assert divergences_in_the_report(divided, 4) == pytest.approx(divergences_in_the_report(whole, 4), rel=2e-3)


def test_a_groups_first_rank_decides_the_rewards(tmp_path, base, text_task):
    settings = base | text_task | NO_CHECKPOINTS
    settings |= {"loss.routing": "grpo", "reward.functions": ["tests.support.rewards:of_this_rank"]}
    assert_close(train(tmp_path, settings | DIVIDED, 2).succeeded(), train(tmp_path / "alone", settings).succeeded())


@pytest.mark.parametrize(
    ("ranks", "size", "teachers_heads", "phrases"),
    [
        (3, 3, 4, ("the student's 4 attention heads", "can be 1.")),
        (2, 2, 3, ("the teacher's 3 attention heads", "can be 1.")),
        (2, 4, 4, ("the 2 rank(s)", "can be 1 or 2.")),
    ],
)
def test_a_size_that_does_not_divide_is_refused_at_the_start(tmp_path, base, ranks, size, teachers_heads, phrases):
    heads = {"num_attention_heads": teachers_heads, "num_key_value_heads": 1}
    teacher = checkpoints.llava_onevision(tmp_path / "teacher", hidden=48, text_changes=heads)
    result = train(tmp_path, base | {"teacher.model": teacher, "train.sequence_parallel_size": size}, ranks)
    assert "Checking" not in result.refused(f"train.sequence_parallel_size is {size}", *phrases).output
