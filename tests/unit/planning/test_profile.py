"""What a trace on the meta device finds, against the real model's own passes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from opsd.batching import pack
from opsd.holders import open_model
from opsd.models.encoding import trial_prompt
from opsd.models.layers import cpu_matmul
from opsd.planning.profile import Profile
from tests.support.checks.models.traced_profiles import (
    ALL_WEIGHTS,
    LORA,
    assert_remembered_shapes_change_no_figure,
    assert_weights_and_activations_are_the_real_models,
)
from tests.support.parts import make_models


@pytest.mark.parametrize(
    ("name", "settings"),
    [("idefics3", LORA), ("qwen3_moe", ALL_WEIGHTS), ("gemma3", LORA), ("llama", LORA | {"dtype": "bfloat16"})],
    ids=["a frozen tower", "experts", "the plain path", "adapters in bfloat16"],
)
def test_weights_and_activations_are_those_of_the_real_model(tmp_path, name, settings):
    assert_weights_and_activations_are_the_real_models(name, tmp_path, settings)


def test_remembered_shapes_change_no_figure(tmp_path, monkeypatch):
    assert_remembered_shapes_change_no_figure("llama", tmp_path, monkeypatch)


def test_flops_are_those_that_torch_counts(student, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_onednn_is_faster", lambda: False)
    pretrained = open_model("student", student, {})
    prompt = trial_prompt(pretrained.family)
    profile, backbone = Profile(pretrained, torch.float32, prompt, 400, None), make_models(student).student.network
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        backbone(packed=pack([(prompt, [(5,) * 400] * 2)]))
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))
    assert profile.cost().of(1, 800).flops + profile.tower_cost.flops == pytest.approx(products, rel=0.02)
