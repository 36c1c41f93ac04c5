"""What the planner knows of a run's models and rows. None of it depends on a setting that the planner may change."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch

from opsd.alignment import shares_ids
from opsd.config import Config, RolloutSettings
from opsd.errors import blame
from opsd.models import PretrainedModel, encode
from opsd.planning.profile import Profile
from opsd.plugins import STUDENT
from opsd.preprocessing import Inputs, Split
from opsd.teacher import teacher_dtype, weight_sharing_key
from opsd.types import Prompt

# The tokens allowed for a demonstration, a row's own reply that is trained on, since its length is not measured.
_DEMONSTRATION_TOKENS = 1024


@dataclass(frozen=True)
class PromptLengths:
    """Statistics of the prompts' lengths, in tokens.

    A micro-batch's budget counts each row's longest prompt of any model, which is often a teacher's.

    Attributes:
        mean_student: The mean length of the student's prompts.
        mean_teacher: The mean length of the teachers' prompts.
        shortest: The shortest of the lengths that the budget counts.
        shortest_student: The length of the student's shortest prompt.
        max_student_fraction: The largest fraction of a group's counted tokens that the student runs on.
        max_prefill_fraction: The largest fraction of a group's counted tokens that is the student's prompt.
    """

    mean_student: float
    mean_teacher: float
    shortest: int
    shortest_student: int
    max_student_fraction: float
    max_prefill_fraction: float

    @classmethod
    def of(cls, rows: Split, completion_tokens: int, group_tokens: int) -> Self:
        """Summarise the prompt lengths of some rows.

        `completion_tokens` is the most that one row's samples have together. `group_tokens` adds its demonstration.
        """
        student_lengths = rows.entries["student_length"].astype(np.int64)
        teacher_lengths = rows.entries["teacher_length"].astype(np.int64)
        counted_lengths = np.maximum(student_lengths, teacher_lengths)
        student_fractions = (student_lengths + group_tokens) / (counted_lengths + group_tokens)
        prefill_fractions = student_lengths / (counted_lengths + completion_tokens)
        return cls(
            mean_student=float(student_lengths.mean()),
            mean_teacher=float(teacher_lengths.mean()),
            shortest=int(counted_lengths.min()),
            shortest_student=int(student_lengths.min()),
            max_student_fraction=float(student_fractions.max()),
            max_prefill_fraction=float(prefill_fractions.max()),
        )


@dataclass(frozen=True)
class Workload:
    """The profiles of a run's models, and the sizes of its data. A group is one row's prompt with all of its samples.

    Attributes:
        student: The student's profile.
        teachers: Each teacher's profile, by role.
        student_copies: The teachers that begin as the student or as its base model, and share its frozen weights.
        identities: By role, a key that is equal for teachers which share all weights if they are placed alike.
        bases: The same key, but for the base model without its adapter.
        teachers_with_other_ids: The teachers whose logits the loss must map to the student's token ids.
        lengths: Statistics of the prompts' lengths.
        completion_tokens: The most tokens that one group's samples have together.
        group_tokens: The same, plus an allowance for the row's demonstration if that is trained on.
        prompts_per_group: The most distinct prompts that one row's samples have.
        train_rows: The number of training rows.
        held_out_rows: The number of rows to evaluate on.
        held_out_prompt_lengths: The lengths of the student's and the teachers' longest held-out prompt.
        scoring_teachers: The teachers from which the held-out divergence is measured.
        step_teachers: The teachers that a training step may use. The others are only for evaluations.
        retained_rows: The number of prompts in `eval.retain`.
        retained_prompt_length: The length of the longest prompt in `eval.retain`.
        reference_role: The role of the initial student, which answers the prompts of `eval.retain`. None without any.
        teacher_is_student: Whether the teacher is the student itself, and gets the same prompt.
        trains: False for a job that only evaluates.
        objective_weights: The number of parameters that train in the objectives' modules.
    """

    student: Profile
    teachers: Mapping[str, Profile]
    student_copies: frozenset[str]
    identities: Mapping[str, object]
    bases: Mapping[str, object]
    teachers_with_other_ids: Collection[str]
    lengths: PromptLengths
    completion_tokens: int
    group_tokens: int
    prompts_per_group: int
    train_rows: int
    held_out_rows: int
    held_out_prompt_lengths: tuple[int, int]
    scoring_teachers: Collection[str]
    step_teachers: Collection[str]
    retained_rows: int
    retained_prompt_length: int
    reference_role: str | None
    teacher_is_student: bool
    trains: bool
    objective_weights: int = 0

    @classmethod
    def of(cls, inputs: Inputs, config: Config, dtype: torch.dtype, trains: bool = True) -> Self:
        """Profile a run's models on the meta device, and measure its rows. No weights are loaded.

        Args:
            inputs: The run's opened models and data.
            config: The run's settings.
            dtype: The student's dtype.
            trains: False for a job that only evaluates.
        """
        rollout = config.rollout
        train = inputs.data.train
        held_out = inputs.data.held_out
        retained = inputs.data.retained
        retained_prompts = retained.prompts if retained else None
        splits = [split for split in (train, held_out, retained_prompts) if split]

        def profile(role: str, model: PretrainedModel, model_dtype: torch.dtype, is_student: bool) -> Profile:
            prompt = _encode_longest_prompt(splits, role, model)
            student_settings = config.student if is_student else None
            return Profile(model, model_dtype, prompt, rollout.max_new_tokens, student_settings, rollout.has_episodes)

        student = profile(STUDENT, inputs.student, dtype, is_student=True)
        teachers: dict[str, Profile] = {}
        bases: dict[str, object] = {}
        student_copies: set[str] = set()
        identities: dict[str, object] = {}
        for role, model in inputs.teachers.items():
            settings = config.all_teachers[role]
            model_dtype = teacher_dtype(role, settings, dtype)
            is_student = model.same_weights(inputs.student) and model_dtype == dtype
            bases[role] = (model.base_identity, model_dtype)
            if is_student or (student.has_adapter and bases[role] == (inputs.student.base_identity, dtype)):
                student_copies.add(role)
            teachers[role] = profile(role, model, model_dtype, is_student)
            identities[role] = weight_sharing_key(model, settings, model_dtype)

        completion_tokens = rollout.samples_per_prompt * rollout.max_new_tokens
        group_tokens = completion_tokens
        if inputs.method.needs_demonstrations:
            group_tokens += _DEMONSTRATION_TOKENS
        with_other_ids = [role for role, model in inputs.teachers.items() if not shares_ids(inputs.student, model)]
        return cls(
            student=student,
            teachers=teachers,
            student_copies=frozenset(student_copies),
            identities=identities,
            bases=bases,
            teachers_with_other_ids=with_other_ids,
            lengths=PromptLengths.of(splits[0], completion_tokens, group_tokens),
            completion_tokens=completion_tokens,
            group_tokens=group_tokens,
            prompts_per_group=max_prompts_per_row(rollout),
            train_rows=len(train),
            held_out_rows=len(held_out),
            held_out_prompt_lengths=(_max_length(held_out, "student_length"), _max_length(held_out, "teacher_length")),
            scoring_teachers=inputs.data.scoring_teachers,
            step_teachers=[role for role in teachers if role not in inputs.evaluation_only],
            retained_rows=len(retained.prompts) if retained else 0,
            retained_prompt_length=_max_length(retained.prompts, "student_length") if retained else 0,
            reference_role=retained.initial.role if retained else None,
            teacher_is_student=inputs.data.teacher_is_student,
            trains=trains,
            objective_weights=sum(parameter.numel() for parameter in inputs.method.modules.parameters),
        )

    def reuses_prefill(self, config: Config) -> bool:
        """Return whether training reuses the activations of sampling's prefill under this config."""
        keeps_prefill = self.student.family.capabilities.keeps_prefill
        return config.reuses_prefill(student_keeps_prefill=keeps_prefill, teacher_is_student=self.teacher_is_student)

    @property
    def longest_prompt(self) -> int:
        """The length of the longest prompt of any model, which is what a micro-batch's token budget counts."""
        return max(len(model.prompt) for model in (self.student, *self.teachers.values()))

    @property
    def has_demonstrations(self) -> bool:
        """Whether the rows' own replies are trained on. Their lengths are not known."""
        return self.group_tokens > self.completion_tokens

    @property
    def longest_group(self) -> int:
        """The most tokens that the planner must allow for one example: its prompts, samples and any demonstration."""
        return self.prompts_per_group * self.longest_prompt + self.group_tokens


def max_prompts_per_row(settings: RolloutSettings) -> int:
    """Return the most distinct prompts that one row's samples can have.

    That is 1, unless there is an environment, whose `reset` may add something different to each episode's prompt.
    """
    return settings.samples_per_prompt if settings.environment else 1


def _encode_longest_prompt(splits: Sequence[Split], role: str, model: PretrainedModel) -> Prompt:
    """Encode, for `model`, the longest prompt of its `role` in the first of the splits that has any.

    A role without prompts, such as the reference model of `eval.retain`, gets the student's.
    """
    candidates = ((split.longest_for(view_role), view_role) for view_role, split in product((role, STUDENT), splits))
    example, view_role = next((example, view_role) for example, view_role in candidates if example)
    with blame(example.origin):
        return encode(model.family, example.views[view_role])


def _max_length(rows: Split, column: str) -> int:
    """Return the largest value in a column of prompt lengths, or 0 if there are no rows."""
    return int(rows.entries[column].max(initial=0))
