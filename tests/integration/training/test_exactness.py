"""Layout never changes the maths: every layout equals the float64 oracle, and samples the same tokens."""

from collections import Counter

import pytest

from tests.support import checkpoints
from tests.support.checks.training import exactness
from tests.support.checks.training.exactness import DEEPSPEEDS_DEFAULTS, FROZEN_PROJECTOR, OFFLOAD, fixed_count
from tests.support.checks.training.runs import (
    TRAINED_TOWER,
    check_step,
    layout,
    oracle_for,
    take_revealing_step,
    write_unlike_rows,
)
from tests.support.gradients import assert_step_matches

SMALL_BUFFERS = {"loss.chunk_tokens": 5, "rollout.max_cache_tokens": 300, "train.vision_cache_mb": 0}


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    """One process, without DeepSpeed, and with the whole step in one micro-batch."""
    return take_revealing_step(tmp_path_factory.mktemp("alone"), base | layout(0))


def test_every_row_is_sampled_as_often_as_asked_at_unequal_lengths(alone):
    assert Counter(rollout["id"] for rollout in alone.rollouts) == {f"r{n}": 3 for n in range(7)}
    assert {1, 8} < {len(rollout["completion_ids"]) for rollout in alone.rollouts}


def test_one_micro_batch_in_one_process_is_the_oracle(base, student, alone):
    assert alone.steps[0]["micro_batches"] == 1
    assert "on 1 rank(s), under plain" in alone.output
    assert_step_matches(alone, student, oracle_for(base, alone.rollouts))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, layout(2, 1) | SMALL_BUFFERS, id="one rank, every sample over the budget, small buffers"),
        pytest.param(2, layout(0, 125) | TRAINED_TOWER, id="DDP, split groups, a trained tower"),
        pytest.param(2, fixed_count(1, 2) | OFFLOAD, id="ZeRO-1, a fixed count, offload"),
        pytest.param(2, layout(2, 400), id="ZeRO-2, several groups in a micro-batch"),
        pytest.param(2, layout(3, 400) | TRAINED_TOWER, id="ZeRO-3, a trained tower"),
    ],
)
def test_a_layout_is_the_oracle(tmp_path, base, alone, ranks, settings):
    exactness.check_layout(tmp_path, base | settings, ranks, alone.rollouts)


def test_a_frozen_projector_under_deepspeeds_default_buckets_and_thresholds(tmp_path, base, alone):
    settings = base | layout(3, 400) | FROZEN_PROJECTOR
    exactness.check_layout(tmp_path, settings, 2, alone.rollouts, DEEPSPEEDS_DEFAULTS)


def test_another_beta_and_temperature(tmp_path, base):
    exactness.check_divergence(tmp_path, base, beta=0.1, temperature=2.0)


def test_smolvlm_as_its_own_teacher(tmp_path, base):
    exactness.check_smolvlm_as_its_own_teacher(tmp_path, base | layout(0, 200), "SmolVLM", ranks=1)


def test_lora_with_the_initial_weights_as_teacher(tmp_path, base):
    exactness.check_lora_step(tmp_path, base, stage=2)


@pytest.mark.parametrize(
    ("prompts", "stage"), [(1, 2), (2, 3)], ids=["a rank has nothing, ZeRO-2", "a rank has no image, ZeRO-3"]
)
def test_ranks_with_unlike_work_stay_in_step(tmp_path, base, prompts, stage):
    check_step(tmp_path, base | layout(stage) | write_unlike_rows(tmp_path, prompts), 2)


def test_one_rank_stops_after_one_token(tmp_path, base):
    exactness.check_one_rank_stops_after_one_token(tmp_path, base, stage=3)


def test_the_first_eos_is_trained_when_it_is_also_the_pad_id(tmp_path, base):
    tokenizer = checkpoints.byte_tokenizer(pad_token="<|im_end|>")
    student = checkpoints.llava_onevision(tmp_path / "student", tokenizer=tokenizer)
    settings = {"student.model": student, "rollout.max_new_tokens": 60, "rollout.temperature": 5}
    result = check_step(tmp_path, base | settings)

    completions = [rollout["completion_ids"] for rollout in result.rollouts]
    stopped = [ids for ids in completions if checkpoints.EOS in ids]
    assert stopped
    assert all(ids.index(checkpoints.EOS) == len(ids) - 1 for ids in stopped)
    assert result.steps[0]["completion/eos_rate"] == pytest.approx(len(stopped) / 21)


def test_several_steps_under_zero_3_end_in_the_same_weights(tmp_path, base):
    alone = exactness.train_several_steps(tmp_path / "alone", base | layout(0))
    exactness.check_several_steps(tmp_path, base | layout(3, 250), alone)


def test_bfloat16_is_close_to_the_oracle(tmp_path, base):
    exactness.check_bfloat16_step(tmp_path, base, stage=2)


def test_steps_too_small_for_bfloat16_add_up(tmp_path, base):
    exactness.check_steps_too_small_for_bfloat16_add_up(tmp_path, base, stage=0)
