"""What each rank measured in a step, and the metrics that they make together."""

import resource
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch

from opsd.objectives.divergence import METRICS
from opsd.types import Completion

PHASES = ("data", "sample", "teacher", "student", "optimizer")


class StepMeter:
    """Times a step's phases, and reads its peak memory."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._gpus = {device for device in devices if device.type == "cuda"}
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        self._seconds[name] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        times = {f"time/{name}": seconds for name, seconds in self._seconds.items()}
        return {"time/step": time.perf_counter() - self._start, **times, "memory/peak_gb": self._peak_bytes() / 1e9}

    def _peak_bytes(self) -> int:
        if self._gpus:
            return max(map(torch.cuda.max_memory_allocated, self._gpus))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Rollout:
    """A group without its pixels, small enough to send to every rank."""

    slot: int  # its place among the step's examples
    id: str | int
    source: str
    prompt_tokens: int
    completions: tuple[Completion, ...]


def loss_metrics(
    shares: Sequence[torch.Tensor], sources: Sequence[str], rollouts: Sequence[Rollout]
) -> dict[str, float]:
    """`shares` has each rank's part of the means over the step's tokens, as [metrics, sources]."""
    by_source = torch.stack(list(shares)).sum(0)
    metrics = dict(zip(METRICS, by_source.sum(1).tolist(), strict=True))
    for index, source in enumerate(sources if len(sources) > 1 else ()):
        own = [rollout for rollout in rollouts if rollout.source == source]
        metrics[f"source/{source}/prompts"] = len(own)
        if own:
            means = by_source[:, index] * count_tokens(rollouts) / count_tokens(own)
            metrics |= {f"source/{source}/{name}": mean for name, mean in zip(METRICS, means.tolist(), strict=True)}
    return metrics


def count_tokens(rollouts: Iterable[Rollout]) -> int:
    return sum(len(completion) for rollout in rollouts for completion in rollout.completions)


def rollout_metrics(rollouts: Sequence[Rollout], stop_ids: Sequence[int]) -> dict[str, float]:
    completions = [completion for rollout in rollouts for completion in rollout.completions]
    lengths = [len(completion) for completion in completions]
    return {
        "completion/mean_length": fmean(lengths),
        "completion/max_length": max(lengths),
        "completion/tokens": sum(lengths),
        "completion/eos_rate": fmean(completion[-1] in stop_ids for completion in completions),
        "prompt/mean_length": fmean(rollout.prompt_tokens for rollout in rollouts),
    }


def worst_rank(readings: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: max(reading[name] for reading in readings) for name in readings[0]}
