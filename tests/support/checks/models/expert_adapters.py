"""Compares LoRA on a mixture's experts with PEFT's own, in logits, gradients and both kinds of export."""

from functools import partial

import torch
from peft import PeftModel

from opsd.batching.packing import pack
from opsd.checkpoints.hugging_face import write_model
from opsd.holders import open_model
from tests.support import architectures, checkpoints
from tests.support.files import write_rows_for
from tests.support.gradients import assert_gradients_match
from tests.support.oracle import completion_logits, load_plain
from tests.support.parts import make_groups, make_models

# Deep enough for PEFT to shorten its list of targets, which then also names the dense layers' projections.
MIXTURES = {
    "qwen3_moe": partial(checkpoints.text_model, model_type="qwen3_moe", layers=5, mlp_only_layers=[0]),
    "qwen3_vl_moe": partial(checkpoints.qwen3_vl, model_type="qwen3_vl_moe"),
    "qwen3_5_moe": partial(checkpoints.qwen3_vl, model_type="qwen3_5_moe"),
    "deepseek_v3": partial(architectures.text, model_type="deepseek_v3", num_hidden_layers=4),
    "gpt_oss": partial(architectures.text, model_type="gpt_oss"),
}
COMPLETION = (5, 6, 7)


def assert_experts_are_adapted_as_peft_does_it(mixture, folder):
    checkpoint = MIXTURES[mixture](folder / "base")
    models = make_models(checkpoint, {"student.lora": {"r": 2}, "student.freeze": ["vision_tower", "projector"]})
    adapters = {name: weight for name, weight in models.exported.named_parameters() if weight.requires_grad}
    assert all(any(part in name for name in adapters) for part in (".experts.lora_A", ".experts.base_layer.lora_A"))
    for weight in adapters.values():
        weight.detach().normal_(0, 0.05)
    prompt = make_groups(models, write_rows_for((), folder))[0].student
    backbone = models.student.network
    logits = backbone(packed=pack([(prompt, [COMPLETION])])) @ backbone.head.weight.T
    logits.sin().sum().backward()

    base = open_model("student", checkpoint, {})
    inputs = {"input_ids": prompt.ids[None]}
    write_model(models.exported, base, folder / "merged", merge_lora=True)
    merged_logits = completion_logits(load_plain(folder / "merged"), inputs, COMPLETION)
    torch.testing.assert_close(logits.double(), merged_logits, rtol=0, atol=1e-4)

    write_model(models.exported, base, folder / "adapter", merge_lora=False)
    adapted = PeftModel.from_pretrained(load_plain(checkpoint), folder / "adapter", is_trainable=True).double().eval()
    adapted_logits = completion_logits(adapted, inputs, COMPLETION)
    torch.testing.assert_close(logits.double(), adapted_logits, rtol=0, atol=1e-4)
    adapted_logits.sin().sum().backward()
    gradients = {name: weight.grad for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert_gradients_match({name: weight.grad for name, weight in adapters.items()}, gradients)
