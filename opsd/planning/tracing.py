"""The counting of a model's allocations and FLOPs on the meta device, where tensors have shapes but no values."""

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

_MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)


class MetaTrace(TorchDispatchMode):
    """A dispatch mode that records every allocation and release of a meta tensor, and counts FLOPs.

    Integer and boolean tensors that derive from a prompt stay on the CPU with their values, since models branch on ids
    and image grids.

    Attributes:
        flops: The FLOPs of all matrix products so far, except attention's.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._storage_ids = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._id_counter = count()
        self._events: list[tuple[int, int]] = []  # a storage's id and its bytes, which are negative when it is freed
        self._ignored_ids: set[int | None] = set()
        self._output_layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    @property
    def live_bytes(self) -> int:
        """The bytes that were allocated under this mode, and have not been freed."""
        return sum(self._size_changes())

    @property
    def peak_bytes(self) -> int:
        """The highest that `live_bytes` has been."""
        return max(accumulate(self._size_changes(), initial=0))

    def _size_changes(self) -> list[int]:
        """Return the bytes of each allocation and, negated, of each release, in order and without the ignored ones."""
        return [size for storage_id, size in self._events if storage_id not in self._ignored_ids]

    def ignore(self, tensor: Tensor) -> None:
        """Leave a tensor's storage out of `live_bytes` and `peak_bytes`, for the whole of its lifetime."""
        self._ignored_ids.add(self._storage_ids.get(tensor.untyped_storage()))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, on the meta device if any input is there, and record its new storages and its FLOPs."""
        kwargs = kwargs or {}
        inputs = _flatten_tensors([args, *kwargs.values()])
        meta_storages = {tensor.untyped_storage() for tensor in inputs if tensor.is_meta}
        if not meta_storages:
            result = function(*args, **kwargs)
            # A new integer or boolean tensor, such as an `arange`, is made on the CPU instead, to have its values.
            if _is_meta(result) and not (result.is_floating_point() or result.is_complex()):
                return function(*args, **kwargs | {"device": torch.device("cpu")})
        elif all(tensor.is_meta for tensor in inputs) and not function._schema.is_mutable:
            result = self._run_cached(function, args, kwargs, meta_storages)
        else:
            result = _run_on_meta(function, args, kwargs)

        output_storages = {tensor.untyped_storage() for tensor in _flatten_tensors(result) if tensor.is_meta}
        for storage in output_storages - meta_storages:
            self._record_allocation(storage)
        if function is aten._grouped_mm.default:  # torch's registry has no formula for it
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif meta_storages and function.overloadpacket in _MATRIX_PRODUCTS:
            self.flops += flop_registry[function.overloadpacket](*args, **kwargs, out_val=result)
        return result

    def _record_allocation(self, storage: torch.UntypedStorage) -> None:
        """Record that a storage has been allocated, and arrange to record its release when it is garbage collected."""
        storage_id = next(self._id_counter)
        self._storage_ids[storage] = storage_id
        self._events.append((storage_id, storage.nbytes()))
        weakref.finalize(storage, self._events.append, (storage_id, -storage.nbytes()))

    def _run_cached(
        self, function: Any, args: Any, kwargs: Any, input_storages: Collection[torch.UntypedStorage]
    ) -> Any:
        """Run an operator on meta tensors, and cache its result's layout so that an equal call only has to allocate.

        torch takes up to a millisecond to work out a shape, and layers and chunks repeat the same calls. Only a result
        that is a single tensor with a new storage of its own size is cached.
        """
        key = (function, _signature([args, *kwargs.items()]))
        if key in self._output_layouts:
            shape, strides, dtype = self._output_layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device=META)
        result = _run_on_meta(function, args, kwargs)
        has_new_storage = _is_meta(result) and result.untyped_storage() not in input_storages
        if has_new_storage and result.untyped_storage().nbytes() == result.nbytes:
            self._output_layouts[key] = (result.shape, result.stride(), result.dtype)
        return result


def _signature(value: Any) -> tuple[Any, ...]:
    """Reduce an operator's arguments to a hashable key of all that its result's shape and dtype can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_signature(item) for item in value)
    return type(value), value


def _flatten_tensors(value: Any) -> list[Tensor]:
    """Return all tensors in nested lists and tuples. torch's pytree functions would take most of a trace's time."""
    if isinstance(value, Tensor):
        return [value]
    tensors = []
    if isinstance(value, list | tuple):
        for item in value:
            tensors += _flatten_tensors(item)
    return tensors


def _is_meta(value: Any) -> bool:
    """Return whether a value is a tensor on the meta device."""
    return isinstance(value, Tensor) and value.is_meta


def _run_on_meta(function: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that has a meta tensor among its inputs, working around the cases in which torch would raise.

    An operator that would need a meta tensor's values gets zeros, and inputs on the CPU are moved to the meta device.
    """
    first_argument = args[0] if args else None
    if function is aten._local_scalar_dense.default:  # `.item()`
        return torch.zeros((), dtype=args[0].dtype).item()
    if function is aten._to_copy.default and kwargs.get("device", META) != META:  # `.cpu()`
        return torch.zeros_like(args[0], **kwargs)
    if function is aten.new_zeros.default and kwargs.get("dtype") == torch.bool:  # a mask, which needs its values
        return torch.zeros(args[1], dtype=torch.bool)
    if function is aten.copy_.default and not _is_meta(first_argument):
        return first_argument
    if function is aten._grouped_mm.default:  # of a mixture's experts. torch knows its shape only for bfloat16.
        group_axis = () if args[1].ndim == 3 else (len(args[2]),)
        return args[0].new_empty(*group_axis, args[0].shape[-2], args[1].shape[-1])
    if function is aten.index.Tensor and _is_meta(first_argument):  # a mask's values decide the result's shape
        return function(first_argument, tree_map_only(Tensor, _fill_unknown_mask, args[1]))
    if not all(tensor.is_meta for tensor in _flatten_tensors([args, *kwargs.values()])):
        args, kwargs = tree_map_only(Tensor, _to_meta_unless_scalar, (args, kwargs))
    return function(*args, **kwargs)


def _fill_unknown_mask(index: Tensor) -> Tensor:
    """Replace a boolean index on the meta device by a CPU mask that selects everything, which is the worst case."""
    if index.is_meta and index.dtype == torch.bool:
        return torch.ones_like(index, device="cpu")
    return index


def _to_meta_unless_scalar(tensor: Tensor) -> Tensor:
    """Move a tensor to the meta device, unless it has no dimensions, since torch accepts a CPU scalar anywhere."""
    return tensor.to(META) if tensor.ndim else tensor


class _FlashAttention(torch.autograd.Function):
    """A stand-in for attention on the meta device, which allocates and saves only what a fused kernel would.

    torch itself would choose the implementation whose memory is quadratic in the length.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Allocate attention's [batch, heads, tokens, dim] output, and save it with the inputs and a mask's copy."""
        batch, heads, tokens, _ = query.shape
        output = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
        saved_mask = None if mask is None else query.new_empty(mask.shape)
        ctx.save_for_backward(query, key, value, output, saved_mask)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        """Allocate the gradients of the query, the key and the value. The mask has none."""
        query, key, value = ctx.saved_tensors[:3]
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None


@torch.library.impl("aten::scaled_dot_product_attention", "AutogradMeta")
def _meta_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    """Replace `scaled_dot_product_attention` on the meta device, so that it takes the memory of a fused kernel."""
    return _FlashAttention.apply(query, key, value, attn_mask)
