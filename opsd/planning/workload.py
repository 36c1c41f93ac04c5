"""What a plan knows of a run's models and rows. No setting that it may suggest changing alters any of this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from opsd.config import Config
from opsd.errors import blame
from opsd.models import PretrainedModel, encode
from opsd.planning.profile import Profile
from opsd.plugins import STUDENT
from opsd.preprocessing import Inputs
from opsd.teacher import teacher_dtype, weights_identity


@dataclass(frozen=True)
class Workload:
    student: Profile
    teachers: Mapping[str, Profile]  # by role
    copies: frozenset[str]  # the teachers that start as a copy of the student, and share what does not train
    identities: Mapping[str, object]  # equal for teachers that have one copy of their weights, if placed alike
    mean_prompts: tuple[float, float]  # the student's and the teachers', in tokens
    completion_tokens: int  # the most that one prompt's samples have together
    rows: int
    held_out_rows: int
    held_out_prompts: tuple[int, int]  # the longest
    teacher_is_student: bool

    @classmethod
    def of(cls, inputs: Inputs, config: Config, dtype: torch.dtype) -> Self:
        train, held_out, columns = inputs.data.train, inputs.data.held_out, ("student_length", "teacher_length")

        def profile(role: str, side: PretrainedModel, own_dtype: torch.dtype, is_copy: bool) -> Profile:
            example = train.longest_for(role) or held_out.longest_for(role)
            assert example, "a teacher that reads no row is not opened"
            with blame(example.origin):
                prompt = encode(side.family, example.views[role])
            return Profile(side, own_dtype, prompt, config.rollout.max_new_tokens, config.student if is_copy else None)

        teachers, copies, identities = {}, set(), dict[str, object]()
        for role, side in inputs.teachers.items():
            settings = config.all_teachers[role]
            own_dtype = teacher_dtype(role, settings, dtype)
            if side.same_weights(inputs.student) and own_dtype == dtype:
                copies.add(role)
            teachers[role] = profile(role, side, own_dtype, role in copies)
            identities[role] = weights_identity(side, settings, own_dtype)
        means, longest = (
            [float(train.entries[each].mean()) for each in columns],
            [int(held_out.entries[each].max(initial=0)) for each in columns],
        )
        return cls(
            student=profile(STUDENT, inputs.student, dtype, True),
            teachers=teachers,
            copies=frozenset(copies),
            identities=identities,
            mean_prompts=(means[0], means[1]),
            completion_tokens=config.rollout.samples_per_prompt * config.rollout.max_new_tokens,
            rows=len(train),
            held_out_rows=len(held_out),
            held_out_prompts=(longest[0], longest[1]),
            teacher_is_student=inputs.data.teacher_is_student,
        )

    def reuses_prefill(self, config: Config) -> bool:
        keeps_prefill = self.student.family.capabilities.keeps_prefill
        return config.reuses_prefill(student_keeps_prefill=keeps_prefill, teacher_is_student=self.teacher_is_student)

    @property
    def longest_prompt(self) -> int:
        """Of any model, which is what the token budget counts."""
        return max(len(each.prompt) for each in (self.student, *self.teachers.values()))

    @property
    def longest_group(self) -> int:
        return self.longest_prompt + self.completion_tokens
