"""Schedules episodes, which leave the batch between their turns and keep their place in the cache."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.native.scheduler import Scheduler
from opsd.rollout.requests import Request, SampleState
from opsd.types import Prompt, RecurrentState


class EpisodeScheduler(Scheduler):
    """An episode whose turn has ended is paused, until it is resumed or finished.

    It can be preempted meanwhile. It is then read again as a longer prompt, once it has its observation.
    """

    def __init__(
        self, requests: Iterable[Request], cache: KVCache, recurrent: RecurrentCache, cap: int, headroom: int
    ) -> None:
        super().__init__(requests, cache, recurrent, cap, headroom)
        self._resumed: list[SampleState] = []  # they have read their observations, and wait for a row
        self._preempted: dict[SampleState, Prompt] = {}  # they are paused, and followed these prompts

    @property
    def has_work(self) -> bool:
        """Whether any episode is not paused."""
        return super().has_work or bool(self._resumed)

    def next_requests(self) -> list[Request]:
        """Give free rows to the episodes that were resumed, before any that has not begun."""
        free_rows = self._recurrent.rows - len(self.rows)
        returning = self._resumed[:free_rows]
        if returning:
            del self._resumed[:free_rows]
            self._recurrent.store(len(self.rows), [self._recurrent.set_aside.pop(sample) for sample in returning])
            self.rows += returning
        return super().next_requests()

    def start(self, request: Request, states: Mapping[int, RecurrentState]) -> None:
        """Queue a request's episodes for a row. One whose turn has already ended pauses from there, like any other."""
        self._ready += [(sample, request, states) for sample in request.samples]

    def pause_ended(self) -> list[SampleState]:
        """Take the episodes whose turns have ended out of the batch, and return them."""
        ended_rows = [row for row, sample in enumerate(self.rows) if sample.has_ended]
        paused = [self.rows[row] for row in ended_rows]
        # From the back, so that no row that has ended is moved first.
        for row in reversed(ended_rows):
            self._recurrent.set_aside[self.rows[row]] = self._recurrent.copy_of(row)
            self._leave_batch(row)
        return paused

    def finish(self, sample: SampleState) -> None:
        """Forget a paused episode."""
        if sample in self._preempted:
            del self._preempted[sample]
        else:
            self._release(sample)

    def make_room(self, samples: Sequence[SampleState]) -> dict[SampleState, Request]:
        """Give pages to paused episodes that have begun a new turn. Return those that are still in the cache.

        The others are queued as longer prompts.
        """
        for sample in reversed(samples):
            if sample in self._preempted:
                self._queue_again(sample, self._preempted.pop(sample))
        while True:
            cached = [sample for sample in samples if sample in self._admitted]
            tokens = np.array([len(sample.earlier) for sample in cached], dtype=np.int64)
            if self._cache.pages_lacking(cached, tokens).sum() <= self._cache.free_pages:
                self._cache.reserve(cached, tokens)
                return {sample: self._admitted[sample] for sample in cached}
            self.preempt_youngest()

    def resume(self, samples: Sequence[SampleState]) -> None:
        """Queue episodes for a row. Each has drawn a token from its observation's last position."""
        self._resumed += samples

    def preempt_youngest(self) -> None:
        self._preempt(next(reversed(self._admitted)))

    @property
    def _taken_rows(self) -> int:
        """Recurrent states are large, so no more episodes have them at once than there are rows."""
        return len(self._admitted) if self._recurrent.tensors else len(self.rows)

    def _preempt(self, sample: SampleState) -> None:
        if sample in self.rows:
            super()._preempt(sample)
            return
        if sample in self._resumed:
            self._resumed.remove(sample)
        prompt = self._release(sample)
        if sample.has_ended:
            self._preempted[sample] = prompt
        else:
            self._queue_again(sample, prompt)

    def _release(self, sample: SampleState) -> Prompt:
        self._recurrent.set_aside.pop(sample, None)
        return super()._release(sample)
