"""The layouts that the short suite leaves out. Each equals the float64 oracle, and samples the same tokens."""

import pytest

from tests.support.checks.training import exactness
from tests.support.checks.training.exactness import DEEPSPEEDS_DEFAULTS, FROZEN_PROJECTOR, OFFLOAD, fixed_count
from tests.support.checks.training.runs import (
    TRAINED_TOWER,
    assert_same_final_weights,
    check_step,
    final_tensors,
    layout,
    take_revealing_step,
    write_unlike_rows,
)


@pytest.fixture(scope="module")
def rollouts(base, tmp_path_factory):
    return take_revealing_step(tmp_path_factory.mktemp("alone"), base | layout(0)).rollouts


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, fixed_count(0, 4)),
        (1, layout(1, 125)),
        (1, fixed_count(2, 10)),
        (1, layout(3, 400)),
        (2, layout(0)),
        (2, layout(0, 1) | FROZEN_PROJECTOR),
        (2, layout(1, 400) | TRAINED_TOWER),
        (2, layout(2) | OFFLOAD),
        (2, layout(2, 125) | TRAINED_TOWER),
        (2, layout(3) | FROZEN_PROJECTOR),
        (2, layout(3, 125) | TRAINED_TOWER),
        (2, fixed_count(3, 5) | OFFLOAD),
    ],
    ids=str,
)
def test_a_layout_is_the_oracle(tmp_path, base, rollouts, ranks, settings):
    exactness.check_layout(tmp_path, base | settings, ranks, rollouts)


@pytest.mark.parametrize("stage", [1, 2])
def test_deepspeeds_default_buckets_and_thresholds(tmp_path, base, rollouts, stage):
    exactness.check_layout(tmp_path, base | layout(stage, 125), 2, rollouts, DEEPSPEEDS_DEFAULTS)


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1.0), (1, 0.7)])
def test_forward_and_reverse_kl(tmp_path, base, beta, temperature):
    exactness.check_divergence(tmp_path, base, beta, temperature)


def test_idefics3_with_a_trained_tower_as_its_own_teacher(tmp_path, base):
    settings = base | layout(3, 200) | {"student.freeze": []}
    exactness.check_smolvlm_as_its_own_teacher(tmp_path, settings, "Idefics3", ranks=2)


@pytest.mark.parametrize("stage", [0, 3])
def test_lora_with_the_initial_weights_as_teacher(tmp_path, base, stage):
    exactness.check_lora_step(tmp_path, base, stage)


@pytest.mark.parametrize(("prompts", "stage"), [(1, 0), (1, 3), (2, 1), (2, 2)])
def test_a_rank_without_work_or_without_an_image_stays_in_step(tmp_path, base, prompts, stage):
    check_step(tmp_path, base | layout(stage) | write_unlike_rows(tmp_path, prompts), 2)


@pytest.mark.parametrize("stage", [0, 2])
def test_one_rank_stops_after_one_token(tmp_path, base, stage):
    exactness.check_one_rank_stops_after_one_token(tmp_path, base, stage)


@pytest.fixture(scope="module")
def several_steps_alone(base, tmp_path_factory):
    return exactness.train_several_steps(tmp_path_factory.mktemp("several"), base | layout(0))


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (2, True), (3, True)])
def test_several_steps_end_in_the_same_weights(tmp_path, base, several_steps_alone, stage, offload):
    settings = base | layout(stage, 150) | {"train.offload_optimizer": offload}
    exactness.check_several_steps(tmp_path, settings, several_steps_alone)


@pytest.mark.parametrize("freeze", [[], ["vision_tower", "projector"]], ids=["all adapted", "decoder only"])
def test_several_lora_steps_under_zero_3_end_in_the_same_adapters(tmp_path, base, freeze):
    settings = base | {"student.lora": {"r": 2}, "student.freeze": freeze, "train.activation_checkpointing": True}
    alone = exactness.train_several_steps(tmp_path / "alone", settings | layout(0))
    result = exactness.train_several_steps(tmp_path, settings | layout(3, 400), 2)

    adapters = final_tensors(alone)
    assert all(weight.any() for weight in adapters.values())
    assert any("vision_tower" in name for name in adapters) == (not freeze)
    assert result.rollouts == alone.rollouts
    assert_same_final_weights(result, alone)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_bfloat16_is_close_to_the_oracle(tmp_path, base, stage):
    exactness.check_bfloat16_step(tmp_path, base, stage)


def test_steps_too_small_for_bfloat16_add_up_under_deepspeed(tmp_path, base):
    exactness.check_steps_too_small_for_bfloat16_add_up(tmp_path, base, stage=2)
