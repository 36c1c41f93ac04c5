"""Decides which samples are decoded together: first come, first served, as far as the cache has room."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opsd.rollout.native.kv_cache import KVCache, Layout
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.requests import Request, SampleState
from opsd.types import Prompt, RecurrentState

MOST_STEPS_PLANNED = 32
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
        self._admitted: dict[SampleState, Request] = {}  # they may take pages; oldest first
        self.rows: list[SampleState] = []  # those that are decoded, in the batch's order

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._ready or self.rows)

    def next_requests(self) -> list[Request]:
        """Let in the samples that fit, and return further prompts of one pass that fit too.

        The caller must cache those and `start` them.
        """
        if not self._ready and not self._waiting:
            return []
        spare_pages = self._let_in_ready(self._spare_pages(list(self._admitted), self._headroom))
        return [] if self._ready else self._take_waiting(spare_pages)

    def start(self, request: Request, states: Mapping[int, RecurrentState]) -> None:
        """Queue a request's samples for a row. Each has drawn a token from the prompt's last position."""
        request.samples = [sample for sample in request.samples if not sample.has_ended]
        self._ready += [(sample, request, states) for sample in request.samples]
        if not request.samples:
            self._cache.drop_prompt(request)

    def plan(self, least: int, most: int) -> tuple[Layout, list[int]]:
        """Lay out as many steps as the rows' pages hold, up to `most`. Return each row's first position too.

        Samples are preempted until the rows have pages for `least` steps.
        """
        reserved = max(least, _STEPS_RESERVED)
        if self._spare_pages(self.rows, reserved) < 0:
            reserved = least
            while self._spare_pages(self.rows, least) < 0:
                self._preempt(next(sample for sample in reversed(self._admitted) if self.rows != [sample]))

        cached, tokens_left = self._progress(self.rows)
        held = self._cache.reserve(self.rows, cached + tokens_left.clip(max=reserved))
        steps_to_a_cap = min(sample.cap - len(sample.ids) for sample in self.rows)
        steps = min(most, int((held - cached).min()), steps_to_a_cap)
        rows = [(sample, self._admitted[sample]) for sample in self.rows]
        positions = [request.prompt.next_position + sample.next_offset for sample, request in rows]
        return self._cache.layout(rows, steps), positions

    def retire_ended(self) -> None:
        # From the back, so that no row that has ended is moved first.
        for row in reversed(range(len(self.rows))):
            if self.rows[row].has_ended:
                self._release(self._leave_batch(row))

    def _let_in_ready(self, spare_pages: int) -> int:
        """Give rows to the samples whose prompts are cached, and return the pages that are then still spare."""
        first_row = len(self.rows)
        new_states = []
        while self._ready:
            sample, request, states = self._ready[0]
            pages = self._first_pages(self._cap - sample.length)
            if not self._has_room(0, spare_pages - pages):
                break
            spare_pages -= pages
            self._ready.popleft()
            self._admitted[sample] = request
            self.rows.append(sample)
            new_states.append(states)
        if new_states:
            self._recurrent.store(first_row, new_states)
        return spare_pages

    def _take_waiting(self, spare_pages: int) -> list[Request]:
        """Take each next request of the same pass that has room, even if all samples before it are let in."""
        cache = self._cache
        newcomers = 0
        # Whatever is preempted later, one sample must be able to reach the cap beside all the prompts.
        pages_for_prompts = cache.capacity - cache.prompt_pages - cache.pages_for(self._cap - 1)
        requests: list[Request] = []
        while self._waiting and _share_a_pass(requests, self._waiting[0]):
            prompt_pages = cache.pages_for(len(self._waiting[0].prompt))
            if not self._has_room(newcomers, min(spare_pages - 1, pages_for_prompts) - prompt_pages):
                break
            request = self._waiting.popleft()
            requests.append(request)
            sample_pages = sum(self._first_pages(self._cap - sample.length - 1) for sample in request.samples)
            spare_pages -= prompt_pages + sample_pages
            pages_for_prompts -= prompt_pages
            # A prompt without samples takes pages too, so it must not leave the batch looking empty.
            newcomers += max(1, len(request.samples))
        return requests

    def _has_room(self, newcomers: int, spare_pages: int) -> bool:
        """Return whether a sample can be let in after so many others. The only one always can."""
        if not self._admitted and not newcomers:
            return True
        return spare_pages >= 0 and self._taken_rows + newcomers < self._recurrent.rows

    @property
    def _taken_rows(self) -> int:
        return len(self.rows)

    def _first_pages(self, steps_left: int) -> int:
        """Count the pages that a sample must have room for to be let in."""
        return self._cache.pages_for(min(self._headroom, steps_left))

    def _progress(self, samples: Sequence[SampleState]) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's own tokens in the cache, and how many more it can gain."""
        cached = np.array([sample.cached for sample in samples], dtype=np.int64)
        lengths = np.array([sample.length for sample in samples], dtype=np.int64)
        return cached, self._cap - lengths

    def _spare_pages(self, samples: Sequence[SampleState], tokens: int) -> int:
        """Count the pages that would be free if each sample gained so many tokens. It is negative if they run out."""
        cached, tokens_left = self._progress(samples)
        lacking = self._cache.pages_lacking(samples, cached + tokens_left.clip(max=tokens))
        return self._cache.free_pages - int(lacking.sum())

    def _preempt(self, sample: SampleState) -> None:
        self._leave_batch(self.rows.index(sample))
        self._queue_again(sample, self._release(sample))

    def _queue_again(self, sample: SampleState, prompt: Prompt) -> None:
        self._waiting.appendleft(Request(sample.move_into(prompt), [sample]))

    def _leave_batch(self, row: int) -> SampleState:
        """Take a row's sample out of the batch, and return it. The last row takes its place."""
        sample = self.rows[row]
        last = self.rows.pop()
        if last is not sample:
            self.rows[row] = last
            self._recurrent.move(len(self.rows), row)
        return sample

    def _release(self, sample: SampleState) -> Prompt:
        """Free the pages of a sample that has no row, and return the prompt that it followed."""
        self._cache.drop_sample(sample)
        request = self._admitted.pop(sample)
        request.samples.remove(sample)
        if not request.samples:
            self._cache.drop_prompt(request)
        return request.prompt


def _share_a_pass(requests: Sequence[Request], request: Request) -> bool:
    """Return whether one pass reads the request together with the others. A preempted one is read alone."""
    return not requests or (request.read is not None and request.read is requests[0].read)
