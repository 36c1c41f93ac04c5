"""What a trace on the meta device finds, against the real model's own passes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from opsd.batching import pack
from opsd.config import StudentSettings
from opsd.models import PretrainedModel
from opsd.models.encoding import trial_prompt
from opsd.models.layers import cpu_matmul
from opsd.planning import tracing
from opsd.planning.profile import Profile
from tests.support.activations import kept_activations
from tests.support.families import BUILDERS
from tests.support.parts import make_models


@pytest.mark.parametrize("name", BUILDERS)
def test_weights_and_activations_are_those_of_the_real_model(tmp_path, name):
    settings = {"freeze": []} if len(name) % 2 else {"lora": {"r": 2}}
    folder = BUILDERS[name][0](tmp_path)
    pretrained = PretrainedModel.open("student", folder, {})
    prompt, models = (
        trial_prompt(pretrained.family),
        make_models(folder, {f"student.{k}": v for k, v in settings.items()}),
    )
    profile = Profile(pretrained, torch.float32, prompt, 300, StudentSettings(model=folder, **settings))
    weights = list(models.exported.parameters())
    assert profile.trained.total == sum(each.numel() for each in weights if each.requires_grad)
    assert profile.trained.total + profile.frozen.total + profile.frozen_tower == sum(map(torch.numel, weights))
    completions = [(5,) * 300] * (1 if pretrained.family.why_plain else 3)
    with kept_activations(weights) as kept:
        hidden = models.student.network(packed=pack([(prompt, completions)]))
    assert profile.cost(False).of(1, len(hidden)).kept == pytest.approx(kept(), rel=0.1)


@pytest.mark.parametrize("name", BUILDERS)
def test_remembered_shapes_change_no_figure(tmp_path, monkeypatch, name):
    pretrained = PretrainedModel.open("student", folder := BUILDERS[name][0](tmp_path), {})

    def cost():
        trains = StudentSettings(model=folder, freeze=[])
        return Profile(pretrained, torch.bfloat16, trial_prompt(pretrained.family), 20, trains).cost(True)

    remembered = cost()
    monkeypatch.setattr(tracing.Trace, "_remembered", lambda _, *call: tracing._on_meta(*call[:3]))
    assert remembered == cost()


def test_flops_are_those_that_torch_counts(student, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_onednn_is_faster", lambda: False)
    pretrained = PretrainedModel.open("student", student, {})
    prompt = trial_prompt(pretrained.family)
    profile, backbone = Profile(pretrained, torch.float32, prompt, 400, None), make_models(student).student.network
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        backbone(packed=pack([(prompt, [(5,) * 400] * 2)]))
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))
    assert profile.cost().of(1, 800).flops + profile.tower.flops == pytest.approx(products, rel=0.02)
