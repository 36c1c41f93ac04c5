"""The timing with which episodes rejoin the batch after their tool calls.

In bfloat16, rounding depends on which samples share a batch. If each episode rejoined as soon as its tool returned, the
samples would depend on the timing of threads, and no run could be repeated. So episodes rejoin at steps that depend
only on the tokens, and the engine waits there for their calls. If that waiting adds up to too much, the engine stops
waiting for the rest of the rollout, and only the episodes whose calls have returned rejoin.
"""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic
from typing import Any

from opsd.rollout.native.scheduler import MAX_PLANNED_STEPS
from opsd.rollout.requests import SampleState

# A prefill costs as much as several decode steps, however few its tokens, so observations are collected for this many.
STEPS_BETWEEN_JOINS = 16
# In total, tool calls may delay a rollout's other work by this many seconds, plus this fraction of its time so far.
GRACE_SECONDS = 0.5
_GRACE_FRACTION = 0.1


class PendingCalls:
    """The running tool calls of a rollout's paused episodes, in the order in which their turns ended.

    An instance is truthy while any episode is paused.
    """

    def __init__(self, grace: float | None) -> None:
        """Start with `grace` seconds to spend on waiting for calls. None waits for every call without a limit."""
        self._grace = grace
        self._futures: dict[SampleState, Future[Any]] = {}
        self._steps_since_join = 0  # only steps during which an episode was paused count
        self._start_time = monotonic()
        self._seconds_waited = 0.0
        self._has_grace_left = True

    def __bool__(self) -> bool:
        return bool(self._futures)

    @property
    def steps_to_join(self) -> int:
        """The number of decode steps that the batch may run before paused episodes are due to rejoin it."""
        if not self._futures:
            return MAX_PLANNED_STEPS
        return STEPS_BETWEEN_JOINS - self._steps_since_join

    def add(self, sample: SampleState, future: Future[Any]) -> None:
        """Register a paused episode, with the future of its tool calls."""
        self._futures[sample] = future

    def count_steps(self, steps: int) -> None:
        """Count decode steps towards the next `join`. They count only while an episode is paused."""
        if self._futures:
            self._steps_since_join += steps

    def join(self, is_idle: bool) -> list[SampleState]:
        """Wait for the tool calls within the grace time, then remove and return the episodes whose calls are done.

        Once a wait has timed out, later joins do not wait. If the engine `is_idle`, with nothing else to run, this
        always waits until at least one episode can be returned.
        """
        futures = self._futures.values()
        if is_idle:  # this wait delays no other work, so it does not use up the grace time
            wait(futures, return_when=FIRST_COMPLETED)

        if self._grace is None:
            wait(futures)
        elif self._has_grace_left:
            wait_start = monotonic()
            seconds_allowed = self._grace + _GRACE_FRACTION * (wait_start - self._start_time)
            unfinished = wait(futures, seconds_allowed - self._seconds_waited).not_done
            self._has_grace_left = not unfinished
            self._seconds_waited += monotonic() - wait_start

        resumable = [sample for sample, future in self._futures.items() if future.done()]
        for sample in resumable:
            del self._futures[sample]
        self._steps_since_join = 0
        return resumable
