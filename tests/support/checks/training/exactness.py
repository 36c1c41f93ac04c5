"""Checks that a layout of ranks, ZeRO stage and micro-batches changes neither the samples nor the maths."""

import pytest
import torch
from peft import PeftModel

from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.checks.training.runs import (
    NO_CHECKPOINTS,
    WHOLE_STEP,
    assert_same_final_weights,
    check_step,
    layout,
    oracle_for,
    take_revealing_step,
    write_text_task,
)
from tests.support.files import copy_checkpoint, edited_json
from tests.support.gradients import assert_gradients_match, gradient_from
from tests.support.oracle import load_plain, oracle_step
from tests.support.ranks import train
from tests.support.runs import assert_close

FROZEN_PROJECTOR = {"student.freeze": ["vision_tower", "projector"]}
OFFLOAD = {"train.offload_optimizer": True}
# Takes away the tests' tiny buckets and thresholds.
DEEPSPEEDS_DEFAULTS = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": None}

MAX_NORM = 0.05
# Steps with clipping, decay and evaluation. Adam's epsilon is raised so that it does not magnify rounding.
SEVERAL_STEPS = {
    "teacher.model": "self",
    "train.steps": 3,
    "train.prompts_per_step": 5,
    "train.eval_every": 2,
    "train.learning_rate": 1e-2,
    "train.adam_epsilon": 1e-3,
    "train.weight_decay": 0.1,
    "train.max_grad_norm": MAX_NORM,
    "train.warmup_steps": 2,
}


def fixed_count(stage, count):
    return {"train.zero_stage": stage, "train.gradient_accumulation_steps": count}


def check_layout(folder, settings, ranks, rollouts, environment=None):
    """Check that a step runs in the layout that was asked for, samples `rollouts`, and equals the oracle."""
    result = check_step(folder, settings, ranks, environment=environment)
    assert result.rollouts == rollouts

    stage = settings["train.zero_stage"]
    engine = f"DeepSpeed ZeRO-{stage}" if stage else "plain"
    assert f"on {ranks} rank(s), under {engine}" in result.output

    micro_batches = result.steps[0]["micro_batches"]
    if "train.gradient_accumulation_steps" in settings:
        assert micro_batches == settings["train.gradient_accumulation_steps"]
    else:
        assert (micro_batches == 1) == (settings["train.max_tokens_per_micro_batch"] == WHOLE_STEP)


def check_divergence(folder, base, beta, temperature):
    check_step(folder, base | {"loss.beta": beta, "loss.temperature": temperature, "rollout.samples_per_prompt": 1})


def check_smolvlm_as_its_own_teacher(folder, settings, architecture, ranks):
    model = checkpoints.smolvlm(folder / "model", architecture=architecture, stop_ids=MANY_STOP_IDS)
    changes = {"student.model": model, "teacher.model": "self", "rollout.samples_per_prompt": 2}
    check_step(folder, settings | changes, ranks)


def check_lora_step(folder, base, stage):
    """Check the adapters' gradient on two ranks, with the initial weights as the teacher."""
    student = base["student.model"]
    settings = {"teacher.model": "self", "student.lora": {"r": 4, "alpha": 8}, "train.activation_checkpointing": True}
    result = take_revealing_step(folder, base | layout(stage, 125) | settings | {"rollout.samples_per_prompt": 2}, 2)

    # B starts at zero, so the first step leaves A as it was drawn and makes B the revealed gradient.
    adapted = PeftModel.from_pretrained(load_plain(student), result.folder / "final", is_trainable=True).double().eval()
    b_matrices = {name: weight for name, weight in adapted.named_parameters() if "lora_B" in name}
    found = {name: gradient_from(weight.detach().clone()) for name, weight in b_matrices.items()}
    for weight in b_matrices.values():
        weight.data.zero_()
    metrics, gradients = oracle_step(student, student, base["data.train"], result.rollouts, student=adapted)

    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert_gradients_match(found, {name: gradients[name] for name in b_matrices})
    assert any("projector" in name for name in b_matrices)
    assert not any("vision_tower" in name for name in b_matrices)


def check_one_rank_stops_after_one_token(folder, base, stage):
    settings = base | write_text_task(folder / "task") | NO_CHECKPOINTS
    student = copy_checkpoint(settings["student.model"], folder / "student")
    settings |= {"student.model": student, "data.shuffle": False, "train.prompts_per_step": 2}
    settings["rollout.samples_per_prompt"] = 1

    with edited_json(f"{student}/generation_config.json") as generation:
        generation["eos_token_id"] = []
    first, _ = train(folder / "endless", settings).succeeded().rollouts
    with edited_json(f"{student}/generation_config.json") as generation:
        generation["eos_token_id"] = first["completion_ids"][0]

    result = train(folder, settings | {"train.zero_stage": stage}, 2).succeeded()
    assert [len(rollout["completion_ids"]) for rollout in result.rollouts] == [1, 8]


def train_several_steps(folder, settings, ranks=1):
    return train(folder, settings | SEVERAL_STEPS | {"data.eval": settings["data.train"]}, ranks).succeeded()


def check_several_steps(folder, settings, alone):
    """Check that clipped steps on two ranks end where those of the one-process run `alone` do."""
    result = train_several_steps(folder, settings, 2)
    assert_close(result, alone)
    assert all(step["grad_norm"] > MAX_NORM for step in result.steps)
    assert_same_final_weights(result, alone)


def check_bfloat16_step(folder, base, stage):
    settings = base | layout(stage, 200) | NO_CHECKPOINTS | {"student.dtype": "bfloat16"}
    result = train(folder, settings, 2).succeeded()
    metrics, gradients = oracle_for(settings, result.rollouts)
    trained = [gradient.flatten() for name, gradient in gradients.items() if "vision_tower" not in name]
    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=0.02)
    assert result.steps[0]["grad_norm"] == pytest.approx(torch.cat(trained).norm().item(), rel=0.05)


def check_steps_too_small_for_bfloat16_add_up(folder, base, stage):
    settings = {"student.dtype": "bfloat16", "train.zero_stage": stage, "train.steps": 12, "train.learning_rate": 1e-3}
    result = train(folder, base | write_text_task(folder / "task") | NO_CHECKPOINTS | settings).succeeded()
    # A norm's weights start at 1, where bfloat16 values are 0.004 apart.
    assert (load_plain(result.folder / "final").model.norm.weight != 1).any()
