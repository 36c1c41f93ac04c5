"""`PagedAttention` for CUDA, in three Triton kernels: store, attend to each page, and merge.

The kernels find the pool and the layout through a directory of addresses and sizes, which itself never moves. So a
CUDA graph that was recorded once serves every later layout, and the pool can be freed while the model trains.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from opsd.rollout.native.kv_cache import Layout
from opsd.rollout.native.paged_attention import PAGE_SIZE
from opsd.rollout.transfer import send

# The directory's entries: numbers, then addresses.
STEP, ROWS, CAPACITY, ITEMS, MOST_SPLITS, POOL, OUTPUTS, LSES, PAGES, STARTS, FILLED, READERS, SPLITS, SLOTS = map(
    tl.constexpr, range(14)
)
_PROGRAMS = 2048  # enough to fill a GPU. Each takes as many pages as it must.


class TritonPagedAttention:
    def __init__(self, device: torch.device, dtype: torch.dtype, page_size: int = PAGE_SIZE) -> None:
        self.dtype = dtype
        self.page_size = page_size
        self._directory = torch.zeros(SLOTS.value + 1, dtype=torch.int64, device=device)
        self._held: list[Tensor] = []  # all that the directory points to

    def load(self, pool: Tensor, layout: Layout, heads: int) -> None:
        tables = layout.pages, layout.starts, layout.filled, layout.readers, layout.splits, layout.slots
        sent = send(np.concatenate([table.ravel() for table in tables], dtype=np.int64), pool.device)
        outputs = pool.new_empty(len(layout.readers), heads, pool.shape[5], dtype=torch.float32)
        lses = pool.new_empty(len(layout.readers), heads, dtype=torch.float32)
        self._held = [pool, outputs, lses, *sent.split([table.size for table in tables])]
        sizes = [0, len(layout.splits), pool.shape[2], len(layout.pages), layout.splits.shape[1]]
        self._directory.copy_(send(sizes + [tensor.data_ptr() for tensor in self._held], pool.device))

    def go_to(self, step: int) -> None:
        self._directory[STEP.value].fill_(step)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store and attend. Rows past the layout's are padding: they store nothing, and get zeros."""
        return _paged_attention(self._directory, query, key, value, layer, scale, self.page_size)

    def unload(self) -> None:
        self._held = []


@torch.library.custom_op("opsd::paged_attention", mutates_args=())
def _paged_attention(
    directory: Tensor, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, page_size: int
) -> Tensor:
    query = _with_dense_rows(query)
    key = _with_dense_rows(key)
    value = _with_dense_rows(value)
    rows, heads, dim = query.shape
    key_heads = key.shape[1]
    output = query.new_empty(query.shape)
    sizes = {"DIM": dim, "WIDTH": max(16, triton.next_power_of_2(dim))}
    pool = {"KEY_HEADS": key_heads, "PAGE": page_size, **sizes}
    with torch.cuda.device_of(query):
        store[rows, key_heads](directory, key, value, key.stride(0), value.stride(0), layer, **pool)
        grid = triton.cdiv(_PROGRAMS, key_heads), key_heads
        attend[grid](directory, query, query.stride(0), layer, scale, HEADS=heads, **pool, num_stages=1)
        merge[rows, heads](directory, output, HEADS=heads, **sizes)
    return output


@_paged_attention.register_fake
def _(directory: Tensor, query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _with_dense_rows(states: Tensor) -> Tensor:
    """Copy [rows, heads, dim] unless each row is contiguous. The kernels take any distance between rows."""
    return states if states.stride()[1:] == (states.shape[2], 1) else states.contiguous()


@triton.jit
def _table(directory: tl.tensor, entry: tl.constexpr) -> tl.tensor:
    return tl.load(directory + entry).to(tl.pointer_type(tl.int64))


@triton.jit
def _buffer(directory: tl.tensor, entry: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The start of an allocation is aligned, which lets loads be wide."""
    return tl.multiple_of(tl.load(directory + entry).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["layer"])
def store(
    directory: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    layer: tl.tensor,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write one row's key and value of one head to their slot."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    rows = tl.load(directory + ROWS)
    if row < rows:
        capacity = tl.load(directory + CAPACITY)
        dims = tl.arange(0, WIDTH)
        slot = tl.load(_table(directory, SLOTS) + tl.load(directory + STEP) * rows + row)
        block = ((2 * layer * capacity + slot // PAGE) * KEY_HEADS + head) * PAGE * DIM
        keys = _buffer(directory, POOL, key.dtype.element_ty) + block
        values = keys + capacity * KEY_HEADS * PAGE * DIM
        new_key = tl.load(key + row * key_stride + head * DIM + dims, dims < DIM)
        new_value = tl.load(value + row * value_stride + head * DIM + dims, dims < DIM)
        tl.store(keys + dims * PAGE + slot % PAGE, new_key, dims < DIM)
        tl.store(values + slot % PAGE * DIM + dims, new_value, dims < DIM)


@triton.jit(do_not_specialize=["layer"])
def attend(
    directory: tl.tensor,
    query: tl.tensor,
    query_stride: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Load a page's keys and values for one head, and give them to all of its readers, 16 queries at a time."""
    item = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1)
    items = tl.load(directory + ITEMS)
    capacity = tl.load(directory + CAPACITY)
    pool = _buffer(directory, POOL, query.dtype.element_ty)
    starts = _table(directory, STARTS)
    places = tl.arange(0, PAGE)
    dims = tl.arange(0, WIDTH)[None, :]
    group = HEADS // KEY_HEADS
    while item < items:
        page = tl.load(_table(directory, PAGES) + item)
        filled = tl.load(_table(directory, FILLED) + tl.load(directory + STEP) * items + item).to(tl.int32)
        is_token = places < filled
        # Empty slots may hold NaN, and are not fetched. Keys come in whole runs of 16, which keeps their loads wide.
        # An empty one among those spoils only its own score, which is replaced below.
        is_fetched = places < (filled + 15) // 16 * 16
        block = pool + ((2 * layer * capacity + page) * KEY_HEADS + key_head) * PAGE * DIM
        key_dims = tl.arange(0, WIDTH)[:, None]
        keys = tl.load(block + key_dims * PAGE + places[None, :], (key_dims < DIM) & is_fetched[None, :], 0.0)
        value_block = block + capacity * KEY_HEADS * PAGE * DIM
        values = tl.load(value_block + places[:, None] * DIM + dims, is_token[:, None] & (dims < DIM), 0.0)
        first = tl.load(starts + item) * group
        end = tl.load(starts + item + 1) * group
        while first < end:
            lanes = first + tl.arange(0, 16)
            split = lanes // group
            head = key_head * group + lanes % group
            is_query = lanes < end
            wanted = is_query[:, None] & (dims < DIM)
            row = tl.load(_table(directory, READERS) + split, is_query, 0)
            queries = tl.load(query + (row * query_stride + head * DIM)[:, None] + dims, wanted, 0.0)
            scores = tl.dot(queries, keys, input_precision="ieee") * scale
            scores = tl.where(is_token[None, :], scores, -1e30)  # finite, for a page that has no token yet
            top = tl.max(scores, 1)
            weights = tl.exp(scores - top[:, None])
            total = tl.sum(weights, 1)
            output = tl.dot(weights.to(values.dtype), values, input_precision="ieee") / total[:, None]
            result = split * HEADS + head
            tl.store(_buffer(directory, OUTPUTS, tl.float32) + result[:, None] * DIM + dims, output, wanted)
            tl.store(_buffer(directory, LSES, tl.float32) + result, top + tl.log(total), is_query)
            first += 16
        item += tl.num_programs(0)


@triton.jit
def merge(directory: tl.tensor, output: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Take a running softmax over one row's splits, for one head, 16 at a time."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, WIDTH)
    most = tl.load(directory + MOST_SPLITS)
    first = row * most
    end = tl.where(row < tl.load(directory + ROWS), (row + 1) * most, 0)
    top = tl.full([], -1e30, tl.float32)
    total = tl.full([], 0, tl.float32)
    merged = tl.zeros([WIDTH], tl.float32)
    while first < end:
        lanes = first + tl.arange(0, 16)
        split = tl.load(_table(directory, SPLITS) + lanes, lanes < end, -1)
        result = split * HEADS + head
        wanted = (split >= 0)[:, None] & (dims < DIM)[None, :]
        lse = tl.load(_buffer(directory, LSES, tl.float32) + result, split >= 0, -float("inf"))
        parts = tl.load(_buffer(directory, OUTPUTS, tl.float32) + result[:, None] * DIM + dims[None, :], wanted, 0.0)
        higher = tl.maximum(top, tl.max(lse, 0))
        weights = tl.exp(lse - higher)
        kept = tl.exp(top - higher)
        merged = merged * kept + tl.sum(parts * weights[:, None], 0)
        total = total * kept + tl.sum(weights, 0)
        top = higher
        first += 16
    merged = merged / tl.maximum(total, 1e-30)
    tl.store(output + (row * HEADS + head) * DIM + dims, merged.to(output.dtype.element_ty), dims < DIM)
