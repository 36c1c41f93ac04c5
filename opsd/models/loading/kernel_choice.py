"""Pinning the kernels that a transformers model runs, whatever the device, the installed packages and its config."""

import sys
from contextvars import ContextVar
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.utils.import_utils import is_torchdynamo_exporting

from opsd.errors import UserError

# These models' constructors download a kernel whenever torch sees a GPU, and no argument turns that off.
TYPES_THAT_FETCH_KERNELS = ("rwkv",)

# How many modules hooked by `pin_kernels` are in their forward in this thread, one inside another.
_running_modules = ContextVar("running_modules", default=0)


def check_fetches_no_kernel(config: Any) -> None:
    """Raise a `UserError` for an architecture that transformers cannot build without downloading code."""
    if config.model_type in TYPES_THAT_FETCH_KERNELS:
        raise UserError(f"on a GPU, transformers downloads code for its architecture, {config.model_type}")


def drop_kernel_requests(config: Any) -> None:
    """Clear the attention and expert implementations in a config and its sub-configs, since they can name hub code.

    transformers then uses torch's own attention on every device. A request for eager attention stays, because some
    models need it for their soft cap.
    """
    if config._attn_implementation != "eager":
        config._attn_implementation_internal = None
    config._experts_implementation_internal = None
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if sub_config is not None:
            drop_kernel_requests(sub_config)


def pin_kernels(model: nn.Module) -> None:
    """Fix the choices of kernel that transformers would otherwise make anew in each forward pass.

    Experts use `grouped_mm`, and recurrent layers use plain torch even if an optional kernel package is installed.
    """
    for module in model.modules():
        # "auto" sometimes copies an expert for each token, depending on the GPU, the batch and the gradient mode.
        if isinstance(module, PreTrainedModel) and module.get_experts_implementation()[""] == "auto":
            module.set_experts_implementation("grouped_mm")
        if _may_use_optional_kernels(module):
            # Every module is hooked, and not just the model, since activation checkpointing reruns layers alone.
            module.register_forward_pre_hook(_enter_module, prepend=True)
            module.register_forward_hook(_leave_module, always_call=True)


def _may_use_optional_kernels(module: nn.Module) -> bool:
    """Return whether the module's source file uses kernels from fla, mamba-ssm or causal-conv1d if it finds them."""
    source_module = sys.modules[type(module).__module__]
    return hasattr(source_module, "use_kernel_func_from_hub_with_fallback")


def _enter_module(*_: Any) -> None:
    """Count a module whose forward begins, so that transformers avoids optional kernels inside it."""
    _running_modules.set(_running_modules.get() + 1)


def _leave_module(*_: Any) -> None:
    """Undo `_enter_module` when a module's forward ends."""
    _running_modules.set(_running_modules.get() - 1)


def _needs_plain_torch() -> bool:
    """Return whether transformers must avoid optional kernels: inside a model that opsd loaded, or during an export."""
    return _running_modules.get() > 0 or is_torchdynamo_exporting()


# transformers has no setting that turns the optional kernels off, but it skips them while a model is being exported.
# So its test for exporting is replaced. Other models in the process, such as a caller's, are not affected.
hub_kernels.is_torchdynamo_exporting = _needs_plain_torch
