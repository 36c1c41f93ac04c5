"""Fixes which code a transformers model computes with, whatever the device, the installed packages and its config."""

import sys
from contextvars import ContextVar
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.utils.import_utils import is_torchdynamo_exporting

from opsd.errors import UserError

# Their constructors download a kernel wherever torch sees a GPU, and no argument turns that off.
TYPES_THAT_FETCH_KERNELS = ("rwkv",)

# How many modules of our models are computing in this thread, one inside another.
_running_modules = ContextVar("running_modules", default=0)


def check_fetches_no_kernel(config: Any) -> None:
    """Refuse an architecture that transformers cannot build without downloading code."""
    if config.model_type in TYPES_THAT_FETCH_KERNELS:
        raise UserError(f"on a GPU, transformers downloads code for its architecture, {config.model_type}")


def drop_kernel_requests(config: Any) -> None:
    """Remove the kernels that a checkpoint's config asks for, since one of them can name code on the hub.

    transformers then takes torch's own attention on every device. A request for eager attention stays, because some
    models need it for their soft cap.
    """
    if config._attn_implementation != "eager":
        config._attn_implementation_internal = None
    config._experts_implementation_internal = None
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            drop_kernel_requests(part)


def pin_kernels(model: nn.Module) -> None:
    """Settle the choices that transformers would otherwise make anew in each forward."""
    for module in model.modules():
        # "auto" copies an expert for each token in some passes, by the GPU, the batch and whether there is a gradient.
        if isinstance(module, PreTrainedModel) and module.get_experts_implementation()[""] == "auto":
            module.set_experts_implementation("grouped_mm")
        if _may_take_optional_kernels(module):
            # On each module and not just the model, since activation checkpointing repeats a layer's parts alone.
            module.register_forward_pre_hook(_enter_module, prepend=True)
            module.register_forward_hook(_leave_module, always_call=True)


def _may_take_optional_kernels(module: nn.Module) -> bool:
    """Return whether the module's source file takes kernels from fla, mamba-ssm or causal-conv1d if it finds them."""
    return hasattr(sys.modules[type(module).__module__], "use_kernel_func_from_hub_with_fallback")


def _enter_module(*_: Any) -> None:
    _running_modules.set(_running_modules.get() + 1)


def _leave_module(*_: Any) -> None:
    _running_modules.set(_running_modules.get() - 1)


def _needs_plain_torch() -> bool:
    return _running_modules.get() > 0 or is_torchdynamo_exporting()


# transformers has no setting that keeps a model from those packages, but it passes over them while it exports one.
# We answer that question for it. Other models of the process, such as a caller's, get the same answer as before.
hub_kernels.is_torchdynamo_exporting = _needs_plain_torch
