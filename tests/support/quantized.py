"""Tiny quantized checkpoints, and the values that their quantized weights stand for."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from tests.support import architectures, checkpoints
from tests.support.files import copy_checkpoint, edited_json, edited_weights
from tests.support.oracle import load_plain

BLOCK = 16
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

# What transformers is told for each format. The first two are opsd's settings.
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"load_in_8bit": True},
    "double fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
}

needs_bitsandbytes = pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs bitsandbytes")


def fp8(folder, scale_name="weight_scale_inv"):
    folder = checkpoints.text_model(folder)
    values = {}
    with edited_weights(folder) as weights:
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            rows, columns = weights[name].shape
            scales = 2.0 ** torch.randint(-6, -2, (rows // BLOCK, columns // BLOCK))
            spread_scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
            weights[name] = (weights[name] / spread_scales).to(torch.float8_e4m3fn)
            weights[name.removesuffix("weight") + scale_name] = scales
            values[name] = weights[name].float() * spread_scales
    declare(folder, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]})
    return folder, values


def mxfp4(folder):
    """As gpt-oss is published: 32 values of four bits share a power of two."""
    folder = architectures.text(folder, "gpt_oss")
    values = {}
    with edited_weights(folder) as weights:
        for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(-6, -3, codes.shape[:-1])
            weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            weights[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
            values[name] = (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    declare(folder, {"quant_method": "mxfp4"})
    return folder, values


def load_with_bitsandbytes(source, format, skipped=None):
    """Load a model in float32 as transformers quantizes it. By default that leaves out the head alone."""
    settings = BitsAndBytesConfig(**BITSANDBYTES[format], llm_int8_skip_modules=skipped)
    loader = type(load_plain(source, torch.float32))
    return loader.from_pretrained(
        source, quantization_config=settings, dtype=torch.float32, device_map="cpu", use_kernels=False
    ).eval()


def saved_by_bitsandbytes(source, folder, format, skipped=None):
    """Write a quantized copy of a model, as transformers saves one."""
    folder = copy_checkpoint(source, folder)
    load_with_bitsandbytes(source, format, skipped).save_pretrained(folder)
    return folder


def dequantized(source, folder, format="nf4", only_decoder=True):
    """Write an ordinary copy of a model, with the values that transformers' quantized layers stand for."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    model = load_plain(source, torch.float32)
    decoder = model.get_decoder() if only_decoder and hasattr(model.config, "vision_config") else model
    wanted = set(decoder.modules())
    for name, layer in load_with_bitsandbytes(source, format).named_modules():
        if hasattr(layer, "source_cls") and model.get_submodule(name) in wanted:
            values = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
            model.get_submodule(name).weight.data = (values.T if layer.source_cls is Conv1D else values).contiguous()
    folder = copy_checkpoint(source, folder)
    model.save_pretrained(folder)
    return folder


def held_bytes(*models):
    """Add up the memory of the models' weights and buffers. What they share counts once."""
    tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(storages.values())


def declare(folder, settings):
    with edited_json(Path(folder, "config.json")) as config:
        config["quantization_config"] = settings


def assert_dequantized(model, values):
    assert values
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert weight.requires_grad and weight.dtype == model.dtype
        torch.testing.assert_close(weight.float().cpu(), expected, rtol=0, atol=0)
    assert not [module for module in model.modules() if type(module).__name__.startswith(("FP8", "Mxfp4"))]
