"""Layout never changes the maths: every layout equals the float64 reference, and samples the same tokens."""

from collections import Counter

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_json, write_picture, write_rows
from tests.support.gradients import REVEALING_STEP, assert_gradients_match, assert_step_matches, gradient_from
from tests.support.oracle import load_plain, reference_step
from tests.support.ranks import train

STAGES = [0, 1, 2, 3]
# Everything in one micro-batch; several groups in each; groups split; every sample over the budget.
BUDGETS = [16384, 400, 125, 1]


@pytest.fixture(scope="module")
def rollouts(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), base | {"train.zero_stage": 0}).succeeded().rollouts


@pytest.fixture(scope="module")
def reference(student, teacher, rows, rollouts):
    return reference_step(student, teacher, rows, rollouts)


@pytest.fixture
def check(tmp_path, base, student, rollouts, reference):
    def run(settings, ranks, environment=None, **comparison):
        result = train(tmp_path, base | REVEALING_STEP | settings, ranks, environment).succeeded()
        assert result.rollouts == rollouts
        assert_step_matches(result, student, reference, **comparison)
        return result

    return run


def test_every_row_is_sampled_as_often_as_asked_at_unequal_lengths(rollouts):
    assert Counter(rollout["id"] for rollout in rollouts) == {f"r{n}": 3 for n in range(7)}
    assert {1, 8} < {len(rollout["completion_ids"]) for rollout in rollouts}


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_token_budgets(check, ranks, stage, budget):
    result = check({"train.zero_stage": stage, "train.max_tokens_per_micro_batch": budget}, ranks)
    assert (result.steps[0]["micro_batches"] == 1) == (budget == 16384)
    assert f"on {ranks} rank(s), under {f'DeepSpeed ZeRO-{stage}' if stage else 'plain'}" in result.output


@pytest.mark.parametrize(("ranks", "stage", "count"), [(1, 0, 4), (1, 2, 10), (2, 1, 2), (2, 3, 5)])
def test_fixed_micro_batch_counts(check, ranks, stage, count):
    result = check({"train.zero_stage": stage, "train.gradient_accumulation_steps": count}, ranks)
    assert result.steps[0]["micro_batches"] == count


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_optimizer_offload(check, stage):
    check({"train.zero_stage": stage, "train.offload_optimizer": True, "train.max_tokens_per_micro_batch": 200}, 2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_default_buckets_and_thresholds(check, stage):
    settings = {"train.zero_stage": stage, "train.max_tokens_per_micro_batch": 125}
    check(settings, 2, environment={"ACCELERATE_DEEPSPEED_CONFIG_FILE": None})


@pytest.mark.parametrize("stage", STAGES)
def test_a_trained_tower_with_activation_checkpointing(check, stage):
    settings = {"student.freeze": [], "train.activation_checkpointing": True, "train.max_tokens_per_micro_batch": 125}
    check(settings | {"train.zero_stage": stage}, 2, frozen=())


@pytest.mark.parametrize("stage", [0, 3])
def test_a_frozen_projector(check, stage):
    settings = {"student.freeze": ["vision_tower", "projector"], "train.max_tokens_per_micro_batch": 125}
    check(settings | {"train.zero_stage": stage}, 2, frozen=("vision_tower", "projector", "image_newline"))


def test_small_loss_chunks_and_sampling_batches(check):
    check({"loss.chunk_tokens": 5, "rollout.max_cache_tokens": 300, "train.vision_cache_mb": 0}, 1)


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1.0), (1, 0.7), (0.1, 2.0)])
def test_other_divergences(tmp_path, base, student, teacher, rows, beta, temperature):
    result = train(tmp_path, base | REVEALING_STEP | {"loss.beta": beta, "loss.temperature": temperature}).succeeded()
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts, beta, temperature))


@pytest.mark.parametrize(("ranks", "stage", "freeze"), [(1, 0, ["vision_tower"]), (2, 3, [])])
def test_smolvlm_as_its_own_teacher(tmp_path, base, smol, rows, ranks, stage, freeze):
    settings = {"student.model": smol, "teacher.model": "self", "student.freeze": freeze, "train.zero_stage": stage}
    settings["train.max_tokens_per_micro_batch"] = 200
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    reference = reference_step(smol, smol, rows, result.rollouts)
    assert_step_matches(result, smol, reference, frozen=("vision_model",) if freeze else ())


@pytest.mark.parametrize("stage", STAGES)
def test_lora_with_the_initial_weights_as_teacher(tmp_path, base, student, rows, stage):
    settings = {"teacher.model": "self", "student.lora": {"r": 4, "alpha": 8}, "train.zero_stage": stage}
    settings |= {"train.max_tokens_per_micro_batch": 125, "train.activation_checkpointing": True}
    result = train(tmp_path, base | REVEALING_STEP | settings, 2).succeeded()

    # B starts at zero, so the first step leaves A as it was drawn and makes B the revealed gradient.
    adapted = PeftModel.from_pretrained(load_plain(student), result.folder / "final", is_trainable=True).double().eval()
    ups = {name: weight for name, weight in adapted.named_parameters() if "lora_B" in name}
    found = {name: gradient_from(weight.detach().clone()) for name, weight in ups.items()}
    for weight in ups.values():
        weight.data.zero_()
    metrics, gradients = reference_step(student, student, rows, result.rollouts, student=adapted)
    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert_gradients_match(found, {name: gradients[name] for name in ups})
    assert any("projector" in name for name in ups) and not any("vision_tower" in name for name in ups)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("prompts", [1, 2], ids=["a rank has nothing", "a rank has no image"])
def test_ranks_with_unlike_work_stay_in_step(tmp_path, base, student, teacher, stage, prompts):
    both = [{"id": "a", "prompt": "What?", "images": [write_picture(tmp_path / "a.png", 70, 50)]}]
    rows = write_rows(tmp_path / "rows.jsonl", [*both, {"id": "b", "prompt": "Hm?"}][:prompts])
    settings = {"data.train": rows, "train.prompts_per_step": prompts, "student.freeze": [], "train.zero_stage": stage}
    result = train(tmp_path, base | REVEALING_STEP | settings, 2).succeeded()
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), frozen=())


@pytest.mark.parametrize("stage", STAGES)
def test_one_rank_stops_after_one_token(tmp_path, base, student, rows, stage):
    greedy = base | {"rollout.temperature": 0, "train.prompts_per_step": 2, "data.shuffle": False}
    greedy["rollout.samples_per_prompt"] = 1
    early = copy_checkpoint(student, tmp_path / "early")
    with edited_json(f"{early}/generation_config.json") as generation:
        generation["eos_token_id"] = []
    first, _ = train(tmp_path / "probe", greedy | {"student.model": early}).succeeded().rollouts
    with edited_json(f"{early}/generation_config.json") as generation:
        generation["eos_token_id"] = first["completion_ids"][0]
    result = train(tmp_path, greedy | {"student.model": early, "train.zero_stage": stage}, 2).succeeded()
    assert [len(rollout["completion_ids"]) for rollout in result.rollouts] == [1, 8]


def test_the_first_eos_is_trained_when_it_is_also_the_pad_id(tmp_path, base, teacher, rows):
    tokenizer = checkpoints.byte_tokenizer(pad_token="<|im_end|>")
    student = checkpoints.llava_onevision(tmp_path / "student", tokenizer=tokenizer)
    settings = {"student.model": student, "rollout.max_new_tokens": 60, "rollout.temperature": 5}
    result = train(tmp_path, base | REVEALING_STEP | settings).succeeded()
    stopped = [ids for rollout in result.rollouts if checkpoints.EOS in (ids := rollout["completion_ids"])]
    assert stopped and all(ids.index(checkpoints.EOS) == len(ids) - 1 for ids in stopped)
    assert result.steps[0]["completion/eos_rate"] == pytest.approx(len(stopped) / 21)
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts))


@pytest.fixture(scope="module")
def longer_run(base, rows):
    """Four steps with clipping, decay and evaluation. Adam's epsilon is raised so that it does not magnify rounding."""
    return base | {
        "teacher.model": "self",
        "data.eval": rows,
        "train.steps": 4,
        "train.prompts_per_step": 5,
        "train.eval_every": 2,
        "train.learning_rate": 1e-2,
        "train.adam_epsilon": 1e-3,
        "train.weight_decay": 0.1,
        "train.max_grad_norm": 0.05,
        "train.warmup_steps": 2,
        "train.lr_schedule": "cosine",
    }


@pytest.fixture(scope="module")
def longer_plain(longer_run, tmp_path_factory):
    return train(tmp_path_factory.mktemp("longer"), longer_run | {"train.zero_stage": 0}).succeeded()


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (2, True), (3, False), (3, True)])
def test_several_steps_end_in_the_same_weights(tmp_path, longer_run, longer_plain, stage, offload):
    layout = {"train.zero_stage": stage, "train.offload_optimizer": offload, "train.max_tokens_per_micro_batch": 150}
    result = train(tmp_path, longer_run | layout, 2).succeeded()
    assert result.rollouts == longer_plain.rollouts
    for name in ("loss", "grad_norm", "learning_rate"):
        assert [step[name] for step in result.steps] == pytest.approx([s[name] for s in longer_plain.steps], rel=1e-4)
    assert all(step["grad_norm"] > 0.05 for step in result.steps)
    found, expected = (load_file(run.folder / "final/model.safetensors") for run in (result, longer_plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("freeze", [[], ["vision_tower", "projector"]], ids=["all adapted", "decoder only"])
def test_several_lora_steps_under_zero_3_end_in_the_same_adapters(tmp_path, longer_run, freeze):
    settings = longer_run | {"student.lora": {"r": 2}, "student.freeze": freeze, "train.activation_checkpointing": True}
    plain = train(tmp_path / "plain", settings | {"train.zero_stage": 0}).succeeded()
    result = train(tmp_path, settings | {"train.zero_stage": 3, "train.max_tokens_per_micro_batch": 150}, 2).succeeded()
    assert result.rollouts == plain.rollouts
    found, expected = (load_file(run.folder / "final/adapter_model.safetensors") for run in (result, plain))
    assert all(weight.any() for weight in expected.values())
    assert any("vision_tower" in name for name in expected) == (not freeze)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("stage", STAGES)
def test_bfloat16_is_close_to_the_reference(tmp_path, base, student, teacher, rows, stage):
    settings = {"student.dtype": "bfloat16", "train.zero_stage": stage, "train.max_tokens_per_micro_batch": 200}
    result = train(tmp_path, base | settings, 2).succeeded()
    metrics, gradients = reference_step(student, teacher, rows, result.rollouts)
    norm = torch.cat([each.flatten() for name, each in gradients.items() if "vision_tower" not in name]).norm()
    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=0.02)
    assert result.steps[0]["grad_norm"] == pytest.approx(norm.item(), rel=0.05)


@pytest.mark.parametrize("stage", [0, 2])
def test_steps_too_small_for_bfloat16_add_up(tmp_path, base, student, stage):
    settings = {"student.dtype": "bfloat16", "train.zero_stage": stage, "train.steps": 12, "train.learning_rate": 1e-3}
    result = train(tmp_path, base | settings).succeeded()
    # A norm's weights start at 1, where bfloat16 values are 0.004 apart.
    assert (load_plain(result.folder / "final").model.language_model.norm.weight != 1).any()
