"""What an engine knows of a prompt and of a sample while it works on them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from opsd.types import Prefill, Prompt


@dataclass(eq=False)
class SampleState:
    seed: int
    ids: list[int] = field(default_factory=list)
    in_prompt: int = 0  # its first ids, which were read again with the prompt after it was preempted
    has_ended: bool = False

    @property
    def cached(self) -> int:
        """The ids in its own pages. The last one is still to be fed."""
        return len(self.ids) - self.in_prompt - 1


@dataclass(eq=False)
class Request:
    """A prompt, and the samples that follow it."""

    prompt: Prompt
    samples: list[SampleState]
    read: Callable[[], Prefill] | None = None  # a pass that it shares with others, until it has been taken
