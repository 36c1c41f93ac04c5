"""Attention of a decode step over the paged KV cache: the `PagedAttention` protocol, and its plain torch version.

The work goes page by page, and all rows that share a page attend to it together. So a long sequence is split into
parallel pieces, and a group of samples loads its prompt's keys once. `PageLayout` defines rows, splits and slots.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from opsd.rollout.native.kv_cache import PageLayout
from opsd.rollout.transfer import send

PAGE_SIZE = 64


class PagedAttention(Protocol):
    """Attention for one new token per row, over a paged KV cache.

    Call `load` with a page table, then `select_step` before each decode step, and then the object itself in each layer.
    """

    page_size: int
    dtype: torch.dtype  # the dtype that the KV cache must have

    def load(self, pool: Tensor, layout: PageLayout, heads: int) -> None:
        """Prepare to run the steps of a page table over `pool`, a `KVCache`'s tensor, with `heads` query heads."""

    def select_step(self, step: int) -> None:
        """Select the step of the loaded page table that the following calls compute."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Write the step's keys and values to the pool's `layer`, and attend to each row's whole sequence.

        The inputs are [rows, heads, dim], and may be views of one wider tensor. The result is contiguous, and has the
        query's shape.
        """

    def unload(self) -> None:
        """Drop all references to the pool, so that its memory can be freed."""


class TorchPagedAttention:
    """The plain torch implementation of `PagedAttention`.

    Both of attention's matrix products are weighted sums of the rows of a page, which `embedding_bag` computes without
    copying the page. On a CPU, with so few queries, that takes little longer than loading the pages does.

    An entry is the attention of one query head of one row to one page. The products list their entries page by page,
    whereas the softmax needs them grouped by row and head, in what is here called the softmax table.
    """

    dtype = torch.float32  # the scores have the pool's dtype, and bfloat16 is too coarse for them

    def __init__(self, page_size: int = PAGE_SIZE) -> None:
        self.page_size = page_size

    def load(self, pool: Tensor, layout: PageLayout, heads: int) -> None:
        """Precompute the index tensors for all steps of a page table, so that a step only looks them up.

        `pool` is [layers, key or value, pages, key heads, page size, dim], and `heads` counts the query heads.
        """
        *_, key_heads, page_size, dim = pool.shape
        self._device = pool.device
        # Each layer as two matrices. A row of keys is one dimension of a page, and a row of values is one token.
        self._layers = [(keys.view(-1, page_size), values.view(-1, dim)) for keys, values in pool]
        self._offsets = torch.arange(page_size, device=pool.device)
        self._dims = torch.arange(dim, device=pool.device)

        page_index_by_split = np.repeat(np.arange(len(layout.pages)), np.diff(layout.starts))  # [splits]
        filled_by_split = layout.filled[:, page_index_by_split]  # [steps, splits]
        self._zero_new_pages(pool, layout)
        self._index_writes(layout.slots, key_heads, dim)
        self._index_products(layout.pages[page_index_by_split], filled_by_split[-1], heads, key_heads, dim)
        self._index_softmax_table(layout.splits, heads)

        self._row_by_split = self._send(layout.readers)
        is_split = layout.splits >= 0
        filled_by_row = filled_by_split[:, layout.splits] * is_split  # [steps, rows, max splits]
        self._filled = self._send(filled_by_row[..., None])

    def select_step(self, step: int) -> None:
        """Select a step of the loaded page table: where it writes its keys and values, and which slots it masks."""
        self._key_write_index = torch.add(self._key_slots[step], self._dims, alpha=self.page_size)
        self._value_write_index = self._value_slots[step].view(-1)
        is_filled = self._offsets < self._filled[step]  # [rows, max splits, page size]
        self._mask = torch.where(is_filled, 0, -torch.inf).flatten(1)[:, None]  # [rows, 1, max splits * page size]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Write the step's keys and values to the cache's `layer`, and attend to each row's whole sequence.

        The inputs and the result are [rows, heads, dim]. An entry is the attention of one head of one row to one page.
        """
        keys, values = self._layers[layer]
        keys.put_(self._key_write_index, key.float())
        values.index_copy_(0, self._value_write_index, value.float().flatten(0, 1))

        split_queries = query.float().index_select(0, self._row_by_split)  # [splits, heads, dim]
        scores = self._key_bags.sum(keys, split_queries.view(-1))  # [entries, page size]
        del split_queries  # it is as large as the entries' outputs below
        scores_by_row = scores.index_select(0, self._entry_by_cell).view(self._table_shape)  # [rows, heads, slots]
        weights = torch.add(self._mask, scores_by_row, alpha=scale).softmax(-1).view(-1, self.page_size)
        entry_weights = weights.index_select(0, self._cell_by_entry)  # [entries, page size]
        entry_outputs = self._value_bags.sum(values, entry_weights.view(-1))  # [entries, dim]
        return self._output_bags.sum(entry_outputs).view(query.shape).to(query.dtype)

    def unload(self) -> None:
        """Drop the views of the pool, so that its memory can be freed."""
        self._layers = []

    def _zero_new_pages(self, pool: Tensor, layout: PageLayout) -> None:
        """Zero the pages that are empty before the layout's first step, since even a masked slot must be finite."""
        pages, offsets = np.divmod(layout.slots, self.page_size)
        started_pages = pages[offsets == 0]
        empty_pages = layout.pages[layout.filled[-1] == 0]
        new_pages = np.union1d(started_pages, empty_pages)
        if len(new_pages):
            pool.index_fill_(2, self._send(new_pages), 0)

    def _index_writes(self, slots: np.ndarray, key_heads: int, dim: int) -> None:
        """Precompute where in a flattened layer each step writes its keys and values, from its [steps, rows] slots."""
        page_size = self.page_size
        pages, offsets = np.divmod(slots[..., None, None], page_size)  # [steps, rows, 1, 1]
        # A block is one key head's part of one page.
        blocks = pages * key_heads + np.arange(key_heads)[:, None]  # [steps, rows, key heads, 1]
        self._key_slots = self._send(blocks * dim * page_size + offsets)  # the element of each key's first dimension
        self._value_slots = self._send(blocks * page_size + offsets)  # the row of each value

    def _index_products(self, pages: np.ndarray, filled: np.ndarray, heads: int, key_heads: int, dim: int) -> None:
        """Precompute which rows of the key and value matrices each query head sums, for each page that it attends to.

        Args:
            pages: [splits] the page of each split, which is one row's attention to one page.
            filled: [splits] the number of tokens on that page at the last step.
            heads: The number of query heads.
            key_heads: The number of key and value heads.
            dim: The size of a head.
        """
        key_head_by_head = np.arange(heads)[:, None] * key_heads // heads
        # A block is one key head's part of one page.
        blocks = self._send(pages[:, None, None] * key_heads + key_head_by_head)  # [splits, heads, 1]
        self._key_bags = _Bags((blocks * dim + self._dims).flatten(0, 1))
        # An empty slot has a weight of 0, so the page's first value stands in for it, and it is never loaded.
        is_filled = self._offsets < self._send(filled[:, None, None])  # [splits, 1, page size]
        offsets = self._offsets * is_filled
        self._value_bags = _Bags((blocks * self.page_size + offsets).flatten(0, 1))

    def _index_softmax_table(self, splits: np.ndarray, heads: int) -> None:
        """Precompute the indices that regroup attention entries from page order to row order, and back.

        An entry is the attention of one head of one row to one page. The softmax table has a cell for each, as
        [rows, heads, max splits]. `splits` is the page table's [rows, max splits], padded with -1.
        """
        table = splits[:, None] * heads + np.arange(heads)[:, None]  # negative where it is padding
        is_entry = table >= 0
        entries = table[is_entry]
        cell_by_entry = np.empty_like(entries)
        cell_by_entry[entries] = np.flatnonzero(is_entry)

        self._entry_by_cell = self._send(table.clip(min=0).ravel())
        self._table_shape = (len(table), heads, -1)
        self._cell_by_entry = self._send(cell_by_entry)
        entries_per_head = is_entry.sum(-1).ravel()  # [rows * heads]
        self._output_bags = _Bags(self._send(entries), self._send(entries_per_head))

    def _send(self, values: np.ndarray) -> Tensor:
        """Copy a host array to the pool's device."""
        return send(values, self._device)


class _Bags:
    """Fixed lists of row indices, called bags, over which `embedding_bag` sums the rows of a matrix."""

    def __init__(self, rows: Tensor, lengths: Tensor | None = None) -> None:
        """Store bags of equal length, given as [bags, length], or concatenated bags with their [bags] `lengths`."""
        if lengths is None:
            lengths = rows.new_full([len(rows)], rows.shape[1])
        self._rows = rows.flatten()
        self._starts = lengths.cumsum(0) - lengths

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the [bags, columns] sums of each bag's rows of `table`, optionally with one weight per listed row."""
        return torch.embedding_bag(table, self._rows, self._starts, per_sample_weights=weights)[0]
