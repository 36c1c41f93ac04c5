"""The start-up trial of a bfloat16 model, which compares in float32."""

from dataclasses import replace

import pytest
import torch

from opsd.batching import pack
from opsd.distributed import OffloadedStore, WeightStore
from opsd.holders import open_model
from opsd.models import choose_path_by_trial, load_into, stream_weights, streamed_units
from opsd.models.backbones import selection as paths
from opsd.models.backbones.transformers_forward import TransformersForward
from opsd.models.backbones.widening import in_float32
from opsd.models.encoding import trial_prompt
from tests.support import checkpoints
from tests.support.parts import CPU


def pack_one_position_late(entries):
    packed = pack(entries)
    positions = packed.positions.clone()
    positions[..., packed.segments[0].prompt :] += 1
    return replace(packed, positions=positions)


def test_a_position_that_is_off_by_one_is_caught_in_bfloat16(tmp_path, monkeypatch):
    pretrained = open_model("student", checkpoints.text_model(tmp_path, initializer_range=0.08), {})
    model = pretrained.load_model(torch.bfloat16, CPU)
    assert not choose_path_by_trial(pretrained, model).family.why_plain
    monkeypatch.setattr(paths, "pack", pack_one_position_late)
    assert "packed logits are" in choose_path_by_trial(pretrained, model).family.why_plain
    monkeypatch.setattr(paths, "_FLOAT32_TOLERANCE", paths._BFLOAT16_TOLERANCE)
    assert not choose_path_by_trial(pretrained, model).family.why_plain, (
        "the fault is so large that bfloat16 would show it"
    )


@pytest.mark.parametrize("build", [checkpoints.llava_onevision, checkpoints.gemma3], ids=["packed", "plain"])
@pytest.mark.parametrize("store", [WeightStore(CPU), OffloadedStore(CPU, [CPU])], ids=["whole", "streamed"])
@torch.no_grad()
def test_widening_gives_float32_logits_a_layer_at_a_time_and_leaves_no_trace(tmp_path, build, store):
    pretrained = open_model("student", build(tmp_path), {})
    family = pretrained.family
    prompt = trial_prompt(family.on_plain_path("a test"))
    expected = TransformersForward(pretrained.load_model(torch.bfloat16, CPU).float()).logits(prompt, (5, 6, 7))
    model, _ = load_into(store, pretrained, torch.bfloat16)
    before = [(tensor.dtype, tensor.data_ptr()) for tensor in (*model.parameters(), *model.buffers())]
    projections = [module for name, module in model.named_modules() if name.endswith("q_proj")]
    wide_at_once = []

    def count_wide_projections(*_):
        weights = [module.weight for module in projections]
        wide_at_once.append(sum(weight.dtype == torch.float32 and any(weight.stride()) for weight in weights))

    with stream_weights(streamed_units(family, model), store), in_float32(family, model):
        for module in projections:
            module.register_forward_pre_hook(count_wide_projections)
        found = TransformersForward(model).logits(prompt, (5, 6, 7))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert len(projections) > 2 and set(wide_at_once) == {1}
    assert [(tensor.dtype, tensor.data_ptr()) for tensor in (*model.parameters(), *model.buffers())] == before
