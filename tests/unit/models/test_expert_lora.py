import pytest
import torch

from opsd.config.models import StudentSettings
from opsd.holders import open_model
from opsd.models.trainable import freeze_parts
from tests.support import checkpoints
from tests.support.checks.models.expert_adapters import assert_experts_are_adapted_as_peft_does_it
from tests.support.parts import CPU


@pytest.mark.parametrize("mixture", ["qwen3_moe", "gpt_oss"], ids=["packed path", "plain path"])
def test_experts_are_adapted_as_peft_does_it_and_export_either_way(tmp_path, mixture):
    assert_experts_are_adapted_as_peft_does_it(mixture, tmp_path)


@pytest.mark.parametrize(
    ("named", "saved", "experts"),
    [
        (None, [], {"gate_up_proj", "down_proj"}),
        (["q_proj"], [], set()),
        (["down_proj"], [], {"down_proj"}),
        (None, ["zero/network.decoder.layers.0.self_attn.q_proj.lora_A.default.weight/fp32.pt"], set()),
    ],
    ids=["all", "attention", "one projection", "a run of 0.1.0"],
)
def test_which_experts_weights_are_adapted(tmp_path, named, saved, experts):
    base = open_model("student", checkpoints.text_model(tmp_path, model_type="qwen3_moe"), {})
    settings = StudentSettings(model="unused", lora={"target_modules": named})
    targets = freeze_parts(base.load_model(torch.float32, CPU), base.family, settings, saved)
    assert targets and {name.rpartition(".")[2] for name in targets if "experts" in name} == experts
