"""Fuses a divergence's element-wise work with `torch.compile`: some thirty passes over the logits become a few."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.errors import first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


def fused(function: Callable[..., T], logits: Tensor, settings: LossSettings) -> Callable[..., T]:
    """A GPU's loss is bound by memory traffic. A CPU's works on pieces that stay in its cache."""
    return _Compiled.of(function) if (logits.is_cuda if settings.compile == "auto" else settings.compile) else function


class _Compiled:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain, self._best = function, torch.compile(function)

    @staticmethod
    @cache
    def of(function: Callable[..., Any]) -> "_Compiled":
        return _Compiled(function)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._best(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:  # a machine without a C compiler, for one
            log.warning(f"The loss goes on without torch.compile (loss.compile): {first_line(error)}")
            self._best = self._plain
            return self._plain(*arguments)
