"""The scheduler, which decides which samples are decoded together: first come, first served, within the cache."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opsd.rollout.native.kv_cache import KVCache, PageLayout
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.requests import Request, SampleState
from opsd.types import Prompt, RecurrentState

MAX_PLANNED_STEPS = 32  # the most decode steps that one page table covers
# A page table ends as soon as any row runs out of pages, and rows that began at different times do so at different
# steps. So if the cache has room, every row reserves pages for this many steps ahead.
_LOOKAHEAD_STEPS = 16


class Scheduler:
    """The queues of continuous batching, and the allocation of KV cache pages to samples.

    A request is *waiting* until its prompt is prefilled. Its samples are then *ready*, and each is *admitted* when it
    gets a row of the batch, where it is *running*.

    Lengths are not known in advance, so a sample is admitted when every sample has room for `headroom` more tokens. If
    the cache fills up all the same, the newest sample is preempted. It waits again, with its tokens as a longer prompt.
    """

    def __init__(
        self,
        requests: Iterable[Request],
        cache: KVCache,
        recurrent: RecurrentCache,
        max_new_tokens: int,
        headroom: int,
    ) -> None:
        self._cache = cache
        self._recurrent = recurrent
        self._max_new_tokens = max_new_tokens
        self._headroom = headroom
        self._waiting = deque(requests)
        # Each ready sample, with its request and the recurrent states at the end of its prompt.
        self._ready: deque[tuple[SampleState, Request, Mapping[int, RecurrentState]]] = deque()
        self._admitted: dict[SampleState, Request] = {}  # the samples that may have pages, oldest first
        self.running: list[SampleState] = []  # the running samples, in the order of the batch

    @property
    def has_work(self) -> bool:
        """Whether any sample is waiting, ready or running."""
        return bool(self._waiting or self._ready or self.running)

    def schedule_prefill(self) -> list[Request]:
        """Admit the ready samples that fit, and return the next waiting requests that fit too.

        The returned requests share one prefill. The caller must cache their prompts and pass them to `add_prefilled`.
        """
        if not self._ready and not self._waiting:
            return []
        spare_pages = self._spare_pages(list(self._admitted), self._headroom)
        spare_pages = self._admit_ready(spare_pages)
        if self._ready:  # these come first, and do not fit yet
            return []
        return self._pop_waiting(spare_pages)

    def add_prefilled(self, request: Request, states: Mapping[int, RecurrentState]) -> None:
        """Queue the samples of a prefilled request for a row. `states` are the recurrent states after its prompt.

        Each sample has drawn one token by now. Those that ended with it are dropped, and so is a prompt that has no
        sample left.
        """
        request.samples = [sample for sample in request.samples if not sample.has_ended]
        self._ready += [(sample, request, states) for sample in request.samples]
        if not request.samples:
            self._cache.drop_prompt(request)

    def schedule_decode(self, min_steps: int, max_steps: int) -> tuple[PageLayout, list[int]]:
        """Reserve pages for the running samples, and build the page table of their next decode steps.

        The newest samples are preempted until the rest have pages for `min_steps`. The table covers as many steps as
        every row's pages and token limit allow, up to `max_steps`.

        Returns:
            The page table, and the position of each row's input token at its first step.
        """
        steps_to_reserve = max(min_steps, _LOOKAHEAD_STEPS)
        if self._spare_pages(self.running, steps_to_reserve) < 0:
            steps_to_reserve = min_steps
            while self._spare_pages(self.running, min_steps) < 0:
                # The last running sample is never preempted, so that decoding always makes progress.
                newest = next(sample for sample in reversed(self._admitted) if self.running != [sample])
                self._preempt(newest)

        cached_tokens, tokens_left = self._token_counts(self.running)
        capacities = self._cache.reserve(self.running, cached_tokens + tokens_left.clip(max=steps_to_reserve))
        steps_within_pages = int((capacities - cached_tokens).min())
        steps_within_limits = min(sample.cap - len(sample.ids) for sample in self.running)
        steps = min(max_steps, steps_within_pages, steps_within_limits)

        batch = [(sample, self._admitted[sample]) for sample in self.running]
        positions = [request.prompt.next_position + sample.next_offset for sample, request in batch]
        return self._cache.layout(batch, steps), positions

    def retire_ended(self) -> None:
        """Remove the samples that have ended from the batch, and free their pages."""
        # Go backwards, since a removal moves the last row, which must not be one that is still to be removed.
        for row in reversed(range(len(self.running))):
            if self.running[row].has_ended:
                sample = self._remove_row(row)
                self._free_sample(sample)

    def _admit_ready(self, spare_pages: int) -> int:
        """Move prefilled samples into the batch while rows and `spare_pages` last, and return the pages still spare."""
        first_new_row = len(self.running)
        new_states = []
        while self._ready:
            sample, request, states = self._ready[0]
            pages = self._pages_to_admit(self._max_new_tokens - sample.length)
            if not self._can_admit(num_ahead=0, pages_left=spare_pages - pages):
                break
            spare_pages -= pages
            self._ready.popleft()
            self._admitted[sample] = request
            self.running.append(sample)
            new_states.append(states)
        if new_states:
            self._recurrent.store(first_new_row, new_states)
        return spare_pages

    def _pop_waiting(self, spare_pages: int) -> list[Request]:
        """Pop the next waiting requests that share one prefill and fit in `spare_pages` of the KV cache.

        A request fits if there is room for its prompt and one page of a sample, assuming that all samples of the
        requests before it are admitted.
        """
        cache = self._cache
        # Whatever is preempted later, one sample must be able to reach its maximum length beside all cached prompts.
        pages_for_one_sample = cache.pages_for(self._max_new_tokens - 1)
        pages_for_prompts = cache.capacity - cache.num_prompt_pages - pages_for_one_sample

        requests: list[Request] = []
        num_ahead = 0
        while self._waiting and _shares_prefill(requests, self._waiting[0]):
            prompt_pages = cache.pages_for(len(self._waiting[0].prompt))
            pages_left = min(spare_pages - 1, pages_for_prompts) - prompt_pages
            if not self._can_admit(num_ahead, pages_left):
                break
            request = self._waiting.popleft()
            requests.append(request)

            spare_pages -= prompt_pages
            pages_for_prompts -= prompt_pages
            for sample in request.samples:
                # The prefill itself draws one of the sample's tokens.
                spare_pages -= self._pages_to_admit(self._max_new_tokens - sample.length - 1)
            # A prompt without samples takes pages too, so it must not leave the batch looking empty.
            num_ahead += max(1, len(request.samples))
        return requests

    def _can_admit(self, num_ahead: int, pages_left: int) -> bool:
        """Return whether there is a row and enough pages for one more sample. An empty scheduler always admits one.

        Args:
            num_ahead: The number of samples that are not in the batch yet, and will be admitted before this one.
            pages_left: The number of pages that would be spare after admitting it.
        """
        if not self._admitted and not num_ahead:
            return True
        has_free_row = self._num_occupied_rows + num_ahead < self._recurrent.rows
        return pages_left >= 0 and has_free_row

    @property
    def _num_occupied_rows(self) -> int:
        """The number of samples that count towards the maximum batch size."""
        return len(self.running)

    def _pages_to_admit(self, tokens_left: int) -> int:
        """Return the free pages needed to admit a sample: enough for the headroom, or for `tokens_left` if fewer."""
        return self._cache.pages_for(min(self._headroom, tokens_left))

    def _token_counts(self, samples: Sequence[SampleState]) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's number of cached tokens after its prompt, and how many more it may generate."""
        cached_tokens = np.array([sample.num_cached_tokens for sample in samples], dtype=np.int64)
        lengths = np.array([sample.length for sample in samples], dtype=np.int64)
        return cached_tokens, self._max_new_tokens - lengths

    def _spare_pages(self, samples: Sequence[SampleState], new_tokens: int) -> int:
        """Return the number of pages that would be free if each sample grew by `new_tokens`, or up to its limit.

        It is negative if the cache would run out.
        """
        cached_tokens, tokens_left = self._token_counts(samples)
        missing_pages = self._cache.missing_pages(samples, cached_tokens + tokens_left.clip(max=new_tokens))
        return self._cache.num_free_pages - int(missing_pages.sum())

    def _preempt(self, sample: SampleState) -> None:
        """Remove a running sample from the batch, free its pages, and queue it to be prefilled again."""
        self._remove_row(self.running.index(sample))
        prompt = self._free_sample(sample)
        self._requeue(sample, prompt)

    def _requeue(self, sample: SampleState, prompt: Prompt) -> None:
        """Put a preempted sample at the front of the waiting queue, with its tokens so far appended to its prompt."""
        longer_prompt = sample.fold_into_prompt(prompt)
        self._waiting.appendleft(Request(longer_prompt, [sample]))

    def _remove_row(self, row: int) -> SampleState:
        """Remove a row's sample from the batch and return it. The last row moves into the gap, with its states."""
        sample = self.running[row]
        last_sample = self.running.pop()
        if last_sample is not sample:
            self.running[row] = last_sample
            self._recurrent.move(len(self.running), row)
        return sample

    def _free_sample(self, sample: SampleState) -> Prompt:
        """Free the pages of a sample that has no row, and return its request's prompt.

        The prompt's pages are freed with its last sample.
        """
        self._cache.drop_sample(sample)
        request = self._admitted.pop(sample)
        request.samples.remove(sample)
        if not request.samples:
            self._cache.drop_prompt(request)
        return request.prompt


def _shares_prefill(requests: Sequence[Request], request: Request) -> bool:
    """Return whether `request` belongs to the same prefill forward pass as `requests`, which may be empty.

    The request of a preempted sample has no shared prefill, and is always prefilled alone.
    """
    if not requests:
        return True
    return request.shared_prefill is not None and request.shared_prefill is requests[0].shared_prefill
