"""Runs a model on the meta device, where tensors have shapes and no values, and counts their bytes and FLOPs."""

import weakref
from collections.abc import Collection, Hashable
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
META = torch.device("meta")


class Trace(TorchDispatchMode):
    """Whole numbers that follow from a prompt keep their values, on the CPU, since models branch on ids and grids."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # of matrix products, without attention's
        self._numbers, self._next = weakref.WeakKeyDictionary[torch.UntypedStorage, int](), count()
        self._changes: list[tuple[int, int]] = []  # a storage's number, and its bytes as it is made or freed
        self._ignored: set[int | None] = set()
        self._known: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    @property
    def live(self) -> int:
        """Bytes that were allocated inside, and are still held."""
        return sum(size for number, size in self._changes if number not in self._ignored)

    @property
    def peak(self) -> int:
        return max(accumulate((size for number, size in self._changes if number not in self._ignored), initial=0))

    def ignore(self, tensor: Tensor) -> None:
        self._ignored.add(self._numbers.get(tensor.untyped_storage()))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors([args, *kwargs.values()])
        given = {each.untyped_storage() for each in tensors if each.is_meta}
        if given and all(each.is_meta for each in tensors) and not function._schema.is_mutable:
            result = self._remembered(function, args, kwargs, given)
        else:
            result = _on_meta(function, args, kwargs) if given else function(*args, **kwargs)
        if not given and _is_meta(result) and not (result.is_floating_point() or result.is_complex()):
            return function(*args, **kwargs | {"device": torch.device("cpu")})
        for storage in {each.untyped_storage() for each in _tensors(result) if each.is_meta} - given:
            number = self._numbers[storage] = next(self._next)
            self._changes.append((number, storage.nbytes()))
            weakref.finalize(storage, self._changes.append, (number, -storage.nbytes()))
        if function is aten._grouped_mm.default:
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif given and function.overloadpacket in _PRODUCTS:
            self.flops += flop_registry[function.overloadpacket](*args, **kwargs, out_val=result)
        return result

    def _remembered(self, function: Any, args: Any, kwargs: Any, given: Collection[torch.UntypedStorage]) -> Any:
        """torch takes up to a millisecond to work out a shape, and layers and chunks ask for the same ones again."""
        key = function, _signature([args, *kwargs.items()])
        if key in self._known:
            shape, strides, dtype = self._known[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device=META)
        result = _on_meta(function, args, kwargs)
        is_new = _is_meta(result) and result.untyped_storage() not in given
        if is_new and result.untyped_storage().nbytes() == result.nbytes:
            self._known[key] = result.shape, result.stride(), result.dtype
        return result


def _signature(value: Any) -> tuple[Any, ...]:
    """All that a result's shape and type can follow from."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _tensors(value: Any) -> list[Tensor]:
    """In an operator's arguments or results. torch's own walk over a tree would take most of a trace's time."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _on_meta(function: Any, args: Any, kwargs: Any) -> Any:
    """What would need a value gets zeros."""
    first = args[0] if args else None
    if function is aten._local_scalar_dense.default:
        return torch.zeros((), dtype=args[0].dtype).item()
    if function is aten._to_copy.default and kwargs.get("device", META) != META:
        return torch.zeros_like(args[0], **kwargs)
    if function is aten.new_zeros.default and kwargs.get("dtype") == torch.bool:
        return torch.zeros(args[1], dtype=torch.bool)
    if function is aten.copy_.default and not _is_meta(first):
        return first
    if function is aten._grouped_mm.default:  # a mixture's experts; torch knows the shape for bfloat16 only
        groups = () if args[1].ndim == 3 else (len(args[2]),)
        return args[0].new_empty(*groups, args[0].shape[-2], args[1].shape[-1])
    if function is aten.index.Tensor and _is_meta(first):  # a mask decides the shape; an unknown one takes all
        return function(first, tree_map_only(Tensor, _with_values, args[1]))
    if not all(each.is_meta for each in _tensors([args, *kwargs.values()])):
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(META) if each.ndim else each, (args, kwargs))
    return function(*args, **kwargs)


def _with_values(index: Tensor) -> Tensor:
    return torch.ones_like(index, device="cpu") if index.is_meta and index.dtype == torch.bool else index


class _FlashAttention(torch.autograd.Function):
    """Keeps what a fused kernel would. On the meta device, torch takes the one whose memory is quadratic."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, tokens, _ = query.shape
        out = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, out, None if mask is None else query.new_empty(mask.shape))
        return out

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None


@torch.library.impl("aten::scaled_dot_product_attention", "AutogradMeta")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    return _FlashAttention.apply(query, key, value, attn_mask)
