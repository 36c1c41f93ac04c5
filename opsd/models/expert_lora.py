"""LoRA on a mixture's experts, which are not linear layers but one weight of three axes for each projection."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from opsd.distributed import borrow_weights


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and name.rpartition(".")[0].endswith("experts")
    }


def simplify_expert_adapters(model: nn.Module) -> None:
    """PEFT's forward moves the weight to another module, past ZeRO-3's hooks, and has a cache that threads share."""
    from peft.tuners.lora import ParamWrapper  # slow to import

    for module in model.modules():
        if isinstance(module, ParamWrapper):
            module.__class__ = _simplified(module.__class__)
            borrow_weights(module, module.parameters())


@cache
def _simplified(stock: type) -> type:
    return type(stock.__name__, (stock,), {"forward": _forward})


def _forward(wrapper: Any, *arguments: Any, **named: Any) -> Tensor:
    left, right, scale = wrapper.get_delta_factors("default")
    attributes = vars(wrapper.get_base_layer())  # one of these hides a parameter of the same name
    attributes[wrapper.parameter_name] = torch.baddbmm(wrapper.get_param(), left, right, alpha=scale)
    try:
        return wrapper.base_layer(*arguments, **named)
    finally:
        del attributes[wrapper.parameter_name]
