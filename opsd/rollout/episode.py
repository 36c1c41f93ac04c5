"""The interface through which a rollout engine drives a multi-turn episode."""

from concurrent.futures import Future
from typing import Any, Protocol

from opsd.types import Prompt, Trajectory, Transcript


class Episode(Protocol):
    """A multi-turn interaction. The engine samples the turns, and the episode supplies the observations between them.

    A turn is a completion of everything before it, with a seed and a token limit of its own. An engine samples a turn,
    calls `end_turn`, and calls `observe` once the returned future is done. It repeats this until there is no
    observation. All of these calls come from the engine's thread.
    """

    @property
    def prompt(self) -> Prompt:
        """The prompt of the first turn. Episodes that start from the same prompt return the same object."""

    @property
    def transcript(self) -> Transcript:
        """The turns and observations that have followed the prompt so far."""

    @property
    def turn_seed(self) -> int:
        """The seed from which the next turn is sampled."""

    @property
    def turn_cap(self) -> int:
        """The maximum number of tokens in the next turn, which is at least 1."""

    def end_turn(self, turn: Trajectory) -> Future[Any]:
        """Record a sampled turn, and start its tool calls or its environment step in the background.

        Returns at once, with a future that is done when `observe` may be called. The future never raises.
        """

    def observe(self) -> Prompt | None:
        """Return the observation that follows the last turn, or None if the episode has ended."""
