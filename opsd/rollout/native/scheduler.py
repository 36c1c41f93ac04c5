"""Decides which samples are decoded together: first come, first served, as far as the cache has room."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opsd.rollout.native.kv_cache import KVCache, Layout
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.requests import Request, SampleState
from opsd.types import RecurrentState

_MOST_STEPS_PLANNED = 32
# A plan ends when any row's pages do. Rows that began at different times take pages so far ahead, if there are enough.
_STEPS_RESERVED = 16


class Scheduler:
    """Lets a sample in when there is room for `headroom` more tokens of each, since lengths are not known ahead.

    If the cache fills up all the same, the youngest sample is preempted. It returns later, as a longer prompt.
    """

    def __init__(
        self, requests: Iterable[Request], cache: KVCache, recurrent: RecurrentCache, cap: int, headroom: int
    ) -> None:
        self._cache = cache
        self._recurrent = recurrent
        self._cap = cap
        self._headroom = headroom
        self._waiting = deque(requests)  # their prompts are not in the cache
        self._ready: deque[tuple[SampleState, Request, Mapping[int, RecurrentState]]] = deque()  # their prompt is
        self._running: dict[SampleState, Request] = {}  # oldest first
        self.rows: list[SampleState] = []  # the same samples, in the batch's order

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._ready or self._running)

    def next_requests(self) -> list[Request]:
        """Let in the samples that fit, and return further prompts of one pass that fit too.

        The caller must cache those and `start` them.
        """
        if not self._ready and not self._waiting:
            return []
        spare_pages = self._let_in_ready(self._spare_pages(self._headroom))
        return [] if self._ready else self._take_waiting(spare_pages)

    def start(self, request: Request, states: Mapping[int, RecurrentState]) -> None:
        """Queue a request's samples for a row. Each has drawn a token from the prompt's last position."""
        request.samples = [sample for sample in request.samples if not sample.has_ended]
        self._ready += [(sample, request, states) for sample in request.samples]
        if not request.samples:
            self._cache.drop_prompt(request)

    def plan(self, least: int) -> tuple[Layout, list[int]]:
        """Lay out as many steps as the rows' pages hold, and return the position at which each row starts too.

        Rows are preempted until the others have pages for `least` steps.
        """
        reserved = max(least, _STEPS_RESERVED)
        if self._spare_pages(reserved) < 0:
            reserved = least
            while self._spare_pages(least) < 0:
                self._preempt(next(reversed(self._running)))

        cached, steps_left = self._progress()
        held = self._cache.reserve(self.rows, cached + steps_left.clip(max=reserved))
        steps = min(_MOST_STEPS_PLANNED, int((held - cached).min()), int(steps_left.min()))
        rows = [(sample, self._running[sample]) for sample in self.rows]
        positions = [request.prompt.next_position + sample.cached for sample, request in rows]
        return self._cache.layout(rows, steps), positions

    def retire_ended(self) -> None:
        # From the back, so that no row that has ended is moved first.
        for row in reversed(range(len(self.rows))):
            if self.rows[row].has_ended:
                self._remove(row)

    def _let_in_ready(self, spare_pages: int) -> int:
        """Give rows to the samples whose prompts are cached, and return the pages that are then still spare."""
        first_row = len(self.rows)
        new_states = []
        while self._ready:
            sample, request, states = self._ready[0]
            pages = self._first_pages(self._cap - len(sample.ids))
            if not self._has_room(len(self.rows), spare_pages - pages):
                break
            spare_pages -= pages
            self._ready.popleft()
            self._running[sample] = request
            self.rows.append(sample)
            new_states.append(states)
        if new_states:
            self._recurrent.store(first_row, new_states)
        return spare_pages

    def _take_waiting(self, spare_pages: int) -> list[Request]:
        """Take each next request of the same pass that has room, even if all samples before it are let in."""
        cache = self._cache
        rows = len(self.rows)
        # Whatever is preempted later, one sample must be able to reach the cap beside all the prompts.
        pages_for_prompts = cache.capacity - cache.prompt_pages - cache.pages_for(self._cap - 1)
        requests: list[Request] = []
        while self._waiting and _share_a_pass(requests, self._waiting[0]):
            prompt_pages = cache.pages_for(len(self._waiting[0].prompt))
            if not self._has_room(rows, min(spare_pages - 1, pages_for_prompts) - prompt_pages):
                break
            request = self._waiting.popleft()
            requests.append(request)
            sample_pages = sum(self._first_pages(self._cap - len(sample.ids) - 1) for sample in request.samples)
            spare_pages -= prompt_pages + sample_pages
            pages_for_prompts -= prompt_pages
            # A prompt without samples takes pages too, so it must not leave the batch looking empty.
            rows += max(1, len(request.samples))
        return requests

    def _has_room(self, rows: int, spare_pages: int) -> bool:
        """Return whether a batch of so many rows can take another. An empty one always can."""
        return rows == 0 or (spare_pages >= 0 and rows < self._recurrent.rows)

    def _first_pages(self, steps_left: int) -> int:
        """Count the pages that a sample must have room for to be let in."""
        return self._cache.pages_for(min(self._headroom, steps_left))

    def _progress(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's own tokens in the cache, and its steps until the cap."""
        cached = np.array([sample.cached for sample in self.rows], dtype=np.int64)
        lengths = np.array([len(sample.ids) for sample in self.rows], dtype=np.int64)
        return cached, self._cap - lengths

    def _spare_pages(self, steps: int) -> int:
        """Count the pages that would be free after so many more steps. It is negative if they would run out."""
        cached, steps_left = self._progress()
        lacking = self._cache.pages_lacking(self.rows, cached + steps_left.clip(max=steps))
        return self._cache.free_pages - int(lacking.sum())

    def _preempt(self, sample: SampleState) -> None:
        request = self._remove(self.rows.index(sample))
        prompt = request.prompt.followed_by(sample.ids[sample.in_prompt :])
        sample.in_prompt = len(sample.ids)
        self._waiting.appendleft(Request(prompt, [sample]))

    def _remove(self, row: int) -> Request:
        """Take a sample out of the batch, and return its request. The last row takes its place."""
        sample = self.rows[row]
        last = self.rows.pop()
        if last is not sample:
            self.rows[row] = last
            self._recurrent.move(len(self.rows), row)
        self._cache.drop_sample(sample)
        request = self._running.pop(sample)
        request.samples.remove(sample)
        if not request.samples:
            self._cache.drop_prompt(request)
        return request


def _share_a_pass(requests: Sequence[Request], request: Request) -> bool:
    """Return whether one pass reads the request together with the others. A preempted one is read alone."""
    return not requests or (request.read is not None and request.read is requests[0].read)
