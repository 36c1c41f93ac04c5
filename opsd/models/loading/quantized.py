"""Quantized checkpoints: FP8 and MXFP4 become ordinary weights as they load, and other formats are refused."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from opsd.errors import UserError

_DEQUANTIZED_FORMATS = ("fp8", "mxfp8", "mxfp4")
_WEIGHT_SCALE = re.compile(r"weight_(global_)?scale.*|scales")
_ADVICE = "Use the unquantized model. A teacher can also stay quantized on a vLLM server, with teacher.url"


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Return the checkpoint's quantization settings, from either place where transformers looks for them."""
    text_config = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def check_can_dequantize(config: Any) -> None:
    """Refuse a format whose weights would stay quantized, or that transformers would read without their scales."""
    settings = quantization_of(config)
    if settings is None:
        return
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method", "a method that it does not name")
    if method not in _DEQUANTIZED_FORMATS:
        raise UserError(f"it is quantized with {method}, and opsd dequantizes only FP8 and MXFP4. {_ADVICE}")
    if tables := settings.get("modules_to_convert"):
        raise UserError(f"its {tables[0]} is an FP8 embedding, which transformers does not dequantize. {_ADVICE}")


def request_dequantizing(config: Any) -> None:
    """Make `config` load as ordinary weights. Left to itself, transformers does that only where it sees no GPU."""
    if settings := quantization_of(config):
        # After loading, transformers removes the settings from the top level only.
        vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
        config.quantization_config = settings | {"dequantize": True}


def check_scales_were_applied(model: nn.Module, unused_names: Iterable[str]) -> None:
    """Refuse files that hold a scale for one of the model's layers under a name that transformers does not read."""
    layers = dict(model.named_modules())
    for name in unused_names:
        layer, _, kind = name.rpartition(".")
        if layer in layers and _WEIGHT_SCALE.fullmatch(kind):
            raise UserError(f"it is quantized in a form whose scales, such as {name}, would not be applied. {_ADVICE}")
