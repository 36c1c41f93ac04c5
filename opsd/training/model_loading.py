"""Loads a student and its teachers, sharing what they have in common."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opsd.config import Config, Dtype, TeacherSettings
from opsd.distributed import ALONE, SequenceGroup, universal
from opsd.errors import UserError
from opsd.models import (
    Backbone,
    FrozenTowers,
    Head,
    HostCache,
    PretrainedModel,
    add_lora,
    announce_paths,
    build_backbone,
    by_trial,
    enable_activation_checkpointing,
    freeze_parts,
    frozen_copy,
    weights_fingerprint,
)
from opsd.objectives import Student
from opsd.rollout import RolloutEngine, Vocabulary, build_rollout_engine
from opsd.teacher import EMA, Teacher


@dataclass(frozen=True)
class Models:
    student: Student
    rollout_engine: RolloutEngine
    vocabulary: Vocabulary
    exported: Any  # the transformers or PEFT model over the student's weights
    fingerprints: dict[str, str]  # of the models' initial weights, by setting
    stops_sooner: bool  # whether sampling also stops at ids that the student's own settings do not list
    width: int  # of the narrowest head
    teachers: dict[str, Teacher]  # by role, those that something reads
    teacher_engines: dict[str, RolloutEngine]
    emas: list[EMA]

    @property
    def backbones(self) -> list[Backbone]:
        """The student's, then the teachers'."""
        return [self.student.network, *(teacher.backbone for teacher in self.teachers.values())]

    def release_images(self) -> None:
        for backbone in self.backbones:
            backbone.release_images()


@dataclass(eq=False)
class _Weights:
    """One copy of a teacher's weights, which all teachers that differ only in what they read have in common."""

    role: str  # of the first of them
    device: torch.device
    model: Any = None
    head: Head | None = None  # on the student's device
    lock: threading.Lock = field(default_factory=threading.Lock)


def load_models(
    config: Config,
    student: PretrainedModel,
    teachers: Mapping[str, PretrainedModel],
    device: torch.device,
    teacher_devices: Mapping[str, torch.device],
    sequence_group: SequenceGroup = ALONE,
    saved: Collection[str] = (),
) -> Models:
    """`saved` names the files of the checkpoint that the run resumes from."""
    model = student.load_model(student_dtype(config, device), device)
    fingerprints = {"student.model": weights_fingerprint(model)}
    student, settings = by_trial(student, model), config.all_teachers
    targets, lora = freeze_parts(model, student.family, config.student, saved), config.student.lora
    weights, teachers = _shared_weights(teachers, teacher_devices, model.dtype, config), dict(teachers)

    # A frozen teacher is copied before the student gets its adapters, and an EMA teacher after, to get them too.
    for role, own in weights.items():
        if not settings[role].update_rate:
            own.model = own.model or _frozen_teacher(model, student, teachers[role], own.device, config)
            fingerprints[f"{role}.model"] = weights_fingerprint(own.model)
        # Teachers with the same weights take one path, the student's if they are its own, and so round alike.
        alike = student if teachers[role].same_weights(student) else teachers[own.role]
        if alike is teachers[role]:
            teachers[role] = by_trial(alike, own.model)
        elif alike.family.why_plain:
            teachers[role] = teachers[role].on_plain_path(alike.family.why_plain, alike.family.cache_branches)
    announce_paths([student, *teachers.values()], config.train)
    torch.manual_seed(config.seed)
    exported = add_lora(model, targets, lora) if lora else model
    for own in weights.values():
        own.model = own.model or frozen_copy(model, own.device)
    if config.train.activation_checkpointing:
        enable_activation_checkpointing(model)

    towers = FrozenTowers(model, student, config)
    learner = Student(build_backbone(student.family, model, towers.student, sequence_group))
    vocabulary = Vocabulary.of((student, model), *((teachers[role], own.model) for role, own in weights.items()))
    engine = build_rollout_engine(learner.network, learner.network.head, vocabulary, config)
    stops_sooner = set(vocabulary.stop_ids) != student.eos_ids(model)
    scorers, emas = {}, []
    for role, own in weights.items():
        rate, capacity = settings[role].update_rate, settings[role].prefix_cache_mb * 2**20
        tower = towers.of(own.model, teachers[role], follows_student=bool(rate))
        backbone = build_backbone(teachers[role].family, own.model, tower, sequence_group)
        if own.head is None:
            own_head = backbone.head.map(torch.Tensor.detach).cut(student.head_width)
            own.head = own_head.map(lambda each: each.to(device))
            if rate:
                stored_as = next(each for each in weights if _follow_alike(settings[each], settings[role]))
                emas.append(EMA(_twins(learner, model, own.model), settings[role], (own_head, own.head), stored_as))
        budget = config.train.token_budget if settings[role].context else None
        scorers[role] = Teacher(
            backbone, own.head, HostCache(capacity) if capacity and not rate else None, budget, own.lock
        )
    engines = {
        role: build_rollout_engine(each.backbone, each.head, vocabulary, config) for role, each in scorers.items()
    }
    width = min(len(head.weight) for head in (learner.network.head, *(each.head for each in scorers.values())))
    return Models(learner, engine, vocabulary, exported, fingerprints, stops_sooner, width, scorers, engines, emas)


def inference_engine(model: Any, pretrained: PretrainedModel, config: Config) -> RolloutEngine:
    """For a model that is only evaluated."""
    pretrained = by_trial(pretrained, model.requires_grad_(False))
    announce_paths([pretrained], config.train)
    backbone = build_backbone(pretrained.family, model, FrozenTowers(model, pretrained, config).student)
    return build_rollout_engine(backbone, backbone.head, Vocabulary.of((pretrained, model)), config)


def student_dtype(config: Config, device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return _resolve_dtype(config.student.dtype, torch.bfloat16 if has_bfloat16 else torch.float32)


def _shared_weights(
    teachers: Mapping[str, PretrainedModel], devices: Mapping[str, torch.device], dtype: torch.dtype, config: Config
) -> dict[str, _Weights]:
    """`dtype` is the student's."""
    distinct, weights = dict[object, _Weights](), {}
    for role, teacher in teachers.items():
        settings = config.all_teachers[role]
        own_dtype = _resolve_dtype(settings.dtype, dtype)
        if settings.update_rate and own_dtype != dtype:
            raise UserError(f"{role}.dtype: a {role}.model of {settings.model} has the student's dtype.")
        identity = teacher.name, teacher.revision, own_dtype, devices[role], settings.update_rate, settings.update_every
        weights[role] = distinct.setdefault(identity, _Weights(role, devices[role]))
    return weights


def _follow_alike(first: TeacherSettings, second: TeacherSettings) -> bool:
    """Such teachers have equal weights on any devices, so a checkpoint holds them once."""
    return (first.update_rate, first.update_every) == (second.update_rate, second.update_every)


def _frozen_teacher(
    model: Any, student: PretrainedModel, teacher: PretrainedModel, device: torch.device, config: Config
) -> Any:
    dtype = _resolve_dtype(config.all_teachers[teacher.role].dtype, model.dtype)
    if teacher.same_weights(student) and dtype == model.dtype:
        return frozen_copy(model, device)
    return teacher.load_model(dtype, device).requires_grad_(False)


def _twins(learner: Student, model: Any, copy: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each weight of `model` that trains, with the same in `copy`, by its name in a checkpoint."""
    copied = dict(zip(model.parameters(), copy.parameters(), strict=True))
    return {name: (weight, copied[weight]) for name, weight in universal.trained_weights(learner).items()}


def _resolve_dtype(setting: Dtype, automatic: torch.dtype) -> torch.dtype:
    return automatic if setting == "auto" else getattr(torch, setting)
