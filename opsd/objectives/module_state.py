"""The state of an objective that is an `nn.Module`: how it is saved, loaded, broadcast and rolled back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from opsd.distributed import World

ModuleState = dict[str, Any]  # a `state_dict`


class ModuleSnapshot:
    """A copy of some modules' parameters, gradients and buffers, from which they can be rolled back."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Tensor] = {}  # the copy of each parameter and buffer
        self._buffers: dict[nn.Module, dict[str, Tensor | None]] = {}  # the buffer objects that each layer had
        self._gradients: dict[Tensor, Tensor | None] = {}

    def add(self, module: nn.Module, with_parameters: bool = True) -> None:
        """Copy a module's buffers, and optionally its parameters and gradients, unless they are already copied.

        A lazy layer's tensors have no values yet, so they are left for a later call.
        """
        parameters = list(module.parameters()) if with_parameters else []
        for layer in module.modules():
            self._buffers.setdefault(layer, dict(layer._buffers))
        for tensor in (*parameters, *module.buffers()):
            if tensor not in self._values and not is_lazy(tensor):
                self._values[tensor] = tensor.detach().clone()
        for parameter in parameters:
            if parameter not in self._gradients and not is_lazy(parameter):
                self._gradients[parameter] = None if parameter.grad is None else parameter.grad.clone()

    def restore(self) -> None:
        """Undo all changes since the copies were made: replaced buffers, values changed in place, and gradients."""
        for layer, buffers in self._buffers.items():
            layer._buffers = dict(buffers)
        for tensor, saved_value in self._values.items():
            if tensor.shape != saved_value.shape:
                tensor.data = saved_value.clone()
            # An unchanged tensor is not written to, since a constant such as an expanded tensor may reject the write.
            elif not torch.equal(tensor, saved_value.to(tensor)):
                tensor.detach().copy_(saved_value)
        for parameter, gradient in self._gradients.items():
            parameter.grad = None if gradient is None else gradient.to(parameter)


def parameter_shapes(module: nn.Module) -> dict[str, list[int]]:
    """Return the shape of each of a module's parameters by name. A tied parameter appears under all of its names."""
    return {name: list(parameter.shape) for name, parameter in module.named_parameters(remove_duplicate=False)}


def module_state(module: nn.Module, with_parameters: bool) -> ModuleState:
    """Return a module's `state_dict`, or only the buffers in it if `with_parameters` is false."""
    return dict(module.state_dict()) if with_parameters else _persistent_buffers(module)


def load_module_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load a result of `module_state` into a module.

    Buffers are first created or resized to their saved shapes, since training may have created or grown them.
    """
    layers = dict(module.named_modules(remove_duplicate=False))
    for name, value in state.items():
        layer_name, _, attribute = name.rpartition(".")
        if layer_name not in layers or attribute == "_extra_state":
            continue
        layer = layers[layer_name]
        is_buffer = attribute in layer._buffers or not hasattr(layer, attribute)
        if is_buffer:
            _ensure_buffer(module, name, value.shape, value.dtype)
    module.load_state_dict(state, strict=False)


def share_buffers(module: nn.Module, world: World) -> None:
    """Broadcast a module's persistent buffers from the main rank, as DDP does. Every rank must call this."""

    def describe_buffers() -> dict[str, tuple[torch.Size, torch.dtype]]:
        return {name: (buffer.shape, buffer.dtype) for name, buffer in _persistent_buffers(module).items()}

    # The main rank's module may have created or resized a buffer that the other ranks' have not.
    for name, (shape, dtype) in world.run_on_main(describe_buffers).items():
        world.broadcast(_ensure_buffer(module, name, shape, dtype))


def _persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that a module's `state_dict` includes, by name."""
    saved_names = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name in saved_names}


def _ensure_buffer(module: nn.Module, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return a module's buffer by its dotted name, first replacing it with zeros if it is missing or has another shape.

    A new buffer goes on the device of the module's other tensors.
    """
    layer_name, _, attribute = name.rpartition(".")
    layer = module.get_submodule(layer_name)
    buffer = layer._buffers.get(attribute)
    if buffer is None or buffer.shape != shape:
        tensors = [*module.parameters(), *module.buffers()]
        device = tensors[0].device if tensors else None
        buffer = torch.zeros(shape, dtype=dtype, device=device)
        layer._buffers[attribute] = buffer
    return buffer
