"""The sizes of the models' last hidden states, found without loading their weights."""

from collections.abc import Callable

import torch

from opsd.config import Config
from opsd.models import PretrainedModel
from opsd.plugins import STUDENT, TEACHER, role_of
from opsd.types import Example


class HiddenSizes:
    """A lazy lookup of hidden sizes by role, so a teacher is opened only if an objective uses its hidden states."""

    def __init__(
        self, student: PretrainedModel, open_teacher: Callable[[str], PretrainedModel], config: Config
    ) -> None:
        self._student = student
        self._open_teacher = open_teacher
        self._config = config
        self._sizes: dict[str, int] = {}

    def look_up(self, example: Example, role: str) -> int:
        """Return the input size of a model's LM head. The role `TEACHER` stands for the example's primary teacher."""
        column = self._config.data.teacher_column
        if role == TEACHER and column:
            teacher_name = str(example.fields.get(column))
            if teacher_name in self._config.teachers:
                role = role_of(teacher_name)

        if role not in self._sizes:
            pretrained = self._student if role == STUDENT else self._open_teacher(role)
            # The config's `hidden_size` would be wrong for models that project their states before the head.
            head = pretrained.skeleton(torch.float32).get_output_embeddings()
            self._sizes[role] = head.weight.shape[1]
        return self._sizes[role]
