"""Builds a run's parts from its settings. The cheap checks come first, so that a mistake shows in seconds."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opsd.checkpoints import CheckpointManager, RunIdentity
from opsd.config import Config, TeacherSettings
from opsd.data import DataOrder
from opsd.distributed import (
    Engine,
    World,
    build_engine,
    explain_memory,
    join_sequence_group,
    set_cpu_threads,
    uses_deepspeed,
)
from opsd.errors import SharedError
from opsd.models import PretrainedModel
from opsd.plugins import STUDENT, Plugin
from opsd.preprocessing import Dataset, Method, open_inputs
from opsd.rewards import Grader
from opsd.teacher import place_teacher
from opsd.training.callbacks import load_callbacks
from opsd.training.model_loading import Models, load_models
from opsd.training.prompt_loader import PromptLoader
from opsd.training.resume import ResumePoint, plan_order
from opsd.training.resume_checks import ResumeChecker
from opsd.training.serving import Serving, find_servers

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
    method: Method
    callbacks: Sequence[Plugin]  # the user's, on the main rank only
    serving: Serving | None  # with vLLM


def build_components(
    config: Config, world: World, launcher_options: Mapping[str, Any], start: ResumePoint
) -> Components:
    set_cpu_threads(config.train.cpu_threads, world)
    with world.sync_errors():
        callbacks = load_callbacks(config) if world.is_main else []
    servers = find_servers(config, world)
    checker, charts = ResumeChecker(start, config, world), Path(config.output_dir, "charts")
    inputs = open_inputs(checker.pinned_config(), world, charts, training_ranks=world.size, inspect=checker.inspect)
    student, data = inputs.student, checker.check_inputs(inputs)
    checker.check_plugins([*inputs.method.plugins, *callbacks], inputs.grader.fingerprints)
    devices = place_teachers(config, inputs.teachers, world)
    offloaded = [torch.device("cpu")] if config.train.offload_optimizer else []  # where AdamW then runs
    set_cpu_threads(config.train.cpu_threads, world, *devices.values(), *offloaded)
    order = plan_order(config, data.train.sizes, start)
    world = join_sequence_group(world, config.train.sequence_parallel_size)
    with world.sync_errors(), explain_memory("load", config):
        saved = start.manifest.files if start.manifest else ()
        models = load_models(config, student, inputs.teachers, world.device, devices, world.sequence_group, saved)
        checker.check_models(models, data)
    _require_same_paths(models, world)
    _describe(config, models, order, world, uses_deepspeed(config.train, world, launcher_options))

    averages = {ema.role: ema.averages for ema in models.emas if ema.averages}
    with explain_memory("optimizer", config):
        engine = build_engine(models.student, config.train, world, launcher_options)
        if start.checkpoint:
            engine.restore(start.checkpoint)
            for ema in models.emas:
                with engine.gathered_parameters():
                    ema.restore(start.checkpoint)
            log.info(f"Resuming after step {start.step}, from {start.checkpoint}")
    identity = RunIdentity(
        settings=config.resolved(),
        fingerprints=checker.fingerprints,
        revisions={side.role: side.revision for side in inputs.sides if side.revision},
        base_model=student.name,
        dtype=str(models.student.network.dtype).removeprefix("torch."),
        wandb_id=start.wandb_id,
    )
    root = Path(config.output_dir, "checkpoints")
    checkpoints = CheckpointManager(root, identity, config.train, engine, world, averages, checker.files)
    families = {role: each.family for role, each in zip((STUDENT, *models.teachers), models.backbones, strict=True)}
    loader = PromptLoader(data.train, order, families, config, world)
    return Components(
        config=config,
        world=world,
        data=data,
        order=order,
        models=models,
        engine=engine,
        base=student,
        start=start,
        checkpoints=checkpoints,
        grader=inputs.grader,
        loader=loader,
        method=inputs.method,
        callbacks=callbacks,
        serving=Serving(servers, models, student, config, world) if servers else None,
    )


def place_teachers(config: Config, roles: Collection[str], world: World) -> dict[str, torch.device]:
    settings = {role: config.all_teachers[role] for role in roles}

    def placement(own: TeacherSettings) -> str:
        """`auto` joins a teacher of the same model that was placed, so that the two share their weights."""
        alike = (each.placement for each in (own, *settings.values()) if each.model == own.model)
        return next((each for each in alike if each != "auto"), "auto")

    with world.sync_errors():
        where = world.topology, world.local_rank, config.train.zero_stage
        places = {role: place_teacher(placement(own), *where, role) for role, own in settings.items()}
    teachers = ", ".join(f"{role} on {place.device} ({place.reason})" for role, place in places.items())
    log.info(
        "\n".join(world.all_gather(f"Rank {world.rank}: student on {world.device}, {teachers or 'and no teacher'}."))
    )
    return {role: place.device for role, place in places.items()}


def _require_same_paths(models: Models, world: World) -> None:
    """Each rank has made its own trial, and ranks on different paths would wait for each other for ever."""
    if len(set(world.all_gather(tuple(bool(each.family.why_plain) for each in models.backbones)))) > 1:
        raise SharedError("The packed path gives a model's own logits on some ranks only. Set train.backbone to plain.")


def _describe(config: Config, models: Models, order: DataOrder, world: World, is_zero: bool) -> None:
    train, backbone = config.train, models.student.network
    trained = sum(weight.numel() for weight in models.student.parameters() if weight.requires_grad)
    engine = f"DeepSpeed ZeRO-{train.zero_stage}" if is_zero else "plain data parallelism"
    offload = " with optimizer offload" if train.offload_optimizer else ""
    log.info(
        f"Training {trained:,} {str(backbone.dtype).removeprefix('torch.')} weights for {order.steps} steps "
        f"on {world.size} rank(s), under {engine}{offload}."
    )
    if world.sequence_group.size > 1 and not all(each.family.why_plain for each in models.backbones):
        log.info(f"Each row is divided among {world.sequence_group.size} ranks, in {world.dp_size} group(s).")
    if backbone.frozen_tower and any(each.frozen_tower is backbone.frozen_tower for each in models.backbones[1:]):
        log.info("Student and teacher have the same frozen vision tower, and share its outputs.")
    for lock in dict.fromkeys(teacher.lock for teacher in models.teachers.values()):
        if len(roles := [role for role, teacher in models.teachers.items() if teacher.lock is lock]) > 1:
            log.info(f"{', '.join(roles[:-1])} and {roles[-1]} share one copy of their weights.")
    if config.eval.samples and not config.eval_rollout.temperature:
        log.warning("eval.samples is not used: greedy samples would all be the same. Set eval.temperature.")
    if train.sft_steps >= order.steps:
        log.warning(f"The run ends within train.sft_steps ({train.sft_steps}), so loss.routing never applies.")
    if train.warmup_steps > order.steps:
        log.warning(f"The run ends before train.warmup_steps ({train.warmup_steps}), below train.learning_rate.")
