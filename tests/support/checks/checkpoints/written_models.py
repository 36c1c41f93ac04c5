"""Loads a model for `write_model`, and compares a written folder with its base."""

from pathlib import Path

import torch

from opsd.config.models import LoraSettings
from opsd.holders import open_model
from opsd.models.trainable import add_lora, lora_targets
from tests.support.parts import CPU


def load(name, settings=None, lora=None, dtype=torch.float32):
    """Return a model and its base. `settings` go to the processor, and `lora` adds adapters with random weights."""
    base = open_model("student", str(name), settings or {})
    model = base.load_model(dtype, CPU)
    if lora:
        lora_settings = LoraSettings(r=2, **lora)
        model = add_lora(model, lora_targets(model, base.family, lora_settings), lora_settings)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.detach().normal_(0, 0.05)
    return model, base


def changed_files(folder, base):
    """Name the files that differ, or that one of the two folders lacks. Weights and the model card do not count."""
    written = _files_without_weights(folder)
    original = _files_without_weights(base)
    return {name for name in written.keys() | original.keys() if written.get(name) != original.get(name)}


def _files_without_weights(folder):
    paths = [path for path in Path(folder).iterdir() if "safetensors" not in path.name and path.name != "README.md"]
    return {path.name: path.read_bytes() for path in paths}


def assert_reads_as(found, expected):
    """Compare two readings in all but the weights."""
    assert found["unmatched"] == []
    for key in ("rope", "templates", "generation"):
        assert found[key] == expected[key]
    torch.testing.assert_close(found["inputs"], expected["inputs"], rtol=0, atol=0)


def assert_same_logits(found, expected):
    """Compare two readings' logits loosely: transformers 4 resizes images with PIL, and 5 with torchvision."""
    torch.testing.assert_close(found["logits"], expected["logits"], rtol=0, atol=5e-3)
