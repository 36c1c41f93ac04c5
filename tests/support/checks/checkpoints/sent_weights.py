"""Compares the weights that NCCL sends to a server with those that the server would read from a merged folder."""

import torch
from safetensors.torch import load_file

from opsd.checkpoints import merged_weights_by_layer, unwrap_peft, write_model
from opsd.holders import open_student
from tests.support.families import BUILDERS
from tests.support.parts import make_config, make_models

# A folder names LLaVA's weights otherwise than the loaded model does, and it may store experts in another shape.
SHORT_CASES = [("llava_onevision", "LoRA"), ("qwen3_5_moe", "full")]


def assert_sent_weights_are_those_of_a_written_folder(folder, family_name, training):
    """Check one family. `training` is "full" or "LoRA"."""
    build, _ = BUILDERS[family_name]
    checkpoint = build(folder / "base")
    lora = {"r": 2} if training == "LoRA" else None
    exported = make_models(checkpoint, {"student.lora": lora}).exported
    base = open_student(make_config({"student.model": checkpoint}))
    for weight in exported.parameters():
        weight.data += 0.01 * weight.requires_grad

    write_model(exported, base, folder / "written", merge_lora=True)
    sent = {
        name: weight for layer in merged_weights_by_layer(unwrap_peft(exported), base) for name, weight in layer.items()
    }
    torch.testing.assert_close(sent, load_file(folder / "written/model.safetensors"))
