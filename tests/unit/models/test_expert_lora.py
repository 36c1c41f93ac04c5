import pytest
import torch
from peft import PeftModel

from opsd.batching.packing import pack
from opsd.checkpoints.hugging_face import write_model
from opsd.config.models import StudentSettings
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.trainable import freeze_parts
from tests.support import architectures, checkpoints
from tests.support.files import write_rows_for
from tests.support.gradients import assert_gradients_match
from tests.support.oracle import completion_logits, load_plain
from tests.support.parts import CPU, make_groups, make_models

# Deep enough for PEFT to shorten its list of targets, which then also names the dense layers' projections.
MIXTURES = {
    "qwen3_moe": lambda folder: checkpoints.text_model(folder, model_type="qwen3_moe", layers=5, mlp_only_layers=[0]),
    "qwen3_vl_moe": lambda folder: checkpoints.qwen3_vl(folder, model_type="qwen3_vl_moe"),
    "qwen3_5_moe": lambda folder: checkpoints.qwen3_vl(folder, model_type="qwen3_5_moe"),
    "deepseek_v3": lambda folder: architectures.text(folder, "deepseek_v3", num_hidden_layers=4),
    "gpt_oss": lambda folder: architectures.text(folder, "gpt_oss"),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_adapted_as_peft_does_it_and_export_either_way(tmp_path, name):
    checkpoint = MIXTURES[name](tmp_path / "base")
    models = make_models(checkpoint, {"student.lora": {"r": 2}, "student.freeze": ["vision_tower", "projector"]})
    adapters = {name: weight for name, weight in models.exported.named_parameters() if weight.requires_grad}
    assert all(any(part in name for name in adapters) for part in (".experts.lora_A", ".experts.base_layer.lora_A"))
    for weight in adapters.values():
        weight.detach().normal_(0, 0.05)
    prompt, backbone = make_groups(models, write_rows_for((), tmp_path))[0].student, models.student.network
    logits = backbone(packed=pack([(prompt, [(5, 6, 7)])])) @ backbone.head.weight.T
    logits.sin().sum().backward()

    for merge in (False, True):
        write_model(models.exported, PretrainedModel.open("student", checkpoint, {}), tmp_path / str(merge), merge)
    adapted = PeftModel.from_pretrained(load_plain(checkpoint), tmp_path / "False", is_trainable=True).double().eval()
    for model in (load_plain(tmp_path / "True"), adapted):
        expected = completion_logits(model, {"input_ids": prompt.ids[None]}, (5, 6, 7))
        torch.testing.assert_close(logits.double(), expected, rtol=0, atol=1e-4)
    expected.sin().sum().backward()
    gradients = {name: weight.grad for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert_gradients_match({name: weight.grad for name, weight in adapters.items()}, gradients)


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
    base = PretrainedModel.open("student", checkpoints.text_model(tmp_path, model_type="qwen3_moe"), {})
    settings = StudentSettings(model="unused", lora={"target_modules": named})
    targets = freeze_parts(base.load_model(torch.float32, CPU), base.family, settings, saved)
    assert targets and {name.rpartition(".")[2] for name in targets if "experts" in name} == experts
