"""Times a step's phases, and reads its peak memory."""

import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from opsd.config import Config
from opsd.distributed import World, explain_memory
from opsd.models import Backbone
from opsd.reporting import PHASES


class StepMeter:
    def __init__(self, config: Config, world: World, backbones: Sequence[Backbone]) -> None:
        self._config = config
        self._world = world
        self._gpus = {backbone.device for backbone in backbones if backbone.device.type == "cuda"}
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a phase. Running out of memory inside gives an error that names it, and the settings that bound it."""
        start = time.perf_counter() - sum(self._seconds.values())  # so that a phase within this one counts once
        with explain_memory(name, self._config):
            yield
            if self._world.device in self._gpus:  # the student's only, so that a teacher elsewhere can work ahead
                torch.cuda.synchronize(self._world.device)
        self._seconds[name] += time.perf_counter() - sum(self._seconds.values()) - start

    def worst_rank(self) -> dict[str, float]:
        """Return each figure's largest value over the ranks."""
        times = {f"time/{name}": seconds for name, seconds in self._seconds.items()}
        figures = {"time/step": time.perf_counter() - self._start, **times, "memory/peak_gb": self._peak_bytes() / 1e9}
        readings = self._world.all_gather(figures)
        return {name: max(reading[name] for reading in readings) for name in figures}

    def _peak_bytes(self) -> int:
        if self._gpus:
            return max(map(torch.cuda.max_memory_allocated, self._gpus))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
