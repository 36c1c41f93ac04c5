"""A small model's step is hundreds of short kernels, which Python launches slower than a GPU runs them."""

import logging
from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

from opsd.errors import first_line

log = logging.getLogger(__name__)

Work = Callable[[], Tensor]


class CudaGraphs:
    """One graph for each batch size. They last for as long as the tensors that they read stay where they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.have_failed = False
        self._addresses: Hashable = None
        self._replays: dict[int, Work] = {}
        self._graph: torch.cuda.CUDAGraph | None = None  # any of them, for its memory pool

    def keep_if_at(self, addresses: Hashable) -> None:
        if addresses != self._addresses:
            self._addresses = addresses
            self._drop_graphs()

    def run(self, rows: int, work: Work) -> Tensor:
        """Do the work, by its graph if there is one for so many rows. The result is overwritten by the next call."""
        if rows in self._replays:
            return self._replays[rows]()
        output = work()  # also compiles kernels and sets up libraries, which cannot be recorded
        if self.have_failed:
            return output
        # A recording allocates from the graphs' own pool. It can neither use the allocator's cached blocks nor free
        # them, so they are given back wherever that pool is new or has to grow.
        if rows > max(self._replays, default=0):
            torch.cuda.empty_cache()
        try:
            self._replays[rows] = self.record(work)
        except RuntimeError as error:  # a lack of memory too, since the work has just fitted without a graph
            log.warning(f"Sampling goes on without CUDA graphs (rollout.cuda_graphs): {first_line(error)}")
            self.have_failed = True
            self._drop_graphs()
        return output

    def _drop_graphs(self) -> None:
        """Let go of every graph, and so of their pool of memory."""
        self._replays = {}
        self._graph = None

    def record(self, work: Work) -> Work:
        """Runs nothing, and returns a replay of the work's kernels on the same memory."""
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self._device)
        torch.cuda.synchronize(self._device)
        # Not through `torch.cuda.graph`, which empties the allocator's cache before every recording.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            # Other threads, NCCL's among them, may use CUDA meanwhile.
            graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        self._graph = graph

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay


@lru_cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream. A product makes it, outside any graph."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        square = torch.zeros(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])
    stream.synchronize()
    return stream
