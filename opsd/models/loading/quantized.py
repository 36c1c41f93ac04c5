"""Quantized checkpoints: FP8 and MXFP4 are dequantized, bitsandbytes' stay quantized, and others are refused."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from torch import nn

from opsd.errors import UserError

_DEQUANTIZED_FORMATS = ("fp8", "mxfp8", "mxfp4")
_BITSANDBYTES_KERNEL = "kernels-community/quantization-bitsandbytes"
_WEIGHT_SCALE = re.compile(r"weight_(global_)?scale.*|scales")
_ADVICE = "Use the unquantized model. A teacher can also stay quantized on a vLLM server, with teacher.url"


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Return the checkpoint's quantization settings, from either place where transformers looks for them."""
    text_config = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def bitsandbytes_format(config: Any) -> str | None:
    """Return nf4, fp4 or int8 for a checkpoint that was saved by bitsandbytes, and otherwise None."""
    settings = quantization_of(config) or {}
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    return "int8" if settings.get("load_in_8bit") else None


def require_bitsandbytes(cause: str) -> None:
    """Refuse to go on without the library. `cause` is the start of a sentence that says what needs it."""
    if find_spec("bitsandbytes") is None:
        raise UserError(f"{cause}, which needs a library that is not installed: pip install bitsandbytes")


def check_can_dequantize(config: Any) -> None:
    """Refuse a format that opsd cannot compute with, or that transformers would read without their scales."""
    settings = quantization_of(config)
    if settings is None:
        return
    if saved_format := bitsandbytes_format(config):
        if saved_format == "int8" and settings.get("llm_int8_has_fp16_weight"):
            raise UserError(f"it was saved by bitsandbytes with llm_int8_has_fp16_weight, which is not read. {_ADVICE}")
        require_bitsandbytes(f"it was saved in {saved_format}")
        return
    method = settings.get("quant_method", "a method that it does not name")
    if method not in _DEQUANTIZED_FORMATS:
        raise UserError(f"it is quantized with {method}, and opsd reads only FP8, MXFP4 and bitsandbytes. {_ADVICE}")
    if tables := settings.get("modules_to_convert"):
        raise UserError(f"its {tables[0]} is an FP8 embedding, which transformers does not dequantize. {_ADVICE}")


def request_dequantizing(config: Any) -> None:
    """Make FP8 and MXFP4 load as ordinary weights. Left to itself, transformers does so only where it sees no GPU."""
    if settings := quantization_of(config):
        request = {} if bitsandbytes_format(config) else {"dequantize": True}
        # After loading, transformers removes the settings from the top level only.
        vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
        config.quantization_config = settings | request


def check_scales_were_applied(model: nn.Module, unused_names: Iterable[str]) -> None:
    """Refuse files that hold a scale for one of the model's layers under a name that transformers does not read."""
    layers = dict(model.named_modules())
    for name in unused_names:
        layer, _, kind = name.rpartition(".")
        if layer in layers and _WEIGHT_SCALE.fullmatch(kind):
            raise UserError(f"it is quantized in a form whose scales, such as {name}, would not be applied. {_ADVICE}")


def _withhold_bitsandbytes_kernel() -> None:
    """Keep bitsandbytes from downloading code, which it does as it is imported on a CPU with AVX512-bf16.

    It has no setting for that, and PEFT imports it for any adapter. Without the kernel it takes one of its own.
    """
    import kernels  # type: ignore[import-untyped]

    get_kernel = kernels.get_kernel

    def get_other_kernel(repo_id: str, *arguments: Any, **options: Any) -> Any:
        if repo_id == _BITSANDBYTES_KERNEL:
            return SimpleNamespace(gemm_4bit_forward=None)
        return get_kernel(repo_id, *arguments, **options)

    kernels.get_kernel = get_other_kernel


if find_spec("kernels") and find_spec("bitsandbytes"):
    _withhold_bitsandbytes_kernel()
