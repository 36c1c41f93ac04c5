"""Loads a student and its teacher, sharing what the two have in common."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from opsd.config import Config, Dtype
from opsd.distributed import ALONE, SequenceGroup, universal
from opsd.errors import UserError
from opsd.models import (
    Backbone,
    HostCache,
    PretrainedModel,
    add_lora,
    announce_paths,
    build_backbone,
    by_trial,
    cached_tower,
    enable_activation_checkpointing,
    freeze_parts,
    frozen_copy,
    frozen_towers,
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
    teacher: Teacher | None = None  # None where no objective reads one
    teacher_rollout_engine: RolloutEngine | None = None

    @property
    def backbones(self) -> list[Backbone]:
        """The student's, then the teacher's if there is one."""
        return [self.student.network, *([self.teacher.backbone] if self.teacher else [])]

    def release_images(self) -> None:
        for backbone in self.backbones:
            backbone.release_images()


def load_models(
    config: Config,
    student: PretrainedModel,
    teacher: PretrainedModel,
    device: torch.device,
    teacher_device: torch.device,
    sequence_group: SequenceGroup = ALONE,
    saved: Collection[str] = (),
) -> Models:
    """`saved` names the files of the checkpoint that the run resumes from."""
    model = student.load_model(student_dtype(config, device), device)
    fingerprints = {"student.model": weights_fingerprint(model)}
    student = by_trial(student, model)
    targets, lora = freeze_parts(model, student.family, config.student, saved), config.student.lora

    # A frozen teacher is copied before the student gets its adapters, and an EMA teacher after, to get them too.
    teacher_model, rate = None, config.teacher.update_rate
    if config.loss.routing.needs_teacher and not rate:
        teacher_model = _frozen_teacher(model, student, teacher, teacher_device, config)
        fingerprints["teacher.model"] = weights_fingerprint(teacher_model)
    # A teacher that is the student takes its path, and so rounds as it does.
    if teacher_model is not None and not teacher.same_weights(student):
        teacher = by_trial(teacher, teacher_model)
    elif student.family.why_plain:
        teacher = teacher.on_plain_path(student.family.why_plain, student.family.cache_branches)
    announce_paths([student, teacher] if config.loss.routing.needs_teacher else [student], config.train)
    torch.manual_seed(config.seed)
    exported = add_lora(model, targets, lora) if lora else model
    if config.loss.routing.needs_teacher and rate:
        if _resolve_dtype(config.teacher.dtype, model.dtype) != model.dtype:
            raise UserError(f"teacher.dtype: a teacher.model of {config.teacher.model} has the student's dtype.")
        teacher_model = frozen_copy(model, teacher_device)
    if config.train.activation_checkpointing:
        enable_activation_checkpointing(model)

    tower, teacher_tower = frozen_towers(model, teacher_model, student, teacher, config)
    learner = Student(build_backbone(student.family, model, tower, sequence_group), config.loss)
    vocabulary = Vocabulary.of((student, model), (teacher, model if teacher_model is None else teacher_model))
    engine = build_rollout_engine(learner.network, learner.network.head, vocabulary, config)
    stops_sooner = set(vocabulary.stop_ids) != student.eos_ids(model)
    models = Models(learner, engine, vocabulary, exported, fingerprints, stops_sooner)
    if teacher_model is None:
        return models
    backbone = build_backbone(teacher.family, teacher_model, teacher_tower, sequence_group)
    own_head = backbone.head.map(torch.Tensor.detach).cut(student.head_width)
    head, capacity = own_head.map(lambda each: each.to(device)), config.teacher.prefix_cache_mb * 2**20
    ema = EMA(_twins(learner, model, teacher_model), rate, (own_head, head)) if rate else None
    scorer = Teacher(backbone, head, ema, HostCache(capacity) if capacity and not rate else None)
    teacher_engine = build_rollout_engine(backbone, scorer.head, vocabulary, config)
    return replace(models, teacher=scorer, teacher_rollout_engine=teacher_engine)


def inference_engine(model: Any, pretrained: PretrainedModel, config: Config) -> RolloutEngine:
    """For a model that is only evaluated."""
    pretrained = by_trial(pretrained, model)
    announce_paths([pretrained], config.train)
    backbone = build_backbone(pretrained.family, model, cached_tower(model, pretrained, config))
    return build_rollout_engine(backbone, backbone.head, Vocabulary.of((pretrained, model)), config)


def student_dtype(config: Config, device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return _resolve_dtype(config.student.dtype, torch.bfloat16 if has_bfloat16 else torch.float32)


def _frozen_teacher(
    model: Any, student: PretrainedModel, teacher: PretrainedModel, device: torch.device, config: Config
) -> Any:
    dtype = _resolve_dtype(config.teacher.dtype, model.dtype)
    if teacher.same_weights(student) and dtype == model.dtype:
        return frozen_copy(model, device)
    return teacher.load_model(dtype, device).requires_grad_(False)


def _twins(learner: Student, model: Any, copy: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each weight of `model` that trains, with the same in `copy`, by its name in a checkpoint."""
    copied = dict(zip(model.parameters(), copy.parameters(), strict=True))
    return {name: (weight, copied[weight]) for name, weight in universal.trained_weights(learner).items()}


def _resolve_dtype(setting: Dtype, automatic: torch.dtype) -> torch.dtype:
    return automatic if setting == "auto" else getattr(torch, setting)
