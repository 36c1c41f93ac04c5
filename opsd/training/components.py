"""Builds a run's parts from its settings. The cheap checks come first, so that a mistake shows in seconds."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opsd.checkpoints import CheckpointManager, RunIdentity
from opsd.config import Config
from opsd.data import DataOrder
from opsd.distributed import Engine, World, build_engine, explain_memory, join_sequence_group, set_cpu_threads
from opsd.errors import SharedError
from opsd.models import PretrainedModel
from opsd.preprocessing import Dataset, open_inputs
from opsd.rewards import Grader
from opsd.teacher import place_teacher
from opsd.training.model_loading import Models, load_models
from opsd.training.prompt_loader import PromptLoader
from opsd.training.resume import ResumePoint, plan_order
from opsd.training.resume_checks import ResumeChecker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Components:
    """All that a step and the loop around it use."""

    config: Config
    world: World
    data: Dataset
    order: DataOrder
    models: Models
    engine: Engine  # DDP or ZeRO
    base: PretrainedModel  # what the student started from
    start: ResumePoint
    checkpoints: CheckpointManager
    grader: Grader
    loader: PromptLoader


def build_components(
    config: Config, world: World, launcher_options: Mapping[str, Any], start: ResumePoint
) -> Components:
    teacher_device = _place_teacher(config, world)
    set_cpu_threads(config.train.cpu_threads, world, teacher_device)
    checker, charts = ResumeChecker(start, config, world), Path(config.output_dir, "charts")
    inputs = open_inputs(checker.pinned_config(), world, charts, training_ranks=world.size, inspect=checker.inspect)
    student, data = inputs.student, checker.check_inputs(inputs)
    order = plan_order(config, data.train.sizes, start)
    world = join_sequence_group(world, config.train.sequence_parallel_size)
    with world.sync_errors(), explain_memory("load", config):
        devices, saved = (world.device, teacher_device), start.manifest.files if start.manifest else ()
        models = load_models(config, student, inputs.teacher, *devices, world.sequence_group, saved)
        checker.check_models(models, data)
    _require_same_paths(models, world)
    _describe(config, models, order, world)

    ema = models.teacher.ema if models.teacher else None
    averages = ema.averages if ema else {}
    with explain_memory("optimizer", config):
        engine = build_engine(models.student, config.train, world, launcher_options)
        if start.checkpoint:
            engine.restore(start.checkpoint, start.step)
            if ema:
                with engine.gathered_parameters():
                    ema.restore(start.checkpoint)
            log.info(f"Resuming after step {start.step}, from {start.checkpoint}")
    identity = RunIdentity(
        settings=config.resolved(),
        fingerprints=checker.fingerprints,
        revisions={side.role: side.revision for side in inputs.sides(config) if side.revision},
        base_model=student.name,
        dtype=str(models.student.network.dtype).removeprefix("torch."),
        wandb_id=start.wandb_id,
    )
    root = Path(config.output_dir, "checkpoints")
    checkpoints = CheckpointManager(root, identity, config.train, engine, world, averages, checker.files)
    loader = PromptLoader(data.train, order, [each.family for each in models.backbones], config, world)
    return Components(config, world, data, order, models, engine, student, start, checkpoints, inputs.grader, loader)


def _place_teacher(config: Config, world: World) -> torch.device:
    if not config.loss.routing.needs_teacher:
        log.info("\n".join(world.all_gather(f"Rank {world.rank}: student on {world.device}, and no teacher.")))
        return world.device
    with world.sync_errors():
        placement = place_teacher(config.teacher.placement, world.topology, world.local_rank, config.train.zero_stage)
    line = f"Rank {world.rank}: student on {world.device}, teacher on {placement.device} ({placement.reason})."
    log.info("\n".join(world.all_gather(line)))
    return placement.device


def _require_same_paths(models: Models, world: World) -> None:
    """Each rank has made its own trial, and ranks on different paths would wait for each other for ever."""
    if len(set(world.all_gather(tuple(bool(each.family.why_plain) for each in models.backbones)))) > 1:
        raise SharedError("The packed path gives a model's own logits on some ranks only. Set train.backbone to plain.")


def _describe(config: Config, models: Models, order: DataOrder, world: World) -> None:
    train, backbone = config.train, models.student.network
    trained = sum(weight.numel() for weight in models.student.parameters() if weight.requires_grad)
    engine = f"DeepSpeed ZeRO-{train.zero_stage}" if train.zero_stage else "plain data parallelism"
    offload = " with optimizer offload" if train.offload_optimizer else ""
    log.info(
        f"Training {trained:,} {str(backbone.dtype).removeprefix('torch.')} weights for {order.steps} steps "
        f"on {world.size} rank(s), under {engine}{offload}."
    )
    if world.sequence_group.size > 1 and not all(each.family.why_plain for each in models.backbones):
        log.info(f"Each row is divided among {world.sequence_group.size} ranks, in {world.dp_size} group(s).")
    if models.teacher and backbone.frozen_tower and backbone.frozen_tower is models.teacher.backbone.frozen_tower:
        log.info("Student and teacher have the same frozen vision tower, and share its outputs.")
    if train.warmup_steps > order.steps:
        log.warning(f"The run ends before train.warmup_steps ({train.warmup_steps}), below train.learning_rate.")
