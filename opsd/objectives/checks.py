"""Checks of tensor values that do not make the host wait for the GPU each time."""

from collections.abc import Callable

import torch
from torch import Tensor

from opsd.errors import UserError


class DeferredChecks:
    """The pending checks of one micro-batch. Their results are copied from the GPU together, with one wait."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Callable[[], UserError]]] = []

    def require(self, is_valid: Tensor, make_error: Callable[[], UserError]) -> None:
        """Raise `make_error()` unless the scalar `is_valid` is true. For a GPU tensor, that waits for `settle`."""
        if not _is_on_host(is_valid):
            self._pending.append((is_valid, make_error))
        elif not is_valid:
            raise make_error()

    def settle(self) -> None:
        """Evaluate and clear the pending checks, and raise the error of the first one that failed."""
        pending = self._pending
        self._pending = []
        if not pending:
            return
        flags = [is_valid for is_valid, _ in pending]
        device = flags[0].device
        results = torch.stack([flag.to(device) for flag in flags]).tolist()
        for has_passed, (_, make_error) in zip(results, pending, strict=True):
            if not has_passed:
                raise make_error()


def _is_on_host(tensor: Tensor) -> bool:
    """Return whether a tensor's value can be used without waiting for a GPU."""
    return tensor.is_cpu
