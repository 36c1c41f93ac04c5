"""LoRA on the experts of an MoE model, which store each projection as one 3-D weight and not as linear layers."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from opsd.distributed import declare_external_weights


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the stacked weights of a model's MoE experts by name. Each is 3-D, with the experts on its first axis."""
    weights = {}
    for name, weight in model.named_parameters():
        module_name, _, _ = name.rpartition(".")
        if weight.ndim == 3 and module_name.endswith("experts"):
            weights[name] = weight
    return weights


def simplify_expert_adapters(model: nn.Module) -> None:
    """Replace the forward of PEFT's wrappers around expert weights with one that is safe under ZeRO-3 and threads.

    PEFT's forward moves the weight to another module, where ZeRO-3's hooks miss it, and uses a cache that all threads
    share.
    """
    from peft.tuners.lora import ParamWrapper  # slow to import

    for module in model.modules():
        if isinstance(module, ParamWrapper):
            module.__class__ = _simplified_subclass(module.__class__)
            declare_external_weights(module, module.parameters())


@cache
def _simplified_subclass(wrapper_class: type) -> type:
    """Subclass PEFT's `wrapper_class` under the same name, replacing its forward with `_forward_with_merged_weight`."""
    return type(wrapper_class.__name__, (wrapper_class,), {"forward": _forward_with_merged_weight})


def _forward_with_merged_weight(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run the experts inside a PEFT `wrapper`, with the LoRA update added to their weight for this call only."""
    left, right, scale = wrapper.get_delta_factors("default")  # [experts, m, rank] and [experts, rank, n]
    # An instance attribute shadows the parameter of the same name, and leaves that registered.
    attributes = vars(wrapper.get_base_layer())
    attributes[wrapper.parameter_name] = torch.baddbmm(wrapper.get_param(), left, right, alpha=scale)
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        del attributes[wrapper.parameter_name]
