"""Checks of values that lie on a GPU. Reading one would make the host wait, so they are read together at the end."""

from collections.abc import Callable

import torch
from torch import Tensor

from opsd.errors import UserError


class Checks:
    """The checks of one micro-batch."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[], UserError]]] = []

    def require(self, is_fine: Tensor, error: Callable[[], UserError]) -> None:
        """Raise `error()` unless the scalar `is_fine` is true: at once if it is on the host, and else in `settle`."""
        if not _is_on_host(is_fine):
            self._waiting.append((is_fine, error))
        elif not is_fine:
            raise error()

    def settle(self) -> None:
        """Raise the error of the first check that has failed."""
        waiting = self._waiting
        self._waiting = []
        if not waiting:
            return
        device = waiting[0][0].device
        verdicts = torch.stack([is_fine.to(device) for is_fine, _ in waiting]).tolist()
        for is_fine, (_, error) in zip(verdicts, waiting, strict=True):
            if not is_fine:
                raise error()


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
