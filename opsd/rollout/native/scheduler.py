"""Decides which samples are decoded together: first come, first served, as far as the cache has room."""

from collections import deque
from collections.abc import Iterable, Mapping

from opsd.rollout.native.kv_cache import KVCache, Layout
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.requests import Request, SampleState
from opsd.types import RecurrentState

_MOST_STEPS_PLANNED = 32


class Scheduler:
    """Lengths are not known ahead, so a sample is let in when there is room for `headroom` more tokens of each.

    If the cache fills up all the same, the youngest sample is preempted. It returns later, as a longer prompt.
    """

    def __init__(
        self, requests: Iterable[Request], cache: KVCache, recurrent: RecurrentCache, cap: int, headroom: int
    ) -> None:
        self._cache, self._recurrent, self._cap, self._headroom = cache, recurrent, cap, headroom
        self._waiting = deque(requests)  # their prompts are not in the cache
        self._ready: deque[tuple[SampleState, Request, Mapping[int, RecurrentState]]] = deque()  # their prompt is
        self._running: dict[SampleState, Request] = {}  # oldest first
        self.rows: list[SampleState] = []  # the same samples, in the batch's order

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._ready or self._running)

    def next_request(self) -> Request | None:
        """Lets in the samples that fit. If a further prompt fits too, the caller must cache it and `start` it."""
        spare = self._cache.capacity - self._pages_after(self._headroom)
        while self._ready and self._has_room(spare := spare - self._pages(self._ready[0][0], self._headroom)):
            sample, request, states = self._ready.popleft()
            self._recurrent.store(len(self.rows), states)
            self._running[sample] = request
            self.rows.append(sample)
        if self._ready or not self._waiting:
            return None
        prompt = self._cache.pages_for(len(self._waiting[0].prompt))
        # Whatever is preempted later, one sample must be able to reach the cap beside all the prompts.
        for_one = self._cache.capacity - self._cache.prompt_pages - self._cache.pages_for(self._cap - 1)
        return self._waiting.popleft() if self._has_room(min(spare - 1, for_one) - prompt) else None

    def start(self, request: Request, states: Mapping[int, RecurrentState]) -> None:
        """Its samples have drawn a token from the prompt's last position."""
        request.samples = [sample for sample in request.samples if not sample.has_ended]
        self._ready += [(sample, request, states) for sample in request.samples]
        if not request.samples:
            self._cache.drop_prompt(request)

    def plan(self, least: int) -> tuple[Layout, list[int]]:
        """Steps for the rows, as many as their pages hold, and the position at which each row starts."""
        while self._pages_after(least) > self._cache.capacity:
            self._preempt(next(reversed(self._running)))
        room = [self._cache.reserve(sample, self._reach(sample, least)) - sample.cached for sample in self.rows]
        steps = min(_MOST_STEPS_PLANNED, *room, *(self._cap - len(sample.ids) for sample in self.rows))
        rows = [(sample, self._running[sample]) for sample in self.rows]
        return self._cache.layout(rows, steps), [request.prompt.next_position + each.cached for each, request in rows]

    def retire_ended(self) -> None:
        for sample in [sample for sample in self.rows if sample.has_ended]:
            self._remove(sample)

    def _has_room(self, spare_pages: int) -> bool:
        return not self.rows or (spare_pages >= 0 and len(self.rows) < self._recurrent.rows)

    def _reach(self, sample: SampleState, steps: int) -> int:
        """Its own tokens in the cache after so many more steps."""
        return sample.cached + min(steps, self._cap - len(sample.ids))

    def _pages(self, sample: SampleState, steps: int) -> int:
        return self._cache.pages_for(self._reach(sample, steps))

    def _pages_after(self, steps: int) -> int:
        return self._cache.prompt_pages + sum(self._pages(sample, steps) for sample in self.rows)

    def _preempt(self, sample: SampleState) -> None:
        prompt = self._remove(sample).prompt.followed_by(sample.ids[sample.in_prompt :])
        sample.in_prompt = len(sample.ids)
        self._waiting.appendleft(Request(prompt, [sample]))

    def _remove(self, sample: SampleState) -> Request:
        """The last row takes its place."""
        row, last, request = self.rows.index(sample), self.rows.pop(), self._running.pop(sample)
        if last is not sample:
            self.rows[row] = last
            self._recurrent.move(len(self.rows), row)
        self._cache.drop_sample(sample)
        request.samples.remove(sample)
        if not request.samples:
            self._cache.drop_prompt(request)
        return request
