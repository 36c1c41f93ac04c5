"""A decoding step's attention over the cache's pages, and its form in plain torch.

Work goes page by page, and all the rows that read a page take it together. So long keys are split, and a group reads
its prompt's keys once.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from opsd.rollout.native.kv_cache import Layout
from opsd.rollout.transfer import send

PAGE_SIZE = 64


class PagedAttention(Protocol):
    page_size: int
    dtype: torch.dtype  # of the pool

    def load(self, pool: Tensor, layout: Layout, heads: int) -> None: ...

    def go_to(self, step: int) -> None: ...

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store the step's keys and values in the pool's `layer`, and attend.

        All are [rows, heads, dim], and may be views of one wider tensor. The result is contiguous.
        """

    def unload(self) -> None:
        """Lets go of the pool."""


class TorchPagedAttention:
    """Takes both products as weighted sums of a page's rows, which `embedding_bag` reads where they lie.

    On a CPU, with so few queries, that takes little longer than reading the pages does.

    An entry is one head's share of a split. The products list entries page by page, and the softmax takes them from a
    table that has those of each head of each row.
    """

    dtype = torch.float32  # scores come out in the pool's type, and bfloat16 is too coarse for them

    def __init__(self, page_size: int = PAGE_SIZE) -> None:
        self.page_size = page_size

    def load(self, pool: Tensor, layout: Layout, heads: int) -> None:
        *_, key_heads, size, dim = pool.shape
        self._device = pool.device
        self._layers = [(keys.view(-1, size), values.view(-1, dim)) for keys, values in pool]
        self._places = torch.arange(size, device=pool.device)
        self._dims = torch.arange(dim, device=pool.device)
        page_of_split = np.repeat(np.arange(len(layout.pages)), np.diff(layout.starts))
        filled = layout.filled[:, page_of_split]
        self._clear_new_pages(pool, layout)
        self._load_slots(layout.slots, key_heads, dim)
        self._load_products(layout.pages[page_of_split], filled[-1], heads, key_heads, dim)
        self._load_table(layout.splits, heads)
        self._readers = self._send(layout.readers)
        self._filled = self._send((filled[:, layout.splits] * (layout.splits >= 0))[..., None])

    def go_to(self, step: int) -> None:
        self._to_keys = torch.add(self._key_slots[step], self._dims, alpha=self.page_size)
        self._to_values = self._value_slots[step].view(-1)
        self._mask = torch.where(self._places < self._filled[step], 0, -torch.inf).flatten(1)[:, None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self._layers[layer]
        keys.put_(self._to_keys, key.float())
        values.index_copy_(0, self._to_values, value.float().flatten(0, 1))
        scores = self._keys.sum(keys, query.float().index_select(0, self._readers).view(-1))
        scores_by_row = scores.index_select(0, self._table).view(self._table_shape)
        weights = torch.add(self._mask, scores_by_row, alpha=scale).softmax(-1).view(-1, self.page_size)
        outputs = self._values.sum(values, weights.index_select(0, self._cells).view(-1))
        return self._entries.sum(outputs).view(query.shape).to(query.dtype)

    def unload(self) -> None:
        self._layers = []

    def _clear_new_pages(self, pool: Tensor, layout: Layout) -> None:
        """Zero the pages that have no token before the first step, since a masked slot must still be finite."""
        pages, places = np.divmod(layout.slots, self.page_size)
        new_pages = np.union1d(pages[places == 0], layout.pages[layout.filled[-1] == 0])
        if len(new_pages):
            pool.index_fill_(2, self._send(new_pages), 0)

    def _load_slots(self, slots: np.ndarray, key_heads: int, dim: int) -> None:
        """Work out where each step's keys and values go."""
        size = self.page_size
        page, place = np.divmod(slots[..., None, None], size)
        blocks = page * key_heads + np.arange(key_heads)[:, None]
        self._key_slots = self._send(blocks * dim * size + place)
        self._value_slots = self._send(blocks * size + place)

    def _load_products(self, pages: np.ndarray, tokens: np.ndarray, heads: int, key_heads: int, dim: int) -> None:
        """List the pool's rows that each entry sums. Each split has a page, and its tokens at the last step."""
        blocks = self._send(pages[:, None, None] * key_heads + np.arange(heads)[:, None] * key_heads // heads)
        self._keys = _Bags((blocks * dim + self._dims).flatten(0, 1))
        # An empty slot has a weight of 0, so the page's first value stands in for it, and it is never fetched.
        places = self._places * (self._places < self._send(tokens[:, None, None]))
        self._values = _Bags((blocks * self.page_size + places).flatten(0, 1))

    def _load_table(self, splits: np.ndarray, heads: int) -> None:
        table = splits[:, None] * heads + np.arange(heads)[:, None]
        is_entry = table >= 0
        entries = table[is_entry]
        cells = np.empty_like(entries)  # each entry's place in the table
        cells[entries] = np.flatnonzero(is_entry)
        self._table = self._send(table.clip(min=0).ravel())
        self._table_shape = (len(table), heads, -1)
        self._cells = self._send(cells)
        self._entries = _Bags(self._send(entries), self._send(is_entry.sum(-1).ravel()))

    def _send(self, values: np.ndarray) -> Tensor:
        return send(values, self._device)


class _Bags:
    def __init__(self, rows: Tensor, lengths: Tensor | None = None) -> None:
        """`rows` is [bags, length], or all bags end to end."""
        if lengths is None:
            lengths = rows.new_full([len(rows)], rows.shape[1])
        self._rows = rows.flatten()
        self._starts = lengths.cumsum(0) - lengths

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        return torch.embedding_bag(table, self._rows, self._starts, per_sample_weights=weights)[0]
