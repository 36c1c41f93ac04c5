"""Loads a student and its teacher, sharing what the two have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from opsd.checkpoints.identity import weights_fingerprint
from opsd.config.schema import Config, Dtype
from opsd.models.checkpoint import Checkpoint, check_same_tokenizer, frozen_copy
from opsd.models.frozen_tower import FrozenTower, same_weights
from opsd.models.network import Network
from opsd.models.trainable import add_lora, enable_activation_checkpointing, freeze_parts, lora_targets
from opsd.objectives.student import Student
from opsd.rollout.sampler import Sampler
from opsd.rollout.token_choice import Vocabulary
from opsd.teacher.scoring import Teacher


@dataclass(frozen=True)
class Models:
    student: Student
    teacher: Teacher
    sampler: Sampler
    teacher_sampler: Sampler
    exported: Any  # the transformers or PEFT model over the student's weights
    fingerprints: dict[str, str]  # of both models' initial weights, by setting


def open_checkpoints(config: Config) -> tuple[Checkpoint, Checkpoint]:
    student = Checkpoint.open("student", config.student.model, config.student.processor)
    if config.teacher.model == "self":
        return student, Checkpoint.open("teacher", student.name, config.student.processor | config.teacher.processor)
    teacher = Checkpoint.open("teacher", config.teacher.model, config.teacher.processor)
    check_same_tokenizer(student, teacher)
    return student, teacher


def load_models(
    config: Config, student: Checkpoint, teacher: Checkpoint, device: torch.device, teacher_device: torch.device
) -> Models:
    dtype = _resolve_dtype(config.student.dtype, torch.bfloat16 if _has_bfloat16(device) else torch.float32)
    teacher_dtype = _resolve_dtype(config.teacher.dtype, dtype)
    model = student.load_model(dtype, device)
    freeze_parts(model, student.family, config.student)
    if lora := config.student.lora:
        targets = lora_targets(model, student.family, lora)
        model.requires_grad_(False)

    # The teacher is made before adapters or an engine touch the student, and neither ever sees it.
    if teacher.name == student.name and teacher_dtype == dtype:
        teacher_model = frozen_copy(model, teacher_device)
    else:
        teacher_model = teacher.load_model(teacher_dtype, teacher_device).requires_grad_(False)
    fingerprints = {"student.model": weights_fingerprint(model), "teacher.model": weights_fingerprint(teacher_model)}
    torch.manual_seed(config.seed)
    exported = add_lora(model, targets, lora) if lora else model
    if config.train.activation_checkpointing:
        enable_activation_checkpointing(model)

    ours, theirs = student.family.parts(model), teacher.family.parts(teacher_model)
    tower, teacher_tower = _frozen_towers(ours.tower, theirs.tower, student, teacher, config)
    network = Network(student.family, ours, tower)
    teacher_head = theirs.head.weight.detach()[: student.head_width].to(device)
    scorer = Teacher(Network(teacher.family, theirs, teacher_tower), teacher_head)
    vocabulary = _vocabulary(student, teacher, model.generation_config)
    return Models(
        student=Student(network, ours.head.weight, config.loss),
        teacher=scorer,
        sampler=Sampler(network, ours.head.weight, vocabulary, config.train.token_budget),
        teacher_sampler=Sampler(scorer.network, scorer.head, vocabulary, config.train.token_budget),
        exported=exported,
        fingerprints=fingerprints,
    )


def _frozen_towers(
    ours: nn.Module | None, theirs: nn.Module | None, student: Checkpoint, teacher: Checkpoint, config: Config
) -> tuple[FrozenTower | None, FrozenTower | None]:
    """The student's, unless it trains, and the teacher's. They are one object if they compute the same."""
    capacity = config.train.vision_cache_mb * 2**20
    teacher_tower = None if theirs is None else FrozenTower(theirs, capacity)
    if ours is None or any(weight.requires_grad for weight in ours.parameters()):
        return None, teacher_tower
    tower = FrozenTower(ours, capacity)
    if theirs is None or student.family.tower_settings != teacher.family.tower_settings:
        return tower, teacher_tower
    return tower, tower if same_weights(ours, theirs) else teacher_tower


def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _resolve_dtype(setting: Dtype, automatic: torch.dtype) -> torch.dtype:
    return automatic if setting == "auto" else getattr(torch, setting)


def _vocabulary(student: Checkpoint, teacher: Checkpoint, generation_config: Any) -> Vocabulary:
    listed = generation_config.eos_token_id
    stop_ids = {student.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
    return Vocabulary(
        width=min(len(student.tokenizer), student.head_width, teacher.head_width),
        placeholder_ids=tuple({*student.family.placeholder_ids, *teacher.family.placeholder_ids}),
        stop_ids=tuple(sorted(stop_ids)),
    )
