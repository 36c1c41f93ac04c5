"""Loads a run's teachers. Those that differ only in what they read have one copy of their weights."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opsd.config import Config, TeacherSettings
from opsd.distributed import SequenceGroup, universal
from opsd.errors import UserError
from opsd.models import (
    FrozenTowers,
    Head,
    HostCache,
    PretrainedModel,
    build_backbone,
    by_trial,
    frozen_copy,
    weights_fingerprint,
)
from opsd.objectives import Student
from opsd.teacher import EMA, Teacher


@dataclass(eq=False)
class _Weights:
    role: str  # of the first teacher that has them
    device: torch.device
    dtype: torch.dtype
    model: Any = None
    head: Head | None = None  # on the student's device
    lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.model)


class TeacherLoader:
    """A frozen teacher is copied before the student gets its adapters, and an EMA teacher after, to get them too."""

    def __init__(
        self,
        config: Config,
        student: PretrainedModel,
        model: Any,
        teachers: Mapping[str, PretrainedModel],
        devices: Mapping[str, torch.device],
    ) -> None:
        """Loads the frozen ones. `model` is the student's."""
        self._config, self._settings, self._student, self._model = config, config.all_teachers, student, model
        self._weights = _shared_weights(teachers, devices, model.dtype, config)
        self.pretrained: dict[str, PretrainedModel] = {}  # by role, each on the path that it takes
        self.fingerprints: dict[str, str] = {}  # of the frozen ones, by setting
        for role, own in self._weights.items():
            if not self._settings[role].update_rate:
                own.model = own.model or self._frozen(teachers[role], own)
                self.fingerprints[f"{role}.model"] = own.fingerprint
            self.pretrained[role] = self._on_its_path(teachers[role], own)

    @property
    def loaded(self) -> list[tuple[PretrainedModel, Any]]:
        return [(self.pretrained[role], own.model) for role, own in self._weights.items()]

    def copy_student(self) -> None:
        """For the teachers that follow it."""
        for own in self._weights.values():
            own.model = own.model or frozen_copy(self._model, own.device)

    def build(
        self, learner: Student, device: torch.device, towers: FrozenTowers, sequence_group: SequenceGroup
    ) -> tuple[dict[str, Teacher], list[EMA]]:
        """`device` is the student's, where the loss reads the teachers' heads."""
        teachers, emas = {}, []
        for role, own in self._weights.items():
            settings, pretrained = self._settings[role], self.pretrained[role]
            tower = towers.of(own.model, pretrained, follows_student=bool(settings.update_rate))
            backbone = build_backbone(pretrained.family, own.model, tower, sequence_group)
            if own.head is None:
                head = backbone.head.map(torch.Tensor.detach).cut(self._student.head_width)
                own.head = head.map(lambda each: each.to(device))
                if settings.update_rate:
                    stored_as = next(each for each in self._weights if _follow_alike(self._settings[each], settings))
                    emas.append(EMA(_twins(learner, self._model, own.model), settings, (head, own.head), stored_as))
            capacity = 0 if settings.update_rate else settings.prefix_cache_mb * 2**20
            budget = self._config.train.token_budget if settings.context else None
            teachers[role] = Teacher(backbone, own.head, HostCache(capacity) if capacity else None, budget, own.lock)
        return teachers, emas

    def _frozen(self, teacher: PretrainedModel, own: _Weights) -> Any:
        if teacher.same_weights(self._student) and own.dtype == self._model.dtype:
            return frozen_copy(self._model, own.device)
        return teacher.load_model(own.dtype, own.device).requires_grad_(False)

    def _on_its_path(self, teacher: PretrainedModel, own: _Weights) -> PretrainedModel:
        """Teachers with the same weights take one path, the student's if they are its own, and so round alike."""
        alike = self._student if teacher.same_weights(self._student) else self.pretrained.get(own.role)
        if alike is None:
            return by_trial(teacher, own.model)
        family = alike.family
        return teacher.on_plain_path(family.why_plain, family.cache_branches) if family.why_plain else teacher


def _shared_weights(
    teachers: Mapping[str, PretrainedModel], devices: Mapping[str, torch.device], dtype: torch.dtype, config: Config
) -> dict[str, _Weights]:
    """`dtype` is the student's."""
    distinct, weights = dict[object, _Weights](), {}
    for role, teacher in teachers.items():
        settings = config.all_teachers[role]
        own_dtype = dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
        if settings.update_rate and own_dtype != dtype:
            raise UserError(f"{role}.dtype: a {role}.model of {settings.model} has the student's dtype.")
        identity = teacher.name, teacher.revision, own_dtype, devices[role], settings.update_rate, settings.update_every
        weights[role] = distinct.setdefault(identity, _Weights(role, devices[role], own_dtype))
    return weights


def _follow_alike(first: TeacherSettings, second: TeacherSettings) -> bool:
    """Such teachers have equal weights on any devices, so a checkpoint holds them once."""
    return (first.update_rate, first.update_every) == (second.update_rate, second.update_every)


def _twins(learner: Student, model: Any, copy: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each weight of `model` that trains, with the same in `copy`, by its name in a checkpoint."""
    copied = dict(zip(model.parameters(), copy.parameters(), strict=True))
    return {name: (weight, copied[weight]) for name, weight in universal.trained_weights(learner).items()}
