"""Builds a run's parts from its settings. The cheap checks come first, so that a mistake shows in seconds."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opsd.config.schema import Config, Dtype
from opsd.data.order import DataOrder
from opsd.models.checkpoint import Checkpoint, check_same_tokenizer, frozen_copy
from opsd.models.frozen_tower import FrozenTower, same_weights
from opsd.models.network import Network
from opsd.models.trainable import add_lora, enable_activation_checkpointing, freeze_parts, lora_targets
from opsd.objectives.student import Student
from opsd.preflight import Dataset, check_dataset, read_split
from opsd.reporting.run_log import claim_output_dir
from opsd.rollout.sampler import Sampler
from opsd.rollout.token_choice import Vocabulary
from opsd.runtime.engine import Engine
from opsd.runtime.world import World, cpu_threads
from opsd.teacher.placement import place_teacher
from opsd.teacher.scoring import Teacher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    student: Student
    teacher: Teacher
    sampler: Sampler
    teacher_sampler: Sampler
    exported: Any  # the transformers or PEFT model over the student's weights


@dataclass(frozen=True)
class Run:
    config: Config
    world: World
    data: Dataset
    order: DataOrder
    models: Models
    engine: Engine


def assemble(config: Config, world: World, launcher_options: Mapping[str, Any]) -> Run:
    teacher_device = _place_teacher(config, world)
    if config.train.cpu_threads or "cpu" in (world.device.type, teacher_device.type):
        torch.set_num_threads(config.train.cpu_threads or cpu_threads(world, os.environ))
    with world.together():
        if world.is_main:
            claim_output_dir(Path(config.output_dir))
    train, held_out = read_split("train", config, world), read_split("eval", config, world)
    with world.together():
        student, teacher = open_checkpoints(config)
    data = check_dataset(train, held_out, student, teacher, config, world)
    with world.together():
        models = load_models(config, student, teacher, world.device, teacher_device)
    order = DataOrder.from_config(config, len(train))
    _describe(config, models, order, world)
    return Run(config, world, data, order, models, _build_engine(models.student, config, world, launcher_options))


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
    model = student.load_model(dtype).to(device)
    freeze_parts(model, student.family, config.student)
    if lora := config.student.lora:
        targets = lora_targets(model, student.family, lora)
        model.requires_grad_(False)

    # The teacher is made before adapters or an engine touch the student, and neither ever sees it.
    if teacher.name == student.name and teacher_dtype == dtype:
        teacher_model = frozen_copy(model, teacher_device)
    else:
        teacher_model = teacher.load_model(teacher_dtype).requires_grad_(False)
    torch.manual_seed(config.seed)
    exported = add_lora(model, targets, lora) if lora else model
    if config.train.activation_checkpointing:
        enable_activation_checkpointing(model)

    ours, theirs = student.family.parts(model), teacher.family.parts(teacher_model)
    capacity = config.train.vision_cache_mb * 2**20
    tower = (
        None if any(weight.requires_grad for weight in ours.tower.parameters()) else FrozenTower(ours.tower, capacity)
    )
    same_settings = student.family.tower_settings == teacher.family.tower_settings
    if tower is not None and same_settings and same_weights(ours.tower, theirs.tower):
        teacher_tower = tower
    else:
        teacher_tower = FrozenTower(theirs.tower.to(teacher_device), capacity)
    teacher_head = theirs.head.weight.detach()[: student.head_width]
    theirs.projector.to(teacher_device)
    theirs.decoder.to(teacher_device)

    network = Network(student.family, ours, tower)
    scorer = Teacher(Network(teacher.family, theirs, teacher_tower), teacher_head.to(device))
    vocabulary = _vocabulary(student, teacher, model.generation_config)
    return Models(
        student=Student(network, ours.head.weight, config.loss),
        teacher=scorer,
        sampler=Sampler(network, ours.head.weight, vocabulary, config.train.token_budget),
        teacher_sampler=Sampler(scorer.network, scorer.head, vocabulary, config.train.token_budget),
        exported=exported,
    )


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


def _place_teacher(config: Config, world: World) -> torch.device:
    with world.together():
        placement = place_teacher(config.teacher.placement, world.topology, world.local_rank, config.train.zero_stage)
    line = f"Rank {world.rank}: student on {world.device}, teacher on {placement.device} ({placement.reason})."
    log.info("\n".join(world.gather(line)))
    return placement.device


def _build_engine(student: Student, config: Config, world: World, launcher_options: Mapping[str, Any]) -> Engine:
    # Imported here, so that stage 0 does not wait for DeepSpeed to import.
    if config.train.zero_stage == 0:
        from opsd.runtime.ddp import DdpEngine

        return DdpEngine(student, config.train, world)
    from opsd.runtime.zero import ZeroEngine

    return ZeroEngine(student, config.train, world, launcher_options)


def _describe(config: Config, models: Models, order: DataOrder, world: World) -> None:
    train, network = config.train, models.student.network
    trained = sum(weight.numel() for weight in models.student.parameters() if weight.requires_grad)
    engine = f"DeepSpeed ZeRO-{train.zero_stage}" if train.zero_stage else "plain data parallelism"
    offload = " with optimizer offload" if train.offload_optimizer else ""
    log.info(
        f"Training {trained:,} {str(network.dtype).removeprefix('torch.')} weights for {order.steps} steps "
        f"on {world.size} rank(s), under {engine}{offload}."
    )
    if network.frozen_tower is models.teacher.network.frozen_tower:
        log.info("Student and teacher have the same frozen vision tower, and share its outputs.")
    if "save_every" in train.model_fields_set and 0 < train.save_every < order.steps:
        log.warning("train.save_every has no effect: this version writes no checkpoints, only final/ at the end.")
    if train.warmup_steps > order.steps:
        log.warning(f"The run ends before train.warmup_steps ({train.warmup_steps}), below train.learning_rate.")
