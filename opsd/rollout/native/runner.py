"""Runs the decoder on one new token of each row. Nothing here reads a value back from the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from opsd.models import DecodingStep, LeanDecoding, PackedBackbone
from opsd.rollout.native.cuda_graphs import CudaGraphs
from opsd.rollout.native.kv_cache import KVCache, Layout
from opsd.rollout.native.paged_attention import PagedAttention
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.transfer import send

# More rows would not make a GPU faster, and each has logits over the whole vocabulary.
MOST_ROWS = 512


class ModelRunner:
    def __init__(self, backbone: PackedBackbone, attention: PagedAttention, graphs: CudaGraphs | None = None) -> None:
        self._backbone = backbone
        self.attention = attention
        self.graphs = graphs
        self.decoding = LeanDecoding(backbone.decoder, backbone.compiler, backbone.merges_weights)
        self._inputs = torch.zeros(2, MOST_ROWS, dtype=torch.long, device=backbone.device)  # ids and positions

    @contextmanager
    def caches(self, pages: int, rows: int) -> Iterator[tuple[KVCache, RecurrentCache]]:
        """Make a rollout's caches and its step. They are freed afterwards, so that training has their memory."""
        family = self._backbone.family
        is_streamed = self._backbone.is_streamed
        self._graphs = None if is_streamed else self.graphs  # a graph cannot fetch weights
        self._has_checked_graphs = False
        self._decode = self._decoding_step(is_streamed)
        self._recurrent = RecurrentCache(rows)
        shape = len(family.attention_layers), 2, pages, family.key_heads, self.attention.page_size, family.head_dim
        self._cache = KVCache(torch.empty(shape, dtype=self.attention.dtype, device=self._backbone.device))
        try:
            yield self._cache, self._recurrent
        finally:
            # An error's traceback holds on to the caches, and a checkpoint may be saved before that is let go of.
            self._cache.release()
            self._recurrent.release()
            self.attention.unload()
            del self._cache, self._recurrent, self._decode

    def load(self, layout: Layout, positions: Sequence[int]) -> None:
        self.attention.load(self._cache.pool, layout, self._backbone.family.text_config.num_attention_heads)
        self._positions = send(positions, self._backbone.device)
        if self._graphs and not self._has_checked_graphs:
            # ZeRO-3 gathers the weights anew for each rollout, and recurrent states are freed after it.
            read = chain(self._backbone.decoder.parameters(), self._backbone.decoder.buffers(), self._recurrent.tensors)
            self._graphs.keep_if_at(tuple((tensor.data_ptr(), tensor.shape) for tensor in read))
            self._has_checked_graphs = True

    def step(self, ids: Tensor, step: int) -> Tensor:
        """Map [rows] ids to [rows, hidden], for a step of the layout."""
        self.attention.go_to(step)
        decode = partial(self._decode, attention=self.attention, recurrence=self._recurrent)
        if self._graphs is None:
            return decode(ids.to(self._backbone.device), self._positions + step)
        rows = len(ids)
        self._inputs[0, :rows] = ids
        torch.add(self._positions, step, out=self._inputs[1, :rows])
        padded = max(8, 1 << (rows - 1).bit_length())
        if self._recurrent.tensors:
            padded = min(padded, self._recurrent.rows)
        return self._graphs.run(padded, partial(decode, *self._inputs[:, :padded]))[:rows]

    def _decoding_step(self, is_streamed: bool) -> DecodingStep:
        # Only a module's own forward fetches weights that are streamed.
        if is_streamed or not self._backbone.has_lean_step:
            return self._backbone.stock_step
        has_graphs = self._graphs is not None and not self._graphs.have_failed
        return self.decoding.step(keeps_addresses=has_graphs) or self._backbone.stock_step
