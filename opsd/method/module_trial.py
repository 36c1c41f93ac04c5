"""The trial of objectives that are `nn.Module`s, which gives lazy layers their shapes and changes nothing else."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from opsd.distributed import universal
from opsd.errors import as_user_error
from opsd.objectives import ModuleSnapshot, ObjectiveModule, ObjectiveModules, has_trainable_parameters

_INITIAL_STATE = "__opsd_initial_state__"  # the attribute in which an imported instance keeps its `ModuleSnapshot`


@contextmanager
def modules_on_trial(modules: ObjectiveModules, device: torch.device) -> Iterator[None]:
    """Prepare the objective modules for trial calls inside this context, and afterwards undo those calls' changes.

    Trainable modules are moved to `device`, and stay there. A lazy layer keeps the initial values that it gets from
    its first call.
    """
    entries = modules.by_objective.values()
    snapshot = ModuleSnapshot()

    def snapshot_layer(layer: nn.Module, _inputs: object) -> None:
        snapshot.add(layer)

    with ExitStack() as cleanup:
        cleanup.callback(snapshot.restore)
        for entry in entries:
            # An earlier run in this process may have trained an imported instance, but its import path stands for the
            # values that its file gives it.
            if entry.is_imported and _INITIAL_STATE in vars(entry.module):
                vars(entry.module)[_INITIAL_STATE].restore()
            if has_trainable_parameters(entry.module):
                with entry.plugin.reporting_failures():
                    entry.module.to(device)

        for entry in entries:
            snapshot.add(entry.module)
            for layer in entry.module.modules():
                # A lazy layer's built-in hook runs before this one, and initializes its tensors.
                if isinstance(layer, LazyModuleMixin):
                    cleanup.enter_context(layer.register_forward_pre_hook(snapshot_layer))
        yield


def finalize_modules(modules: ObjectiveModules, device: torch.device) -> None:
    """Fix which parameters train after the trial, and raise a `UserError` for a module that cannot be trained or saved.

    An imported instance also keeps a snapshot of its initial state, from which a later run in this process starts.
    """
    modules.settle()
    for entry in modules.by_objective.values():
        _require_shapes(entry)
        if not entry.saves_parameters:
            continue
        _require_device(entry, device)
        _require_loadable_state(entry)
        if entry.is_imported and _INITIAL_STATE not in vars(entry.module):
            initial_state = ModuleSnapshot()
            initial_state.add(entry.module)
            vars(entry.module)[_INITIAL_STATE] = initial_state


def _require_shapes(entry: ObjectiveModule) -> None:
    """Raise a `UserError` if a module has a lazy layer without a shape, because the trial did not call it."""
    for name, tensor in (*entry.module.named_parameters(), *entry.module.named_buffers()):
        if is_lazy(tensor):
            raise entry.plugin.error(
                f"has a lazy layer that its trial did not call, so `{name}` has no shape. Give that layer its sizes, "
                "or call it on every call, ahead of any condition"
            )


def _require_device(entry: ObjectiveModule, device: torch.device) -> None:
    """Raise a `UserError` if a module has created or moved a trainable parameter away from the training device."""
    for name, parameter in entry.module.named_parameters():
        if parameter.requires_grad and parameter.device != device:
            raise entry.plugin.error(f"has put its parameter `{name}` on {parameter.device}, and trains on {device}")


def _require_loadable_state(entry: ObjectiveModule) -> None:
    """Raise a `UserError` if a module's `state_dict` has extra state that could be saved but not loaded safely."""
    with (
        entry.plugin.reporting_failures(),
        as_user_error("its state_dict should hold only tensors, numbers, text and lists"),
    ):
        extra_state = [value for value in entry.module.state_dict().values() if not isinstance(value, Tensor)]
        serialized = universal.serialize(extra_state)
        torch.load(io.BytesIO(serialized), weights_only=True)
