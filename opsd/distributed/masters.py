"""Moves values between weights and their float32 masters, with few kernels however many small weights there are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

# A gradient of this many elements takes a GPU about as long to add as the host takes to launch the addition.
_SMALL_WEIGHT = 1_000_000
# Small gradients are widened together, at 6 bytes of scratch for each element.
_BUCKET = 4_000_000


class Pair(NamedTuple):
    weight: Tensor
    master: Tensor  # for a float32 weight, the same memory


@torch.no_grad()
def move_gradients_to_masters(pairs: Sequence[Pair]) -> None:
    """Add each weight's gradient to its master's, and free it."""
    small_pairs = []
    for pair in pairs:
        weight, master = pair
        if weight.grad is None:
            continue
        if _gains_from_bucket(weight):
            small_pairs.append(pair)
            continue
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None
    for bucket in _buckets(small_pairs):
        _move_together(bucket)


@torch.no_grad()
def round_masters_into_weights(pairs: Sequence[Pair]) -> None:
    narrow_pairs = [pair for pair in pairs if pair.weight.dtype != torch.float32]
    if narrow_pairs:
        torch._foreach_copy_([pair.weight for pair in narrow_pairs], [pair.master for pair in narrow_pairs])


def _gains_from_bucket(weight: Tensor) -> bool:
    # The fused optimizer needs a gradient to have its weight's strides, and those from a bucket are contiguous.
    return weight.dtype != torch.float32 and weight.numel() < _SMALL_WEIGHT and weight.is_contiguous()


def _buckets(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    bucket: list[Pair] = []
    elements = 0
    for pair in pairs:
        bucket.append(pair)
        elements += pair.weight.numel()
        if elements >= _BUCKET:
            yield bucket
            bucket = []
            elements = 0
    if bucket:
        yield bucket


def _move_together(bucket: Sequence[Pair]) -> None:
    """Widen a bucket's gradients as one tensor, since `_foreach_add_` has one kernel only for equal types."""
    gradients = [pair.weight.grad for pair in bucket]
    widened = _unflatten_dense_tensors(_flatten_dense_tensors(gradients).float(), gradients)
    totals = []
    parts = []
    for (weight, master), gradient in zip(bucket, widened, strict=True):
        weight.grad = None
        if master.grad is None:
            master.grad = gradient
        else:
            totals.append(master.grad)
            parts.append(gradient)
    if totals:
        torch._foreach_add_(totals, parts)
