"""Builds a run's parts from its settings. The cheap checks come first, so that a mistake shows in seconds."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opsd.config.schema import Config
from opsd.data.order import DataOrder
from opsd.objectives.student import Student
from opsd.pairing import Models, load_models, open_checkpoints
from opsd.preflight import Dataset, check_dataset, read_split
from opsd.reporting.run_log import claim_output_dir
from opsd.runtime.engine import Engine
from opsd.runtime.world import World, cpu_threads
from opsd.teacher.placement import place_teacher

log = logging.getLogger(__name__)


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
