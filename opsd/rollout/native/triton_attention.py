"""The Triton implementation of `PagedAttention`, for CUDA.

Three kernels run in each layer: `store` writes the new keys and values, `attend` computes attention within each page,
and `merge` combines each row's pages by their log-sum-exps, as in Flash-Decoding.

The kernels find the pool and the page table through a directory: a small tensor of sizes and addresses, which itself
never moves. So a CUDA graph that was recorded once works for every later page table, and the pool can be freed while
the model trains.

In all kernels, `PAGE` is the page size, `DIM` the size of a head, and `WIDTH` is `DIM` padded to a power of two.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from opsd.rollout.native.kv_cache import PageLayout
from opsd.rollout.native.paged_attention import PAGE_SIZE
from opsd.rollout.transfer import send

# The indices of the directory's entries. The first five are numbers.
STEP = tl.constexpr(0)  # the current step of the page table
NUM_ROWS = tl.constexpr(1)  # without a CUDA graph's padding
CAPACITY = tl.constexpr(2)  # the number of pages in the pool
NUM_LISTED_PAGES = tl.constexpr(3)  # the length of `PageLayout.pages`
MAX_SPLITS = tl.constexpr(4)  # per row
# The addresses of the pool, and of the two buffers that `attend` writes and `merge` reads.
POOL = tl.constexpr(5)
OUTPUTS = tl.constexpr(6)  # [splits, heads, dim]
LSES = tl.constexpr(7)  # [splits, heads] log-sum-exps
# The addresses of the `PageLayout` arrays of the same names.
PAGES = tl.constexpr(8)
STARTS = tl.constexpr(9)
FILLED = tl.constexpr(10)
READERS = tl.constexpr(11)
SPLITS = tl.constexpr(12)
SLOTS = tl.constexpr(13)

_PROGRAMS = 2048  # the size of `attend`'s grid, which is enough to fill a GPU. Each program loops over pages.


class TritonPagedAttention:
    """The implementation of `PagedAttention` in Triton kernels, which can be recorded in a CUDA graph."""

    def __init__(self, device: torch.device, dtype: torch.dtype, page_size: int = PAGE_SIZE) -> None:
        self.dtype = dtype
        self.page_size = page_size
        self._directory = torch.zeros(SLOTS.value + 1, dtype=torch.int64, device=device)
        self._buffers: list[Tensor] = []  # keeps alive the tensors whose addresses are in the directory

    def load(self, pool: Tensor, layout: PageLayout, heads: int) -> None:
        """Copy a page table to the device, and write its sizes and addresses to the directory that the kernels use.

        `pool` is [layers, key or value, pages, key heads, page size, dim], and `heads` counts the query heads.
        """
        tables = (layout.pages, layout.starts, layout.filled, layout.readers, layout.splits, layout.slots)
        flat_tables = np.concatenate([table.ravel() for table in tables], dtype=np.int64)  # so that one copy sends all
        device_tables = send(flat_tables, pool.device).split([table.size for table in tables])

        num_splits = len(layout.readers)
        outputs = pool.new_empty(num_splits, heads, pool.shape[5], dtype=torch.float32)  # [splits, heads, dim]
        lses = pool.new_empty(num_splits, heads, dtype=torch.float32)
        self._buffers = [pool, outputs, lses, *device_tables]

        # Both lists are in the order of the directory's indices, from `STEP` on.
        num_rows, max_splits = layout.splits.shape
        numbers = [0, num_rows, pool.shape[2], len(layout.pages), max_splits]
        addresses = [tensor.data_ptr() for tensor in self._buffers]
        self._directory.copy_(send(numbers + addresses, pool.device))

    def select_step(self, step: int) -> None:
        """Select the step of the loaded page table that the kernels compute next."""
        self._directory[STEP.value].fill_(step)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Write the step's keys and values to the cache's `layer`, and attend to each row's whole sequence.

        The inputs and the result are [rows, heads, dim]. Rows beyond the page table's are a CUDA graph's padding: they
        write nothing, and their result is zero.
        """
        return _paged_attention(self._directory, query, key, value, layer, scale, self.page_size)

    def unload(self) -> None:
        """Drop the references to the pool and the page table, so that their memory can be freed."""
        self._buffers = []


@torch.library.custom_op("opsd::paged_attention", mutates_args=())
def _paged_attention(
    directory: Tensor, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, page_size: int
) -> Tensor:
    """Launch the three kernels of one layer's paged attention, as a single custom operator.

    `directory` has the addresses of the KV cache and the page table. The other tensors and the result are
    [rows, heads, dim].
    """
    query = _with_contiguous_rows(query)
    key = _with_contiguous_rows(key)
    value = _with_contiguous_rows(value)
    num_rows, heads, dim = query.shape
    key_heads = key.shape[1]
    output = query.new_empty(query.shape)

    head_sizes = {"DIM": dim, "WIDTH": max(16, triton.next_power_of_2(dim))}
    pool_sizes = {"KEY_HEADS": key_heads, "PAGE": page_size, **head_sizes}
    with torch.cuda.device_of(query):
        store[num_rows, key_heads](directory, key, value, key.stride(0), value.stride(0), layer, **pool_sizes)
        grid = (triton.cdiv(_PROGRAMS, key_heads), key_heads)
        attend[grid](directory, query, query.stride(0), layer, scale, HEADS=heads, **pool_sizes, num_stages=1)
        merge[num_rows, heads](directory, output, HEADS=heads, **head_sizes)
    return output


@_paged_attention.register_fake
def _fake_paged_attention(directory: Tensor, query: Tensor, *_: Any) -> Tensor:
    """Return an empty tensor like the result of `_paged_attention`, for tracing with fake tensors."""
    return query.new_empty(query.shape)


def _with_contiguous_rows(states: Tensor) -> Tensor:
    """Return [rows, heads, dim] states with each row contiguous, and copy them only if they are not.

    The kernels accept any stride between rows.
    """
    has_contiguous_rows = states.stride()[1:] == (states.shape[2], 1)
    return states if has_contiguous_rows else states.contiguous()


@triton.jit
def _table(directory: tl.tensor, entry: tl.constexpr) -> tl.tensor:
    """Return a pointer to the int64 array of the page table whose address is at `entry` of the directory."""
    return tl.load(directory + entry).to(tl.pointer_type(tl.int64))


@triton.jit
def _buffer(directory: tl.tensor, entry: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return a pointer to the buffer whose address is at `entry` of the directory.

    The pointer is marked as aligned, as the start of an allocation is, so that the compiler can vectorise loads.
    """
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
    """Write the new key and value of one row and one head to their slot in the KV cache. Padding rows write nothing."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    num_rows = tl.load(directory + NUM_ROWS)
    if row < num_rows:
        capacity = tl.load(directory + CAPACITY)
        dims = tl.arange(0, WIDTH)
        slot = tl.load(_table(directory, SLOTS) + tl.load(directory + STEP) * num_rows + row)
        # The pool is [layers, key or value, capacity, KEY_HEADS, PAGE * DIM].
        block_offset = ((2 * layer * capacity + slot // PAGE) * KEY_HEADS + head) * PAGE * DIM
        key_block = _buffer(directory, POOL, key.dtype.element_ty) + block_offset  # [DIM, PAGE]
        value_block = key_block + capacity * KEY_HEADS * PAGE * DIM  # [PAGE, DIM]
        new_key = tl.load(key + row * key_stride + head * DIM + dims, dims < DIM)
        new_value = tl.load(value + row * value_stride + head * DIM + dims, dims < DIM)
        tl.store(key_block + dims * PAGE + slot % PAGE, new_key, dims < DIM)
        tl.store(value_block + slot % PAGE * DIM + dims, new_value, dims < DIM)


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
    """Compute attention within single pages of the KV cache, for one key head.

    A program loops over its share of the pages. It loads a page's keys and values once, and applies them to the queries
    of all rows that share the page, 16 at a time. Each partial output is stored with its log-sum-exp, for `merge`.
    """
    page_index = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1)
    num_pages = tl.load(directory + NUM_LISTED_PAGES)
    capacity = tl.load(directory + CAPACITY)
    pool = _buffer(directory, POOL, query.dtype.element_ty)
    starts = _table(directory, STARTS)
    offsets = tl.arange(0, PAGE)
    dims = tl.arange(0, WIDTH)[None, :]
    heads_per_key = HEADS // KEY_HEADS
    while page_index < num_pages:
        page = tl.load(_table(directory, PAGES) + page_index)
        filled = tl.load(_table(directory, FILLED) + tl.load(directory + STEP) * num_pages + page_index).to(tl.int32)
        is_token = offsets < filled
        # Empty slots may contain NaN, and are not loaded. The exception is that keys are loaded in whole runs of 16,
        # which keeps the loads vectorised. An empty slot among those spoils only its own score, which is masked below.
        is_key_loaded = offsets < (filled + 15) // 16 * 16
        key_block = pool + ((2 * layer * capacity + page) * KEY_HEADS + key_head) * PAGE * DIM
        key_dims = tl.arange(0, WIDTH)[:, None]
        keys = tl.load(key_block + key_dims * PAGE + offsets[None, :], (key_dims < DIM) & is_key_loaded[None, :], 0.0)
        value_block = key_block + capacity * KEY_HEADS * PAGE * DIM
        values = tl.load(value_block + offsets[:, None] * DIM + dims, is_token[:, None] & (dims < DIM), 0.0)

        # A split is one row's attention to this page. It has one query for each head that shares this key head.
        first_query = tl.load(starts + page_index) * heads_per_key
        end_query = tl.load(starts + page_index + 1) * heads_per_key
        while first_query < end_query:
            lanes = first_query + tl.arange(0, 16)
            split = lanes // heads_per_key
            head = key_head * heads_per_key + lanes % heads_per_key
            is_query = lanes < end_query
            query_mask = is_query[:, None] & (dims < DIM)
            row = tl.load(_table(directory, READERS) + split, is_query, 0)
            queries = tl.load(query + (row * query_stride + head * DIM)[:, None] + dims, query_mask, 0.0)  # [16, WIDTH]

            scores = tl.dot(queries, keys, input_precision="ieee") * scale  # [16, PAGE]
            scores = tl.where(is_token[None, :], scores, -1e30)  # finite, for a page that has no token yet
            max_score = tl.max(scores, 1)
            weights = tl.exp(scores - max_score[:, None])
            weight_sum = tl.sum(weights, 1)
            output = tl.dot(weights.to(values.dtype), values, input_precision="ieee") / weight_sum[:, None]

            entry = split * HEADS + head
            tl.store(_buffer(directory, OUTPUTS, tl.float32) + entry[:, None] * DIM + dims, output, query_mask)
            tl.store(_buffer(directory, LSES, tl.float32) + entry, max_score + tl.log(weight_sum), is_query)
            first_query += 16
        page_index += tl.num_programs(0)


@triton.jit
def merge(directory: tl.tensor, output: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Combine the per-page outputs of `attend` into the attention output of one row and one head.

    The pages are weighted by an online softmax over their log-sum-exps, 16 at a time. A padding row gets zeros.
    """
    row = tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, WIDTH)
    max_splits = tl.load(directory + MAX_SPLITS)
    start = row * max_splits
    end = tl.where(row < tl.load(directory + NUM_ROWS), (row + 1) * max_splits, 0)

    max_lse = tl.full([], -1e30, tl.float32)
    weight_sum = tl.full([], 0, tl.float32)
    merged = tl.zeros([WIDTH], tl.float32)
    while start < end:
        lanes = start + tl.arange(0, 16)
        split = tl.load(_table(directory, SPLITS) + lanes, lanes < end, -1)  # -1 is padding
        entry = split * HEADS + head
        mask = (split >= 0)[:, None] & (dims < DIM)[None, :]
        lse = tl.load(_buffer(directory, LSES, tl.float32) + entry, split >= 0, -float("inf"))  # [16]
        partials = tl.load(_buffer(directory, OUTPUTS, tl.float32) + entry[:, None] * DIM + dims[None, :], mask, 0.0)

        new_max_lse = tl.maximum(max_lse, tl.max(lse, 0))
        weights = tl.exp(lse - new_max_lse)
        rescale = tl.exp(max_lse - new_max_lse)
        merged = merged * rescale + tl.sum(partials * weights[:, None], 0)
        weight_sum = weight_sum * rescale + tl.sum(weights, 0)
        max_lse = new_max_lse
        start += 16
    merged = merged / tl.maximum(weight_sum, 1e-30)
    tl.store(output + (row * HEADS + head) * DIM + dims, merged.to(output.dtype.element_ty), dims < DIM)
