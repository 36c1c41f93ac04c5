"""The teacher."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from opsd.batching.packing import pack
from opsd.models.host_store import HostStore
from opsd.models.network import Network
from opsd.teacher.moving import MovingAverage
from opsd.teacher.stems import known_stems
from opsd.types import Group


@dataclass(frozen=True)
class Teacher:
    network: Network
    head: Tensor  # on the student's device, so that hidden states cross devices and logits never do
    moving: MovingAverage | None = None
    own_head: Tensor | None = None  # the weight that `head` was taken from, where that moves
    stems: HostStore | None = None

    def follow(self) -> None:
        """Moves towards the student, whose weights must be whole."""
        assert self.moving is not None
        self.moving.follow()
        self._refresh_head()

    def restore(self, averages: Mapping[str, Tensor]) -> None:
        """Goes back to a checkpoint's weights. The student's must be whole, and already restored."""
        assert self.moving is not None
        self.moving.restore(averages)
        self._refresh_head()

    @torch.no_grad()
    def _refresh_head(self) -> None:
        if self.own_head is not None and self.own_head.device != self.head.device:
            self.head.copy_(self.own_head)

    def score(self, groups: Sequence[Group]) -> Tensor:
        """[completion tokens, hidden] on the student's device."""
        return self._hidden(groups).to(self.head.device)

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
                hidden = pending.result().to(self.head.device) if pending else None
                pending = next(started, None)
                yield hidden

    @property
    def works_ahead(self) -> bool:
        """Not under sequence parallelism, where its exchanges and the student's must keep one order."""
        return self.network.device != self.head.device and self.network.sequence.size == 1

    @torch.no_grad()
    def _hidden(self, groups: Sequence[Group]) -> Tensor:
        known = known_stems([group.teacher for group in groups], self.network, self.stems) if self.stems else None
        row = pack([(group.teacher, group.completions) for group in groups], known.prompts if known else ())
        return self.network(row=row, earlier=known)
