"""What an engine knows of an episode. It samples the turns, and the episode decides what lies between them."""

from concurrent.futures import Future
from typing import Any, Protocol

from opsd.types import Prompt, Trajectory, Transcript


class Episode(Protocol):
    """A turn is a completion of all that came before it, with a seed and a cap of its own.

    An engine samples a turn, calls `end_turn`, and once its future is done calls `observe`. It repeats that until there
    is no observation. All of those calls come from the engine's own thread.
    """

    @property
    def prompt(self) -> Prompt:
        """Episodes that begin alike have the same object."""

    @property
    def transcript(self) -> Transcript:
        """The turns and observations so far."""

    @property
    def turn_seed(self) -> int: ...

    @property
    def turn_cap(self) -> int:
        """The most tokens that the next turn may take, and at least one."""

    def end_turn(self, turn: Trajectory) -> Future[Any]:
        """Record a turn, and start its tools or its environment. Return at once, with a future that never raises."""

    def observe(self) -> Prompt | None:
        """Return what the model reads after that turn and before its next, or None if the episode has ended."""
