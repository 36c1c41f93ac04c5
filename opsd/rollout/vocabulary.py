"""Which ids may be sampled, and which of them end a completion."""

from dataclasses import dataclass
from typing import Any

from opsd.models import PretrainedModel, end_of_turn_ids


@dataclass(frozen=True)
class Vocabulary:
    width: int  # ids from here up are past the tokenizer or one of the heads
    placeholder_ids: tuple[int, ...]
    stop_ids: tuple[int, ...]

    @classmethod
    def of(cls, *sides: tuple[PretrainedModel, Any]) -> "Vocabulary":
        """Each side comes with its loaded model. A reply ends where any of them would end it."""
        # A base model's EOS is often not the token with which its chat template ends a turn.
        stop_ids = {each for side, model in sides for each in (*side.eos_ids(model), *end_of_turn_ids(side.family))}
        return cls(
            width=min(min(len(side.tokenizer), side.head_width) for side, _ in sides),
            placeholder_ids=tuple({each for side, _ in sides for each in side.family.placeholder_ids}),
            stop_ids=tuple(sorted(stop_ids)),
        )
