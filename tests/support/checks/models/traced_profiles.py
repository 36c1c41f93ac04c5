"""Checks what a trace on the meta device finds for a family, against the real model's own passes."""

import pytest
import torch

from opsd.batching import pack
from opsd.config import StudentSettings
from opsd.holders import open_model
from opsd.models.backbones.plain import PlainBackbone
from opsd.models.encoding import trial_prompt
from opsd.planning import tracing
from opsd.planning.profile import Profile
from tests.support.activations import kept_activations
from tests.support.families import BUILDERS
from tests.support.parts import make_models

# Keys of `student`. Under LoRA the tower stays frozen.
ALL_WEIGHTS = {"freeze": []}
LORA = {"lora": {"r": 2}}


def assert_weights_and_activations_are_the_real_models(name, folder, settings):
    dtype = getattr(torch, settings.get("dtype", "float32"))
    build, _ = BUILDERS[name]
    checkpoint = build(folder)
    pretrained = open_model("student", checkpoint, {})
    prompt = trial_prompt(pretrained.family)
    profile = Profile(pretrained, dtype, prompt, 300, StudentSettings(model=checkpoint, **settings))
    models = make_models(checkpoint, {f"student.{key}": value for key, value in settings.items()})

    weights = list(models.exported.parameters())
    assert profile.trained.total == sum(weight.numel() for weight in weights if weight.requires_grad)
    assert profile.trained.total + profile.frozen.total + profile.frozen_tower == sum(map(torch.numel, weights))

    backbone = models.student.network
    samples = 1 if isinstance(backbone, PlainBackbone) else 3
    with kept_activations(weights) as kept:
        hidden = backbone(packed=pack([(prompt, [(5,) * 300] * samples)]))
    assert profile.cost(False).of(1, len(hidden)).kept == pytest.approx(kept(), rel=0.1)


def assert_remembered_shapes_change_no_figure(name, folder, monkeypatch):
    build, _ = BUILDERS[name]
    checkpoint = build(folder)
    pretrained = open_model("student", checkpoint, {})

    def cost():
        trains = StudentSettings(model=checkpoint, **ALL_WEIGHTS)
        return Profile(pretrained, torch.bfloat16, trial_prompt(pretrained.family), 20, trains).cost(True)

    remembered = cost()
    monkeypatch.setattr(tracing.MetaTrace, "_run_cached", lambda _, *call: tracing._run_on_meta(*call[:3]))
    assert remembered == cost()
