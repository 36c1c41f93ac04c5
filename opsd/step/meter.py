"""The measurement of a step's time in each phase, and of its peak memory."""

import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from opsd.config import Config
from opsd.distributed import World, explain_memory
from opsd.models import Backbone
from opsd.reporting import STEP_PHASES


class StepMeter:
    """A timer for the phases of one step. Creating it starts the clock and resets the GPUs' peak memory."""

    def __init__(self, config: Config, world: World, backbones: Sequence[Backbone]) -> None:
        self._config = config
        self._world = world
        self._gpus = {backbone.device for backbone in backbones if backbone.device.type == "cuda"}
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(STEP_PHASES, 0.0)
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the time spent inside this context to the named phase, excluding any phases nested in it.

        Running out of memory inside raises an error that names the phase, and the settings that reduce its memory.
        """
        start = self._unassigned_clock()
        with explain_memory(name, self._config):
            yield
            # Only the student's GPU is synchronized, so that a teacher on another GPU can keep working.
            if self._world.device in self._gpus:
                torch.cuda.synchronize(self._world.device)
        self._seconds[name] += self._unassigned_clock() - start

    def max_over_ranks(self) -> dict[str, float]:
        """Return the step's time and memory metrics, each as its maximum over the ranks. Every rank must call this."""
        local_metrics = {"time/step": time.perf_counter() - self._start}
        for name, seconds in self._seconds.items():
            local_metrics[f"time/{name}"] = seconds
        local_metrics["memory/peak_gb"] = self._peak_bytes() / 1e9

        metrics_by_rank = self._world.all_gather(local_metrics)
        return {name: max(metrics[name] for metrics in metrics_by_rank) for name in local_metrics}

    def _unassigned_clock(self) -> float:
        """Return the clock's time minus the time of all finished phases, so that a nested phase is counted once."""
        return time.perf_counter() - sum(self._seconds.values())

    def _peak_bytes(self) -> int:
        """Return this step's peak allocation on the fullest GPU, or without GPUs the process's peak resident memory."""
        if self._gpus:
            return max(torch.cuda.max_memory_allocated(gpu) for gpu in self._gpus)
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # macOS reports bytes, and Linux kilobytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
