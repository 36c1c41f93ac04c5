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
        """Stores the step's keys and values in the pool's `layer`, and attends. All are [rows, heads, dim]."""

    def unload(self) -> None:
        """Lets go of the pool."""


class TorchPagedAttention:
    """Both products are weighted sums of a page's rows, which `embedding_bag` takes where they lie.

    On a CPU that is several times as fast as a matrix product for each page, with so few queries.
    """

    dtype = torch.float32  # scores come out in the pool's type, and bfloat16 is too coarse for them

    def __init__(self, page_size: int = PAGE_SIZE) -> None:
        self.page_size = page_size

    def load(self, pool: Tensor, layout: Layout, heads: int) -> None:
        *_, key_heads, size, dim = pool.shape
        device, head = pool.device, np.arange(heads)
        self._layers = [(keys.view(-1, size), values.view(-1, dim)) for keys, values in pool]
        self._places, self._dims = torch.arange(size, device=device), torch.arange(dim, device=device)
        page, place = np.divmod(layout.slots[..., None, None], size)
        written = page * key_heads + np.arange(key_heads)[:, None]
        self._key_slots, self._value_slots = (
            send(written * dim * size + place, device),
            send(written * size + place, device),
        )

        # An entry is one head's share of a split. `table` has the entries of each head of each row.
        page_of = np.repeat(np.arange(len(layout.pages)), np.diff(layout.starts))
        blocks = send((layout.pages[page_of, None] * key_heads + head * key_heads // heads).reshape(-1, 1), device)
        self._keys, self._values = _Bags(blocks * dim + self._dims), _Bags(blocks * size + self._places)
        self._queries = send((layout.readers[:, None] * heads + head).ravel(), device)
        table = layout.splits[:, None] * heads + head[:, None]
        self._table, self._table_shape = send(table.clip(min=0).ravel(), device), (len(table), heads, -1)
        self._cells = send(table.ravel().argsort()[(table < 0).sum() :], device)  # each entry's place in it
        self._entries = _Bags(send(table[table >= 0], device), send((table >= 0).sum(-1).ravel(), device))
        self._filled = send((layout.filled[:, page_of[layout.splits]] * (layout.splits >= 0))[..., None], device)

    def go_to(self, step: int) -> None:
        self._to_keys = torch.add(self._key_slots[step], self._dims, alpha=self.page_size)
        self._to_values = self._value_slots[step].view(-1)
        self._mask = torch.where(self._places < self._filled[step], 0, -torch.inf).flatten(1)[:, None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (keys, values), dim = self._layers[layer], query.shape[-1]
        keys.put_(self._to_keys, key.float())
        values.index_copy_(0, self._to_values, value.float().reshape(-1, dim))
        scores = self._keys.sum(keys, query.float().reshape(-1, dim).index_select(0, self._queries).view(-1))
        by_row = scores.index_select(0, self._table).view(self._table_shape)
        weights = torch.add(self._mask, by_row, alpha=scale).softmax(-1).view(-1, self.page_size)
        outputs = self._values.sum(values, weights.index_select(0, self._cells).view(-1))
        return self._entries.sum(outputs).view(query.shape).to(query.dtype)

    def unload(self) -> None:
        self._layers = []


class _Bags:
    def __init__(self, rows: Tensor, lengths: Tensor | None = None) -> None:
        """`rows` is [bags, length], or all bags end to end."""
        lengths = rows.new_full([len(rows)], rows.shape[1]) if lengths is None else lengths
        self._rows, self._starts = rows.flatten(), lengths.cumsum(0) - lengths

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        return torch.embedding_bag(table, self._rows, self._starts, per_sample_weights=weights)[0]
