"""The teacher's pass over the student's completions."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.models import Backbone, Head, HostCache, PackedBackbone
from opsd.teacher.ema import EMA
from opsd.teacher.prefix_cache import cached_prefixes
from opsd.types import Group


@dataclass(frozen=True)
class Teacher:
    backbone: Backbone
    head: Head  # on the student's device, so that hidden states cross devices and logits never do
    ema: EMA | None = None
    prefixes: HostCache | None = None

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

    @property
    def works_ahead(self) -> bool:
        """Never under sequence parallelism: all ranks must interleave its collective calls with the student's alike."""
        return self.backbone.device != self.head.weight.device and self.backbone.sequence_group.size == 1

    @torch.no_grad()
    def _hidden(self, groups: Sequence[Group]) -> Tensor:
        cache = None
        if self.prefixes and isinstance(self.backbone, PackedBackbone):
            cache = cached_prefixes([group.teacher for group in groups], self.backbone, self.prefixes)
        return self.backbone(packed=pack([(group.teacher, group.completions) for group in groups], cache))
