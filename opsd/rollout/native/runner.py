"""The model's side of a decode step: one new token per row through the decoder, with no copy back to the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from opsd.models import DecodingStep, LeanDecoding, PackedBackbone
from opsd.rollout.native.cuda_graphs import CudaGraphs
from opsd.rollout.native.kv_cache import KVCache, PageLayout
from opsd.rollout.native.paged_attention import PagedAttention
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.transfer import send

# A larger batch would not make a GPU faster, and each row has logits for the whole vocabulary.
MAX_DECODE_BATCH_SIZE = 512


class ModelRunner:
    """The owner of a rollout's caches, which runs its decode steps eagerly or under CUDA graphs.

    Within `caches`, call `load` with each new page table, and then `step` for each of its steps.
    """

    def __init__(self, backbone: PackedBackbone, attention: PagedAttention, graphs: CudaGraphs | None = None) -> None:
        self._backbone = backbone
        self.attention = attention
        self.graphs = graphs
        self.decoding = LeanDecoding(backbone.decoder, backbone.compiler, backbone.merges_weights)
        # The input ids and positions of the CUDA graphs, which need them at a fixed address.
        self._graph_inputs = torch.zeros(2, MAX_DECODE_BATCH_SIZE, dtype=torch.long, device=backbone.device)

    @contextmanager
    def caches(self, pages: int, rows: int) -> Iterator[tuple[KVCache, RecurrentCache]]:
        """Allocate a KV cache of `pages` and a recurrent cache of `rows` for one rollout, and prepare its decode step.

        All are freed on exit, so that training can use their memory.
        """
        family = self._backbone.family
        is_streamed = self._backbone.is_streamed
        # Streamed weights are fetched layer by layer, which a graph cannot record.
        self._active_graphs = None if is_streamed else self.graphs
        self._has_checked_graphs = False
        self._decode = self._select_decode_step(is_streamed)

        self._recurrent = RecurrentCache(rows)
        shape = (len(family.attention_layers), 2, pages, family.key_heads, self.attention.page_size, family.head_dim)
        self._cache = KVCache(torch.empty(shape, dtype=self.attention.dtype, device=self._backbone.device))
        try:
            yield self._cache, self._recurrent
        finally:
            # Free the tensors explicitly. An error's traceback refers to the caches, and a checkpoint may be saved
            # while it is alive.
            self._cache.release()
            self._recurrent.release()
            self.attention.unload()
            del self._cache, self._recurrent, self._decode

    def load(self, layout: PageLayout, positions: Sequence[int]) -> None:
        """Prepare the decode steps of a page table. `positions` has each row's position at its first step.

        The first call of a rollout also drops the CUDA graphs, if the weights or recurrent states have moved in memory.
        """
        self.attention.load(self._cache.pool, layout, self._backbone.family.text_config.num_attention_heads)
        self._positions = send(positions, self._backbone.device)  # [rows]
        if self._active_graphs and not self._has_checked_graphs:
            # ZeRO-3 gathers the weights anew for each rollout, and recurrent states are freed after it.
            decoder = self._backbone.decoder
            graph_tensors = chain(decoder.parameters(), decoder.buffers(), self._recurrent.tensors)
            addresses = tuple((tensor.data_ptr(), tensor.shape) for tensor in graph_tensors)
            self._active_graphs.drop_if_moved(addresses)
            self._has_checked_graphs = True

    def step(self, ids: Tensor, step: int) -> Tensor:
        """Run one step of the loaded page table on [rows] input ids, and return the [rows, hidden] hidden states."""
        self.attention.select_step(step)
        decode = partial(self._decode, attention=self.attention, recurrence=self._recurrent)
        if self._active_graphs is None:
            return decode(ids.to(self._backbone.device), self._positions + step)

        num_rows = len(ids)
        self._graph_inputs[0, :num_rows] = ids
        torch.add(self._positions, step, out=self._graph_inputs[1, :num_rows])
        # Pad the batch to a power of two, so that a few graphs cover all batch sizes.
        padded_rows = max(8, 1 << (num_rows - 1).bit_length())
        if self._recurrent.tensors:
            padded_rows = min(padded_rows, self._recurrent.rows)
        padded_ids, padded_positions = self._graph_inputs[:, :padded_rows]
        hidden = self._active_graphs.run(padded_rows, partial(decode, padded_ids, padded_positions))
        return hidden[:num_rows]

    def _select_decode_step(self, is_streamed: bool) -> DecodingStep:
        """Return opsd's optimised decode step if the model can use it, and otherwise the plain transformers step."""
        # Streamed weights are fetched only by a module's own forward pass.
        if is_streamed or not self._backbone.has_lean_step:
            return self._backbone.transformers_step
        uses_graphs = self._active_graphs is not None and not self._active_graphs.have_failed
        lean_step = self.decoding.step(keeps_addresses=uses_graphs)  # None if it failed its trial
        return lean_step or self._backbone.transformers_step
