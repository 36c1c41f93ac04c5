"""What NCCL sends to a server is what the server would read from a merged folder."""

import pytest
import torch
from safetensors.torch import load_file

from opsd.checkpoints import plain_model, published_layers, write_model
from opsd.models.opening import open_student
from tests.support.families import BUILDERS
from tests.support.parts import make_config, make_models


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "LoRA"])
@pytest.mark.parametrize("name", BUILDERS)
def test_the_weights_have_the_names_and_values_of_a_written_folder(tmp_path, name, lora):
    model = BUILDERS[name][0](tmp_path / "base")
    exported, base = (
        make_models(model, {"student.lora": lora}).exported,
        open_student(make_config({"student.model": model})),
    )
    for weight in exported.parameters():
        weight.data += 0.01 * weight.requires_grad
    write_model(exported, base, tmp_path / "written", merge_lora=True)
    sent = {name: each for layer in published_layers(plain_model(exported), base) for name, each in layer.items()}
    torch.testing.assert_close(sent, load_file(tmp_path / "written/model.safetensors"))
