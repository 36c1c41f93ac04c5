"""One teacher's pass over the student's completions."""

import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.models import Backbone, Head, HostCache, PackedBackbone
from opsd.teacher.prefix_cache import cached_prefixes
from opsd.types import Group


@dataclass(frozen=True)
class Teacher:
    backbone: Backbone
    head: Head  # on the student's device, so that hidden states cross devices and logits never do
    prefixes: HostCache | None = None
    token_budget: int | None = None  # for a teacher whose prompts were not known when the micro-batches were planned
    lock: threading.Lock = field(default_factory=threading.Lock)  # of its weights, which other teachers may share

    def score(self, groups: Sequence[Group]) -> Tensor:
        """[completion tokens, hidden] on the student's device."""
        return self._hidden(groups).to(self.head.weight.device)

    def score_each(self, batches: Sequence[Sequence[Group]]) -> Generator[Tensor | None, None, None]:
        """None for an empty batch. On a device of its own, the teacher reads the next while the caller trains."""
        if not self.works_ahead:
            yield from (self.score(groups) if groups else None for groups in batches)
            return
        with ThreadPoolExecutor(1) as pool:
            started = (pool.submit(self._hidden, groups) if groups else None for groups in batches)
            pending = next(started, None)
            for _ in batches:
                # The copy is queued first, or it would wait for the next batch's kernels.
                hidden = pending.result().to(self.head.weight.device) if pending else None
                pending = next(started, None)
                yield hidden

    def joined(self, parts: Sequence[Any]) -> tuple[Tensor, Head]:
        """What the loss reads, from the scores of some completions."""
        return torch.cat(list(parts)), self.head

    @property
    def works_ahead(self) -> bool:
        """Never under sequence parallelism: all ranks must interleave its collective calls with the student's alike."""
        return self.backbone.device != self.head.weight.device and self.backbone.sequence_group.size == 1

    @torch.no_grad()
    def _hidden(self, groups: Sequence[Group]) -> Tensor:
        with self.lock:
            return torch.cat([self._read(run) for run in self._within_budget(groups)])

    def _within_budget(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        run, tokens = list[Group](), 0
        for group in groups:
            own = len(group.teacher) + group.completion_tokens
            if run and self.token_budget and tokens + own > self.token_budget:
                yield run
                run, tokens = [], 0
            run.append(group)
            tokens += own
        yield run

    def _read(self, groups: Sequence[Group]) -> Tensor:
        cache = None
        if self.prefixes and isinstance(self.backbone, PackedBackbone):
            cache = cached_prefixes([group.teacher for group in groups], self.backbone, self.prefixes)
        return self.backbone(packed=pack([(group.teacher, group.completions) for group in groups], cache))
