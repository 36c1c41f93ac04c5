"""Rules for models that were saved quantized.

FP8 and MXFP4 are dequantized while loading, bitsandbytes formats stay quantized, and all others are rejected.
"""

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


def quantization_config_of(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of a model's config or of its text config, or `None` if neither has one."""
    text_config = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def bitsandbytes_format(config: Any) -> str | None:
    """Return "nf4", "fp4" or "int8" for a model that was saved by bitsandbytes, and otherwise `None`."""
    settings = quantization_config_of(config) or {}
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    return "int8" if settings.get("load_in_8bit") else None


def require_bitsandbytes(cause: str) -> None:
    """Raise a `UserError` if bitsandbytes is not installed. `cause` opens the message, and says what needs it."""
    if find_spec("bitsandbytes") is None:
        raise UserError(f"{cause}, which needs a library that is not installed: pip install bitsandbytes")


def check_can_dequantize(config: Any) -> None:
    """Raise a `UserError` if a model was saved in a quantized format that opsd cannot load correctly.

    That includes formats that transformers would load without applying their scales.
    """
    settings = quantization_config_of(config)
    if settings is None:
        return

    saved_format = bitsandbytes_format(config)
    if saved_format:
        if saved_format == "int8" and settings.get("llm_int8_has_fp16_weight"):
            raise UserError(f"it was saved by bitsandbytes with llm_int8_has_fp16_weight, which is not read. {_ADVICE}")
        require_bitsandbytes(f"it was saved in {saved_format}")
        return

    method = settings.get("quant_method", "a method that it does not name")
    if method not in _DEQUANTIZED_FORMATS:
        raise UserError(f"it is quantized with {method}, and opsd reads only FP8, MXFP4 and bitsandbytes. {_ADVICE}")
    embeddings = settings.get("modules_to_convert")
    if embeddings:
        raise UserError(f"its {embeddings[0]} is an FP8 embedding, which transformers does not dequantize. {_ADVICE}")


def request_dequantizing(config: Any) -> None:
    """Edit `config` so that `from_pretrained` dequantizes FP8 and MXFP4 weights.

    By default, transformers does that only when it sees no GPU.
    """
    settings = quantization_config_of(config)
    if not settings:
        return
    request = {} if bitsandbytes_format(config) else {"dequantize": True}
    # The settings move to the top-level config, the only one from which transformers removes them after loading.
    text_config = config.get_text_config(decoder=True)
    vars(text_config).pop("quantization_config", None)
    config.quantization_config = settings | request


def check_scales_were_applied(model: nn.Module, unused_names: Iterable[str]) -> None:
    """Raise a `UserError` if a stored tensor that transformers left unused is the quantization scale of a layer."""
    layers = dict(model.named_modules())
    for name in unused_names:
        layer_name, _, attribute = name.rpartition(".")
        if layer_name in layers and _WEIGHT_SCALE.fullmatch(attribute):
            raise UserError(f"it is quantized in a form whose scales, such as {name}, would not be applied. {_ADVICE}")


def _block_bitsandbytes_kernel_download() -> None:
    """Patch `kernels.get_kernel` so that bitsandbytes cannot download its CPU kernel from the hub.

    It tries that when it is imported on a CPU with AVX512-bf16, and has no setting against it. PEFT imports it for any
    adapter. Without the download, bitsandbytes uses a built-in kernel.
    """
    import kernels  # type: ignore[import-untyped]

    original_get_kernel = kernels.get_kernel

    def get_other_kernel(repo_id: str, *arguments: Any, **options: Any) -> Any:
        if repo_id == _BITSANDBYTES_KERNEL:
            return SimpleNamespace(gemm_4bit_forward=None)
        return original_get_kernel(repo_id, *arguments, **options)

    kernels.get_kernel = get_other_kernel


if find_spec("kernels") and find_spec("bitsandbytes"):
    _block_bitsandbytes_kernel_download()
