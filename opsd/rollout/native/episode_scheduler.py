"""The scheduler for multi-turn episodes, which leave the batch between turns and keep their KV cache pages."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.native.scheduler import Scheduler
from opsd.rollout.requests import Request, SampleState
from opsd.types import Prompt, RecurrentState


class EpisodeScheduler(Scheduler):
    """A `Scheduler` in which a sample whose turn has ended is paused, until it is resumed or finished.

    A paused episode has pages but no row. It can be preempted too, and is then prefilled again as a longer prompt once
    it has its observation.
    """

    def __init__(
        self,
        requests: Iterable[Request],
        cache: KVCache,
        recurrent: RecurrentCache,
        max_new_tokens: int,
        headroom: int,
    ) -> None:
        super().__init__(requests, cache, recurrent, max_new_tokens, headroom)
        self._resumed: list[SampleState] = []  # their observations are prefilled, and they wait for a row
        self._preempted: dict[SampleState, Prompt] = {}  # paused episodes that lost their pages, with their prompts

    @property
    def has_work(self) -> bool:
        """Whether any episode is running or waiting to run. Paused episodes do not count."""
        return super().has_work or bool(self._resumed)

    def schedule_prefill(self) -> list[Request]:
        """Move resumed episodes into the free rows, and then admit new ones and return the requests to prefill next."""
        num_free_rows = self._recurrent.rows - len(self.running)
        rejoining = self._resumed[:num_free_rows]
        if rejoining:
            del self._resumed[:num_free_rows]
            states = [self._recurrent.paused_states.pop(sample) for sample in rejoining]
            self._recurrent.store(len(self.running), states)
            self.running += rejoining
        return super().schedule_prefill()

    def add_prefilled(self, request: Request, states: Mapping[int, RecurrentState]) -> None:
        """Queue the episodes of a prefilled request for a row. `states` are the recurrent states after its prompt.

        An episode whose turn ended with its first token is queued too, so that it pauses like any other.
        """
        self._ready += [(sample, request, states) for sample in request.samples]

    def pause_ended(self) -> list[SampleState]:
        """Remove the episodes whose turns have ended from the batch, and return them. They keep their cached states."""
        ended_rows = [row for row, sample in enumerate(self.running) if sample.has_ended]
        paused = [self.running[row] for row in ended_rows]
        # Go backwards, since a removal moves the last row, which must not be one that is still to be removed.
        for row in reversed(ended_rows):
            self._recurrent.paused_states[self.running[row]] = self._recurrent.copy_of(row)
            self._remove_row(row)
        return paused

    def finish(self, sample: SampleState) -> None:
        """Remove a paused episode that has no further turn, and free its pages unless a preemption already has."""
        if sample in self._preempted:
            del self._preempted[sample]
        else:
            self._free_sample(sample)

    def reserve_observation_pages(self, samples: Sequence[SampleState]) -> dict[SampleState, Request]:
        """Reserve KV cache pages for the observations of episodes that have begun a new turn.

        The newest episodes are preempted until the pages suffice. Those of `samples` that are preempted, here or while
        they were paused, go back to the waiting queue as longer prompts.

        Returns:
            The samples that are still in the cache, each with its request.
        """
        for sample in reversed(samples):
            if sample in self._preempted:
                self._requeue(sample, self._preempted.pop(sample))
        while True:
            still_cached = [sample for sample in samples if sample in self._admitted]
            history_lengths = np.array([len(sample.history) for sample in still_cached], dtype=np.int64)
            missing_pages = self._cache.missing_pages(still_cached, history_lengths).sum()
            if missing_pages <= self._cache.num_free_pages:
                self._cache.reserve(still_cached, history_lengths)
                return {sample: self._admitted[sample] for sample in still_cached}
            self.preempt_newest()

    def resume(self, samples: Sequence[SampleState]) -> None:
        """Queue paused episodes for a row, once their observations are prefilled and their first tokens drawn."""
        self._resumed += samples

    def preempt_newest(self) -> None:
        """Preempt the most recently admitted episode, whether it is running or paused, to free its pages."""
        newest = next(reversed(self._admitted))
        self._preempt(newest)

    @property
    def _num_occupied_rows(self) -> int:
        """The number of episodes that count towards the maximum batch size.

        With recurrent layers, paused episodes count too, since their states are large.
        """
        return len(self._admitted) if self._recurrent.tensors else len(self.running)

    def _preempt(self, sample: SampleState) -> None:
        """Free an episode's pages, and queue it to be prefilled again. A paused one is queued after its observation."""
        if sample in self.running:
            super()._preempt(sample)
            return
        if sample in self._resumed:
            self._resumed.remove(sample)
        prompt = self._free_sample(sample)
        if sample.has_ended:  # it is still waiting for its observation
            self._preempted[sample] = prompt
        else:
            self._requeue(sample, prompt)

    def _free_sample(self, sample: SampleState) -> Prompt:
        """Free the pages and recurrent states of an episode that has no row, and return its request's prompt."""
        self._recurrent.paused_states.pop(sample, None)
        return super()._free_sample(sample)
