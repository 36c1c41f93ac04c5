"""The token ids that may be sampled, and those that end a completion."""

from dataclasses import dataclass
from typing import Any

from opsd.alignment import Bridge
from opsd.models import PretrainedModel, end_of_turn_ids


@dataclass(frozen=True)
class Vocabulary:
    """The limits on which tokens a model may sample, and its stop tokens.

    Attributes:
        width: Only ids below this are sampled. Higher ones are beyond the tokenizer, or beyond an LM head.
        placeholder_ids: The ids that stand for media in a prompt, which are never sampled.
        stop_ids: The ids that end a completion.
    """

    width: int
    placeholder_ids: tuple[int, ...]
    stop_ids: tuple[int, ...]

    @classmethod
    def of(cls, pretrained: PretrainedModel, model: Any) -> "Vocabulary":
        """Return the vocabulary of a single model. `model` is its transformers module, with or without weights."""
        # A base model's EOS is often not the token with which its chat template ends a turn, so both are stop tokens.
        stop_ids = {*pretrained.eos_ids(model), *end_of_turn_ids(pretrained.family)}
        return cls(
            width=min(len(pretrained.tokenizer), pretrained.head_width),
            placeholder_ids=tuple(pretrained.family.placeholder_ids),
            stop_ids=tuple(sorted(stop_ids)),
        )

    def with_teacher(self, teacher: "Vocabulary", bridge: Bridge, takes_stop_ids: bool) -> "Vocabulary":
        """Return the student's vocabulary without the tokens that a teacher could not score.

        Args:
            teacher: The teacher's vocabulary. Its placeholders are suppressed, and so are ids beyond its width if the
                two models number their tokens alike.
            bridge: The mapping between the student's and the teacher's token ids.
            takes_stop_ids: Whether the teacher's stop tokens also end the student's completions.
        """
        teacher_stop_ids = teacher.stop_ids if takes_stop_ids else ()
        placeholder_ids = {*self.placeholder_ids, *bridge.to_student_ids(teacher.placeholder_ids)}
        stop_ids = {*self.stop_ids, *bridge.to_student_ids(teacher_stop_ids)}
        return Vocabulary(
            width=min(self.width, teacher.width) if bridge.shares_ids else self.width,
            placeholder_ids=tuple(sorted(placeholder_ids)),
            stop_ids=tuple(sorted(stop_ids)),
        )
