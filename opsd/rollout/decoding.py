"""The decoder's step in sampling, for a fixed set of samples: run as it comes, or replayed as a CUDA graph."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from opsd.errors import first_line, is_out_of_memory
from opsd.models import PackedBackbone
from opsd.rollout.kv_cache import KVCache

log = logging.getLogger(__name__)

Work = Callable[[], Tensor]
Recorder = Callable[[Work, torch.device], Work]  # returns a replay of the work's kernels, on the same memory

# A recording costs about as much as two or three plain steps.
_FEWEST_STEPS_TO_RECORD = 8


@lru_cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def record_cuda_graph(work: Work, device: torch.device) -> Work:
    graph, stream = torch.cuda.CUDAGraph(), _recording_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        work()  # libraries set up their handles on first use, which cannot be recorded
        # Other threads, NCCL's among them, may use CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = work()

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


@dataclass
class CudaGraphs:
    """A small model's step is hundreds of short kernels, which Python launches slower than a GPU runs them."""

    recorder: Recorder | None = None  # None once recording has failed

    @classmethod
    def for_backbone(cls, backbone: PackedBackbone, wanted: bool) -> "CudaGraphs":
        # This kind of RoPE reads the positions on the host in every step, which a graph cannot record.
        reads_positions = backbone.family.text_config.rope_parameters.get("rope_type") == "dynamic"
        return cls(record_cuda_graph if wanted and backbone.device.type == "cuda" and not reads_positions else None)

    def record(self, work: Work, device: torch.device) -> Work:
        assert self.recorder is not None
        try:
            return self.recorder(work, device)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            log.warning(f"Sampling goes on without CUDA graphs (rollout.cuda_graphs): {first_line(error)}")
            self.recorder = None
            return work


class DecodeStep:
    def __init__(
        self,
        backbone: PackedBackbone,
        cache: KVCache,
        rows: list[int],
        positions: Tensor,
        graphs: CudaGraphs,
        steps_left: int,
    ) -> None:
        """`rows` are the samples that it feeds. `positions` has the position of every sample's first token."""
        self.rows = rows
        self._backbone, self._cache, self._graphs = backbone, cache, graphs
        self._places = cache.places_of(rows)
        self._positions = positions[rows].to(backbone.device)
        self._recorded = graphs.recorder is not None and steps_left >= _FEWEST_STEPS_TO_RECORD
        self._inputs = self._positions.new_zeros(len(rows) + 1)  # a graph's ids, then its step
        self._replay: Work | None = None

    def suits(self, running: int) -> bool:
        """Whether it can serve this many samples. A graph keeps feeding ended ones until they are half of its rows."""
        return running > len(self.rows) / 2 if self._recorded else running == len(self.rows)

    def __call__(self, ids: list[int], step: int) -> Tensor:
        """[rows, hidden]"""
        self._inputs.copy_(torch.tensor([*ids, step]))
        advance = partial(_advance, self._backbone, self._cache, self._places, self._positions, self._inputs[:-1])
        if not self._recorded:
            return advance(step)
        if self._replay is None:
            with self._cache.recurrent.undone():  # recording runs the step too. Keys only go to the same slots again.
                self._replay = self._graphs.record(partial(advance, self._inputs[-1]), self._backbone.device)
        return self._replay()


@torch.inference_mode()  # spares each of a step's many small operations some bookkeeping
def _advance(
    backbone: PackedBackbone, cache: KVCache, places: Tensor | None, positions: Tensor, ids: Tensor, step: int | Tensor
) -> Tensor:
    return backbone.advance(ids, positions + step, cache.step_attention(step, places), cache.recurrent)
