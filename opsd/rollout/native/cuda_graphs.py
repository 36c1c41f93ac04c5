"""CUDA graphs for the decode step.

A small model's step is hundreds of short kernels, which Python launches more slowly than a GPU runs them.
"""

import logging
from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

from opsd.errors import first_line

log = logging.getLogger(__name__)

Work = Callable[[], Tensor]  # a decode step whose inputs are bound, and stay at fixed addresses


class CudaGraphs:
    """A cache of one CUDA graph per batch size. The graphs are valid as long as their input tensors do not move.

    Attributes:
        have_failed: Whether a recording has failed. All work runs eagerly from then on.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.have_failed = False
        self._addresses: Hashable = None
        self._replays: dict[int, Work] = {}  # by batch size
        self._last_graph: torch.cuda.CUDAGraph | None = None  # the next graph shares its memory pool

    def drop_if_moved(self, addresses: Hashable) -> None:
        """Drop all graphs if `addresses`, which identifies the memory of their inputs, has changed since last time."""
        if addresses != self._addresses:
            self._addresses = addresses
            self._drop_graphs()

    def run(self, rows: int, work: Work) -> Tensor:
        """Replay the graph for a batch of `rows`, or run `work` eagerly and record it for the next time.

        The next call may overwrite the result. If a recording fails, this warns once and goes on without graphs.
        """
        if rows in self._replays:
            return self._replays[rows]()

        output = work()  # also compiles kernels and sets up libraries, which cannot be recorded
        if self.have_failed:
            return output
        # A recording allocates from the graphs' own pool. It can neither use nor free the allocator's cached blocks, so
        # they are freed here whenever that pool is new or has to grow.
        if rows > max(self._replays, default=0):
            torch.cuda.empty_cache()
        try:
            self._replays[rows] = self.record(work)
        except RuntimeError as error:  # including out of memory, since the work has just fitted without a graph
            log.warning(f"Sampling goes on without CUDA graphs (rollout.cuda_graphs): {first_line(error)}")
            self.have_failed = True
            self._drop_graphs()
        return output

    def _drop_graphs(self) -> None:
        """Drop every graph, which frees their memory pool."""
        self._replays = {}
        self._last_graph = None

    def record(self, work: Work) -> Work:
        """Capture the kernels of `work` in a CUDA graph without running them, and return a function that replays it.

        Each replay reads and writes the same memory, and returns the same output tensor.
        """
        graph = torch.cuda.CUDAGraph()
        stream = _recording_stream(self._device)
        torch.cuda.synchronize(self._device)
        # `torch.cuda.graph` is avoided, because it empties the allocator's cache before every recording.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            memory_pool = self._last_graph.pool() if self._last_graph else None
            # Other threads, such as NCCL's, may use CUDA during the capture.
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        self._last_graph = graph

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay


@lru_cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which all of a device's CUDA graphs are captured.

    There is only one, since cuBLAS keeps a workspace for every stream. Two small matrix products allocate that
    workspace here, outside any graph.
    """
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        square = torch.zeros(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])
    stream.synchronize()
    return stream
