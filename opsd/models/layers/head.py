"""The LM head, which maps hidden states to logits. The loss and the sampler apply it themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from opsd.models.layers.cpu_matmul import times_transposed

# A GPU's fastest matrix kernels need sizes that are a multiple of this, which a vocabulary's size seldom is.
HEAD_ALIGNMENT = 8


@dataclass(frozen=True, eq=False)
class Head:
    """The LM head as plain tensors, with the scale and the soft cap that some models apply to its output.

    It computes `logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)`, without the `tanh` if `cap` is `None`.
    """

    weight: Tensor  # [vocab, hidden]
    bias: Tensor | None = None  # [vocab]
    scale: float = 1.0
    cap: float | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The weight, followed by the bias if there is one."""
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def map(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a head with `transform` applied to its weight, and to its bias if it has one."""
        weight = transform(self.weight)
        bias = None if self.bias is None else transform(self.bias)
        return replace(self, weight=weight, bias=bias)

    def truncate(self, width: int) -> Self:
        """Return a view of this head that produces only the first `width` logits."""
        return self.map(lambda tensor: tensor[:width])

    def logits(self, hidden: Tensor, width: int | None = None) -> Tensor:
        """Compute float32 logits of [..., width] from hidden states of [..., hidden], for use without gradient.

        `width` limits the result to the first entries of the vocabulary, and defaults to all of them.
        """
        width = width or len(self.weight)
        aligned_width = width + -width % HEAD_ALIGNMENT  # rounded up, for the faster kernels
        weight = self.weight[:aligned_width]
        products = times_transposed(hidden.to(weight.device), weight)[..., :width].float()
        return self.truncate(width).to_logits_(products)

    def to_logits_(self, products: Tensor) -> Tensor:
        """Turn `products`, the [..., vocab] result of `hidden @ weight.T`, into logits in place, and return it."""
        if self.bias is not None:
            products += self.bias
        if self.cap is not None:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return products if self.scale == 1 else products.mul_(self.scale)

    def slopes(self, logits: Tensor) -> Tensor | float | None:
        """Return the derivative of `logits` with respect to `hidden @ weight.T`, for a hand-written backward pass.

        It is a tensor of the same shape under a soft cap, the scale if there is only a scale, and `None` if it is 1.
        """
        if self.cap is not None:
            return (logits / self.cap).square_().neg_().add_(1).mul_(self.scale)  # scale * (1 - tanh**2)
        return None if self.scale == 1 else self.scale
