"""The `Bridge`, which converts the student's token ids to one teacher's. `pairing.py` builds it."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from opsd.alignment.retokenizing import Retokenizer
from opsd.alignment.spellings import STOP
from opsd.alignment.token_map import TokenMap
from opsd.types import Alignment, Completion


@dataclass(frozen=True, eq=False)
class Renumbering:
    """The id table for a teacher that has the same tokens as the student, but under other ids."""

    teacher_ids: list[int]  # the teacher's id for each of the student's, up to the size of the narrower LM head
    columns: Tensor  # the same table on the loss's device, to put the teacher's logits in the student's order

    def student_ids(self, teacher_ids: Collection[int]) -> Completion:
        """Return the student's ids for a set of the teacher's ids, in ascending order, dropping any that it lacks."""
        id_set = set(teacher_ids)
        return tuple(student_id for student_id, teacher_id in enumerate(self.teacher_ids) if teacher_id in id_set)


@dataclass(frozen=True, eq=False)
class Translation:
    """The byte-level mapping for a teacher that has another vocabulary than the student."""

    retokenizer: Retokenizer  # converts a sample to the teacher's tokens
    token_map: TokenMap  # converts the teacher's distributions to the student's vocabulary

    @property
    def teacher_stop_ids(self) -> tuple[int, ...]:
        """The teacher's ids that end a reply."""
        spellings = self.retokenizer.teacher.by_id
        return tuple(token_id for token_id, spelling in enumerate(spellings) if spelling == STOP)


@dataclass(frozen=True, eq=False)
class Bridge:
    """The relation between the student's token ids and one teacher's.

    At most one of `renumbering` and `translation` is set. With neither, the two models have the same ids.

    Attributes:
        stop_class: The student's ids that the loss counts as one stop token. It is set if the two models stop with
            different ids, so that the student is not punished for stopping in its own way.
        renumbering: Set if the teacher has the student's tokens under other ids.
        translation: Set if the teacher has another vocabulary.
    """

    stop_class: tuple[int, ...] = ()
    renumbering: Renumbering | None = None
    translation: Translation | None = None

    @property
    def shares_ids(self) -> bool:
        """Whether the teacher has the same token ids as the student."""
        return not (self.renumbering or self.translation)

    @property
    def is_direct(self) -> bool:
        """Whether the teacher's logits are the loss's target as they are, so that it needs no logits of the student."""
        return self.shares_ids and not self.stop_class

    def to_teacher_ids(self, student_ids: Completion) -> tuple[Completion, Alignment | None]:
        """Convert one turn from the student's ids to the teacher's.

        Returns:
            The teacher's ids, and their alignment with the student's, which is None if they match one to one.
        """
        if self.translation:
            alignment = self.translation.retokenizer.align(student_ids)
            return tuple(alignment.teacher_ids.tolist()), alignment
        if self.renumbering:
            return tuple(map(self.renumbering.teacher_ids.__getitem__, student_ids)), None
        return student_ids, None

    def width(self, student_width: int, teacher_width: int) -> int:
        """Return how many of the student's logits have a target under this teacher, given both LM heads' sizes."""
        return student_width if self.translation else min(student_width, teacher_width)

    def to_student_ids(self, teacher_ids: Completion) -> Completion:
        """Convert a set of the teacher's ids to the student's. With another vocabulary, the result is empty."""
        if self.translation:
            return ()
        if self.renumbering:
            return self.renumbering.student_ids(teacher_ids)
        return teacher_ids


SAME_IDS = Bridge()  # for a teacher with the student's ids and stop tokens
