"""A model's last layer, from hidden states to logits. The loss and the sampler apply it themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from opsd.models.layers.cpu_matmul import times_transposed

# A GPU's fastest matrix kernels need rows whose length is a multiple of this, which a tokenizer's size seldom is.
ALIGNMENT = 8


@dataclass(frozen=True, eq=False)
class Head:
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)"""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, weight=change(self.weight), bias=None if self.bias is None else change(self.bias))

    def cut(self, width: int) -> Self:
        return self.map(lambda each: each[:width])

    def logits(self, hidden: Tensor, width: int | None = None) -> Tensor:
        """The first `width`, in float32, for use outside autograd."""
        width = width or len(self.weight)
        weight = self.weight[: width + -width % ALIGNMENT]
        return self.cut(width).finish(times_transposed(hidden.to(weight.device), weight)[..., :width].float())

    def finish(self, products: Tensor) -> Tensor:
        """Turns `hidden @ weight.T` into logits, in place."""
        if self.bias is not None:
            products += self.bias
        if self.cap is not None:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return products if self.scale == 1 else products.mul_(self.scale)

    def slopes(self, logits: Tensor) -> Tensor | float | None:
        """Each logit's derivative in its product. None where that is 1."""
        if self.cap is not None:
            return (logits / self.cap).square_().neg_().add_(1).mul_(self.scale)
        return None if self.scale == 1 else self.scale
