"""Copies between weights and their float32 master weights, in few kernels however many small weights there are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

# A gradient of this many elements takes a GPU about as long to add as the host takes to launch the addition.
_SMALL_WEIGHT_ELEMENTS = 1_000_000
# Smaller gradients are upcast together in buckets of this size, which take 6 bytes of scratch memory per element.
_BUCKET_ELEMENTS = 4_000_000


class MasterPair(NamedTuple):
    """A trainable weight, and the float32 copy of it that the optimizer updates."""

    weight: Tensor
    master: Tensor  # for a float32 weight, the same memory


@torch.no_grad()
def move_gradients_to_masters(pairs: Sequence[MasterPair]) -> None:
    """Add each weight's gradient to its float32 master's gradient, and free it. Small ones are moved in buckets."""
    small_pairs = []
    for pair in pairs:
        weight, master = pair
        if weight.grad is None:
            continue
        if _should_bucket(weight):
            small_pairs.append(pair)
            continue
        if master.grad is None:
            master.grad = weight.grad.float()
        else:
            master.grad.add_(weight.grad)
        weight.grad = None
    for bucket in _buckets(small_pairs):
        _move_bucket(bucket)


@torch.no_grad()
def copy_masters_to_weights(pairs: Sequence[MasterPair]) -> None:
    """Round the float32 masters into their half-precision weights. A float32 weight already is its master."""
    half_pairs = [pair for pair in pairs if pair.weight.dtype != torch.float32]
    if half_pairs:
        torch._foreach_copy_([pair.weight for pair in half_pairs], [pair.master for pair in half_pairs])


def _should_bucket(weight: Tensor) -> bool:
    """Return whether a weight's gradient is best upcast in a bucket with others: if it is small and not float32."""
    # The fused optimizer needs a gradient to have its weight's strides, and those from a bucket are contiguous.
    return weight.dtype != torch.float32 and weight.numel() < _SMALL_WEIGHT_ELEMENTS and weight.is_contiguous()


def _buckets(pairs: Sequence[MasterPair]) -> Iterator[list[MasterPair]]:
    """Group consecutive weights into buckets, each of which is closed once it has `_BUCKET_ELEMENTS` elements."""
    bucket: list[MasterPair] = []
    num_elements = 0
    for pair in pairs:
        bucket.append(pair)
        num_elements += pair.weight.numel()
        if num_elements >= _BUCKET_ELEMENTS:
            yield bucket
            bucket = []
            num_elements = 0
    if bucket:
        yield bucket


def _move_bucket(bucket: Sequence[MasterPair]) -> None:
    """Add a bucket's half-precision gradients to their masters' gradients in a few kernels, and free them.

    They are first upcast as one flat tensor, since `_foreach_add_` is a single kernel only for equal dtypes.
    """
    gradients = [pair.weight.grad for pair in bucket]
    flat_gradients = _flatten_dense_tensors(gradients).float()
    upcast_gradients = _unflatten_dense_tensors(flat_gradients, gradients)

    accumulators = []
    addends = []
    for (weight, master), gradient in zip(bucket, upcast_gradients, strict=True):
        weight.grad = None
        if master.grad is None:
            master.grad = gradient
        else:
            accumulators.append(master.grad)
            addends.append(gradient)
    if accumulators:
        torch._foreach_add_(accumulators, addends)
