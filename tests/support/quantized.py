"""Tiny quantized checkpoints. Each builder returns the folder, and the values that its quantized weights stand for."""

from pathlib import Path

import torch

from tests.support import architectures, checkpoints
from tests.support.files import edited_json, edited_weights

BLOCK = 16
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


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
