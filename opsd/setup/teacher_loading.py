"""Loading of a run's local teachers. Those that differ only in their prompts or adapters share their weights."""

import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from opsd.alignment import Bridge
from opsd.config import Config, TeacherSettings
from opsd.distributed import SequenceGroup, WeightStore, universal
from opsd.models import (
    FrozenTowers,
    Head,
    HostCache,
    PretrainedModel,
    attach_frozen,
    build_backbone,
    choose_path_by_trial,
    frozen_copy,
    load_into,
    stream_weights,
    streamed_units,
)
from opsd.objectives import Student
from opsd.teacher import EMA, Teacher, teacher_dtype, weight_sharing_key


@dataclass(frozen=True)
class LoadedModel:
    """A model with its weights loaded, and the store that keeps them."""

    pretrained: PretrainedModel
    model: Any  # the transformers model
    store: WeightStore
    fingerprint: str  # a digest of a sample of its weights

    def streaming(self) -> ExitStack:
        """Make each layer fetch its offloaded or sharded weights for its forward pass, until the result is closed."""
        return stream_weights(streamed_units(self.pretrained.family, self.model), self.store)


@dataclass(eq=False)
class _SharedWeights:
    """One copy of weights, which one or more teachers use. `loaded` and `head` are filled in as loading proceeds."""

    role: str  # of the first teacher that has them
    store: WeightStore
    dtype: torch.dtype
    loaded: LoadedModel | None = None
    head: Head | None = None  # on the student's device
    lock: threading.Lock = field(default_factory=threading.Lock)


class TeacherLoader:
    """A loader of the local teachers, in three stages that surround the setup of the student.

    The constructor loads the frozen teachers, before the student gets its adapters. `copy_student` makes the live and
    EMA teachers afterwards, so that they get those adapters too. `build` then wraps each in a `Teacher`.
    """

    def __init__(
        self,
        config: Config,
        student: LoadedModel,
        teachers: Mapping[str, PretrainedModel],
        stores: Mapping[str, WeightStore],
    ) -> None:
        """Load the frozen teachers."""
        self._config = config
        self._settings = config.all_teachers
        self._student = student
        self._weights = _shared_weights(teachers, stores, student.model.dtype, config)
        self._bases = [student]  # every model that has been loaded from its files
        self.pretrained: dict[str, PretrainedModel] = {}  # by role, with its path (packed or plain) chosen
        self.fingerprints: dict[str, str] = {}  # of the frozen ones, by setting
        for role, weights in self._weights.items():
            if not self._settings[role].update_rate:
                weights.loaded = weights.loaded or self._load_frozen_base(teachers[role], weights)
                self.fingerprints[f"{role}.model"] = weights.loaded.fingerprint
            self.pretrained[role] = self._choose_path(teachers[role], weights)
        # Adapters come last, so that every copy above was of a bare base.
        for weights in dict.fromkeys(self._weights.values()):
            if weights.loaded:
                attach_frozen(weights.loaded.model, teachers[weights.role])

    @property
    def loaded(self) -> list[tuple[PretrainedModel, Any]]:
        """Each teacher with its transformers model, which is None for a live or EMA one before `copy_student`."""
        teachers = []
        for role, weights in self._weights.items():
            model = weights.loaded.model if weights.loaded else None
            teachers.append((self.pretrained[role], model))
        return teachers

    def copy_student(self) -> None:
        """Give each teacher that follows the student (live or EMA) a frozen copy of the student's current weights."""
        for weights in self._weights.values():
            if weights.loaded is None:
                weights.loaded = _frozen_copy_in(self._student, weights.store)

    def build(
        self, learner: Student, towers: FrozenTowers, sequence_group: SequenceGroup, bridges: Mapping[str, Bridge]
    ) -> tuple[dict[str, Teacher], list[EMA]]:
        """Return a `Teacher` for each role, and an `EMA` for each copy of weights that follows the student."""
        teachers = {}
        emas = []
        for role, weights in self._weights.items():
            assert weights.loaded
            settings = self._settings[role]
            pretrained = self.pretrained[role]
            model = weights.loaded.model
            if weights.head is None:  # this is the first teacher with these weights
                weights.loaded.streaming()  # never closed, since a teacher streams for the whole run
            tower = towers.of(model, pretrained, follows_student=bool(settings.update_rate))
            backbone = build_backbone(pretrained.family, model, tower, sequence_group)

            if weights.head is None:
                head = backbone.head.map(torch.Tensor.detach)
                if bridges[role].shares_ids:
                    head = head.truncate(self._student.pretrained.head_width)
                # The loss applies the teacher's head on the student's device.
                weights.head = head.map(lambda tensor: tensor.to(self._student.store.device))
                if settings.update_rate:
                    emas.append(self._build_ema(learner, settings, weights, head))

            cache_bytes = 0 if settings.update_rate else settings.prefix_cache_mb * 2**20
            prefix_cache = HostCache(cache_bytes) if cache_bytes else None
            token_budget = self._config.train.token_budget if settings.context else None
            teachers[role] = Teacher(backbone, weights.head, prefix_cache, token_budget, weights.lock, bridges[role])
        return teachers, emas

    def _build_ema(self, learner: Student, settings: TeacherSettings, weights: _SharedWeights, head: Head) -> EMA:
        """Build the `EMA` that moves a teacher's `weights` towards the student's.

        `head` is the teacher's LM head on its own device, and `weights.head` its copy on the student's.
        """
        assert weights.loaded and weights.head is not None
        # Teachers that are updated alike have equal weights, so a checkpoint keeps them only under the first role.
        checkpoint_role = next(role for role in self._weights if _have_same_update_rule(self._settings[role], settings))
        weight_pairs = _pair_trained_weights(learner, self._student.model, weights.loaded.model)
        heads = (head, weights.head)
        return EMA(weight_pairs, settings, heads, checkpoint_role, weights.store, self._student.store.whole)

    def _load_frozen_base(self, teacher: PretrainedModel, weights: _SharedWeights) -> LoadedModel:
        """Load a teacher without its adapter. If another model has the same base, the two share its memory."""
        for base in self._bases:
            if base.pretrained.base_identity == teacher.base_identity and base.model.dtype == weights.dtype:
                return _frozen_copy_in(base, weights.store)
        model, fingerprint = load_into(weights.store, teacher, weights.dtype)
        self._bases.append(LoadedModel(teacher, model.requires_grad_(False), weights.store, fingerprint))
        return self._bases[-1]

    def _choose_path(self, teacher: PretrainedModel, weights: _SharedWeights) -> PretrainedModel:
        """Return `teacher` on the path that it should take: the packed one, or the plain transformers forward.

        A teacher takes the path of the student, or of an earlier teacher, if it has the same weights, so that the two
        round alike. Otherwise a trial on its own weights decides.
        """
        student = self._student.pretrained
        has_student_base = teacher.base_identity == student.base_identity
        precedent = student if has_student_base else self.pretrained.get(weights.role)
        if precedent is None:
            assert weights.loaded
            with weights.loaded.streaming():
                return choose_path_by_trial(teacher, weights.loaded.model)
        family = precedent.family
        if family.capabilities.packs_samples:
            return teacher
        return teacher.on_plain_path(family.why_plain, family.cache_branches, family.cache_resumes)


def _frozen_copy_in(original: LoadedModel, store: WeightStore) -> LoadedModel:
    """Return a frozen copy of a loaded model, whose weights `store` keeps."""
    model = frozen_copy(original.model, original.pretrained.family, original.store, store)
    return LoadedModel(original.pretrained, model, store, original.fingerprint)


def _shared_weights(
    teachers: Mapping[str, PretrainedModel],
    stores: Mapping[str, WeightStore],
    student_dtype: torch.dtype,
    config: Config,
) -> dict[str, _SharedWeights]:
    """Map each teacher's role to its weights, which are not loaded yet.

    Teachers with the same model, dtype, update rule and placement get one object, so that they load once.
    """
    by_identity: dict[object, _SharedWeights] = {}
    by_role = {}
    for role, teacher in teachers.items():
        settings = config.all_teachers[role]
        dtype = teacher_dtype(role, settings, student_dtype)
        identity = (weight_sharing_key(teacher, settings, dtype), stores[role])
        by_role[role] = by_identity.setdefault(identity, _SharedWeights(role, stores[role], dtype))
    return by_role


def _have_same_update_rule(first: TeacherSettings, second: TeacherSettings) -> bool:
    """Return whether two teachers move towards the student at the same rate, and equally often."""
    return (first.update_rate, first.update_every) == (second.update_rate, second.update_every)


def _pair_trained_weights(learner: Student, model: Any, copy: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Pair each trained weight of the student's `model` with the same weight of `copy`, by its name in a checkpoint."""
    copy_of = dict(zip(model.parameters(), copy.parameters(), strict=True))
    return {name: (weight, copy_of[weight]) for name, weight in universal.trained_weights(learner).items()}
