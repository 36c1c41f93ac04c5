import json
import re

import pytest

from opsd.distributed.launcher import merge_launcher_settings
from opsd.errors import UserError
from tests.support.parts import make_config

STAGE, OFFLOAD = "ACCELERATE_DEEPSPEED_ZERO_STAGE", "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE"
ACCUMULATION, PRECISION = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "ACCELERATE_MIXED_PRECISION"


@pytest.fixture
def settle(tmp_path):
    def run(settings, variables=None, file=None):
        environment = {PRECISION: "no"} | (variables or {})
        if file is not None:
            (tmp_path / "ds.json").write_text(json.dumps(file))
            environment["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(tmp_path / "ds.json")
        return merge_launcher_settings(make_config(settings), environment)

    return run


def test_a_launcher_that_states_nothing_changes_nothing(settle):
    settings = {"train.zero_stage": 3, "student.dtype": "bfloat16", "student.lora.r": 2, "train.epochs": 2}
    assert settle(settings, {"ACCELERATE_USE_DEEPSPEED": "true"}) == (make_config(settings), {})


def test_what_only_the_launcher_states_is_adopted(settle):
    variables = {
        STAGE: "3",
        OFFLOAD: "cpu",
        ACCUMULATION: "4",
        PRECISION: "bf16",
        "ACCELERATE_GRADIENT_CLIPPING": "0.5",
    }
    config, _ = settle({"student.dtype": "auto"}, variables)
    train = config.train
    assert (train.zero_stage, train.offload_optimizer, train.gradient_accumulation_steps) == (3, True, 4)
    assert (train.max_grad_norm, config.student.dtype) == (0.5, "bfloat16")


def test_a_typical_file_is_honoured_and_what_is_unused_is_said(settle, caplog):
    file = {
        "zero_optimization": {"stage": 1, "overlap_comm": True, "reduce_bucket_size": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95]}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 7}},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": False},
        "gradient_accumulation_steps": 1,
        "train_batch_size": 64,
    }
    config, options = settle({"train.zero_stage": 1, "train.adam_betas": [0.9, 0.95]}, file=file)
    assert options == {"zero_optimization.overlap_comm": True}
    assert (config.train.gradient_accumulation_steps, config.train.lr_schedule) == (None, "linear")
    assert config.train.warmup_steps == 7
    assert "train_batch_size = 64 is not used" in caplog.text and "steps = 1 is not used" in caplog.text


@pytest.mark.parametrize(
    ("settings", "variables", "file", "message"),
    [
        (
            {"train.zero_stage": 2},
            {STAGE: "3"},
            None,
            "is 2, but accelerate launch was given zero_optimization.stage 3",
        ),
        ({"train.zero_stage": 0}, {}, {"zero_optimization": {"stage": 2}}, "train.zero_stage is 0, but"),
        ({"train.offload_optimizer": True}, {OFFLOAD: "none"}, None, "train.offload_optimizer is True, but"),
        ({"student.dtype": "float32"}, {PRECISION: "bf16"}, None, "is float32, but accelerate launch was given mixed"),
        ({"student.dtype": "bfloat16"}, {}, {"bf16": {"enabled": False}}, "bf16.enabled False"),
        ({"train.max_grad_norm": 1}, {}, {"gradient_clipping": 2}, "is 1.0, but accelerate launch was given gradient_"),
        ({"train.gradient_accumulation_steps": 2}, {ACCUMULATION: "1"}, None, "gradient_accumulation_steps 1"),
        ({"train.max_tokens_per_micro_batch": 9}, {ACCUMULATION: "4"}, None, "is 9, but accelerate launch was given"),
        ({}, {STAGE: "2"}, {"zero_optimization": {"stage": 3}}, "to 3, but accelerate launch was also given 2"),
        ({}, {PRECISION: "fp16"}, None, "given fp16"),
        ({}, {"ACCELERATE_USE_FSDP": "true"}, None, "FSDP"),
        ({}, {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "cpu"}, None, "needs train.zero_stage 3"),
        ({}, {}, {"optimizer": {"type": "Lamb"}}, "the optimizer Lamb"),
        ({}, {}, {"scheduler": {"type": "OneCycle"}}, "the scheduler OneCycle"),
        ({"train.lr_schedule": "cosine"}, {}, {"scheduler": {"type": "WarmupLR"}}, "is cosine, but accelerate launch"),
        ({"train.epochs": 2}, {}, {"scheduler": {"params": {"total_num_steps": 9}}}, "is 2.0, but accelerate launch"),
        ({}, {"ACCELERATE_DEEPSPEED_CONFIG_FILE": "gone.json"}, None, "gone.json cannot be read"),
    ],
)
def test_conflicts_are_refused(settle, settings, variables, file, message):
    with pytest.raises(UserError, match=re.escape(message)):
        settle(settings, variables, file)


def test_stage_0_says_that_engine_options_are_not_used(settle, caplog):
    config, options = settle({}, file={"zero_optimization": {"stage": 0, "overlap_comm": True}})
    assert (config.train.zero_stage, options) == (0, {})
    assert "overlap_comm = True is not used; stage 0" in caplog.text
