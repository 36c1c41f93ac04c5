"""Decides when paused episodes rejoin the batch.

In bfloat16, rounding depends on who shares a batch or a pass. If each episode rejoined as soon as its tool answered,
the samples would depend on the timing of threads, and no run could be repeated. So episodes rejoin at steps that the
tokens alone decide, and the engine waits there for their calls. Where that waiting adds up, it stops for the rest of
the rollout, and only the episodes that have been answered rejoin.
"""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic
from typing import Any

from opsd.rollout.native.scheduler import MOST_STEPS_PLANNED
from opsd.rollout.requests import SampleState

# A pass costs as much as several steps, however few its tokens, so observations are collected for this many.
STEPS_BETWEEN_JOINS = 16
# In all, calls may hold up a rollout's other work for so many seconds, and for this share of its time so far.
GRACE_SECONDS = 0.5
_GRACE_SHARE = 0.1


class PendingCalls:
    """The futures of a rollout's paused episodes, in the order in which their turns ended."""

    def __init__(self, grace: float | None) -> None:
        """A `grace` of None waits for every call, however long it takes."""
        self._grace = grace
        self._futures: dict[SampleState, Future[Any]] = {}
        self._steps = 0  # since the last join, or since the first episode paused after it
        self._began = monotonic()
        self._waited = 0.0
        self._is_patient = True

    def __bool__(self) -> bool:
        return bool(self._futures)

    @property
    def steps_to_join(self) -> int:
        """How many steps the batch may take before `join` is due."""
        return STEPS_BETWEEN_JOINS - self._steps if self._futures else MOST_STEPS_PLANNED

    def add(self, sample: SampleState, future: Future[Any]) -> None:
        self._futures[sample] = future

    def count(self, steps: int) -> None:
        """Note that the batch has taken so many steps."""
        if self._futures:
            self._steps += steps

    def join(self, is_idle: bool) -> list[SampleState]:
        """Return the episodes that rejoin now. If the engine has nothing else to do, there is at least one."""
        futures = self._futures.values()
        if is_idle:  # this holds up nothing, so it is not counted
            wait(futures, return_when=FIRST_COMPLETED)
        if self._grace is None:
            wait(futures)
        elif self._is_patient:
            start = monotonic()
            seconds_left = self._grace + _GRACE_SHARE * (start - self._began) - self._waited
            self._is_patient = not wait(futures, seconds_left).not_done
            self._waited += monotonic() - start

        answered = [sample for sample, future in self._futures.items() if future.done()]
        for sample in answered:
            del self._futures[sample]
        self._steps = 0
        return answered
