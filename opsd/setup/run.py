"""Assembly of a run from its settings. The cheap checks come first, so that a mistake shows in seconds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opsd.checkpoints import OBJECTIVES_FILE, CheckpointManager, RunIdentity
from opsd.config import Config
from opsd.data import DataOrder
from opsd.distributed import (
    World,
    build_engine,
    explain_memory,
    join_sequence_group,
    set_cpu_threads,
    student_store,
    uses_deepspeed,
)
from opsd.errors import SharedError
from opsd.identity import sampled_weights_part
from opsd.models import PretrainedModel
from opsd.planning import override_settings
from opsd.plugins import STUDENT, Plugin
from opsd.preprocessing import open_inputs
from opsd.resuming import (
    CHARTS_FOLDER,
    ROWS_FILE,
    JobInputs,
    ResumePoint,
    accept_inputs,
    begin_fork,
    modules_to_restore,
    plan_order,
    reject_changed_inputs,
    rows_file,
    with_pinned_revisions,
    with_place_in_data,
)
from opsd.setup.auto_settings import needs_plan, resolve_auto_settings
from opsd.setup.callbacks import load_callbacks
from opsd.setup.device_memory import memory_to_plan_for
from opsd.setup.model_loading import load_models, student_dtype
from opsd.setup.rollout_servers import find_servers
from opsd.setup.teacher_lead import require_measurable_lead
from opsd.setup.teacher_placement import connect_teachers, place_teachers
from opsd.step import Models, ObjectiveTrainer, Pipeline, PromptLoader, WeightSync
from opsd.version import VERSION

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run that is ready to train: its step's pipeline, and what the loop needs between steps."""

    pipeline: Pipeline
    stated: Config  # as the user gave it, with `auto` unresolved. The run's files record this one.
    order: DataOrder
    base: PretrainedModel  # what the student started from
    start: ResumePoint
    identity: Callable[[], RunIdentity]  # builds the record of the job's inputs. Only the main rank may call it.
    checkpoints: CheckpointManager
    callbacks: Sequence[Plugin]  # the user's, on the main rank only


def build_run(config: Config, world: World, launcher_options: Mapping[str, Any], start: ResumePoint) -> Run:
    """Validate a job's inputs, load its models, and restore the state of the checkpoint that it starts from.

    Every rank must call it.

    Args:
        config: The run's settings.
        world: The job's ranks.
        launcher_options: The DeepSpeed options that the launcher has set, if any.
        start: Where the job starts: at step 0, from its own checkpoint, or from a copy of another run's (a fork).
    """
    set_cpu_threads(config.train.cpu_threads, world)
    with world.sync_errors():
        callbacks = load_callbacks(config) if world.is_main else []
    servers = find_servers(config, world)

    # Read the rows and open the models, and compare them with what the run has recorded.
    recorded_identity = start.manifest.run if start.manifest else None
    charts = Path(config.output_dir, CHARTS_FOLDER)
    inputs = open_inputs(with_pinned_revisions(config, recorded_identity), world, charts, training_ranks=world.size)
    job = JobInputs(inputs, callbacks, config, world, recorded_identity, start.checkpoint_with_rows(config))
    reject_changed_inputs(job, start, config, world)  # again below, once the models are known too
    modules = inputs.method.modules
    with world.sync_errors():
        saved_modules = modules_to_restore(modules, start, config)
    if start.parent:
        start = with_place_in_data(job, start)
    student = inputs.student
    data = job.data
    if start.step == 0:
        with world.sync_errors():
            require_measurable_lead(config, data.held_out)

    # Resolve the `auto` settings.
    stated = config
    memory = None
    if needs_plan(stated, world):
        earlier_memory = recorded_identity.planned_memory if recorded_identity else None
        memory = memory_to_plan_for(world, earlier_memory)
    config = resolve_auto_settings(stated, inputs, world, launcher_options, memory)
    if data.teacher_is_student:
        # Such a teacher must give a loss of exactly zero, but forward passes with and without gradient compile to
        # kernels that round differently.
        config = override_settings(config, {"train.compile": False})

    # Place and load the models.
    world = join_sequence_group(world, config.train.sequence_parallel_size)
    served = connect_teachers(config, student, inputs.teachers, world)
    stores = place_teachers(config, inputs.teachers, world)
    other_devices = [store.device for store in stores.values()]
    if config.train.offload_optimizer:
        other_devices.append(torch.device("cpu"))  # AdamW then runs there
    set_cpu_threads(config.train.cpu_threads, world, *other_devices)
    order = plan_order(config, data.train.sizes, start)
    stores[STUDENT] = student_store(config.train, world, launcher_options, student_dtype(config, world.device))
    with explain_memory("load", config), world.sync_errors():
        checkpoint_files = start.manifest.files if start.manifest else ()
        models = load_models(
            config,
            student,
            inputs.teachers,
            stores,
            served,
            world.sequence_group,
            checkpoint_files,
            evaluation_only=inputs.evaluation_only,
        )

    # Compare the inputs again, this time with the models' files and weights.
    job.add_model_files()
    job.parts += [sampled_weights_part(setting, fingerprint) for setting, fingerprint in models.fingerprints.items()]
    reject_changed_inputs(job, start, config, world)
    start = accept_inputs(job, start, config, world)
    _require_same_paths(models, world)
    uses_zero = uses_deepspeed(config.train, world.size, bool(launcher_options))
    _log_run_summary(config, models, order, world, uses_zero)
    objective_weight_count = sum(parameter.numel() for parameter in modules.parameters)
    if objective_weight_count:
        log.info(f"The objectives' {objective_weight_count:,} weights train with them.")

    # Build the optimizers, and restore the checkpoint.
    averages = {ema.role: ema.average for ema in models.emas if ema.is_saved}
    with explain_memory("optimizer", config):
        engine = build_engine(models.student, config.train, world, launcher_options)
        if start.checkpoint:
            engine.restore(start.checkpoint)
            for ema in models.emas:
                ema.restore(start.checkpoint)
        objective_weights = ObjectiveTrainer(modules, config.train, world)
        with world.sync_errors():
            objective_weights.restore(saved_modules)
    if start.checkpoint and not start.parent:
        log.info(f"Resuming after step {start.step}, from {start.checkpoint}")

    def identity() -> RunIdentity:
        """Return the record of this job's settings and inputs, for checkpoints and identity.json."""
        return RunIdentity(
            settings=stated.resolved(),
            fingerprints=job.fingerprints(),
            revisions={model.role: model.source_revision for model in inputs.models if model.source_revision},
            base_model=student.source,
            dtype=str(models.student.network.dtype).removeprefix("torch."),
            wandb_id=start.wandb_id,
            version=VERSION,
            stop_ids=models.vocabulary.stop_ids,
            planned_memory=memory,
            patience_from=start.patience_from,
        )

    root = Path(config.output_dir, "checkpoints")
    checkpoints = CheckpointManager(root, config.train, engine, world, averages, {ROWS_FILE: rows_file(job.splits)})
    pipeline = Pipeline(
        config=config,
        world=world,
        data=data,
        loader=PromptLoader(data.train, order, models.families, config, world),
        models=models,
        engine=engine,
        objective_weights=objective_weights,
        method=inputs.method,
        grader=inputs.grader,
        environments=inputs.environments,
        weight_sync=WeightSync(servers, models, student, config, world) if servers else None,
    )

    def files_of_fork() -> dict[str, bytes]:
        """Return the files that replace the parent's in a fork's first checkpoint."""
        assert start.manifest
        files = dict(checkpoints.files)
        # The parent's objective modules must be overwritten even if the fork has none.
        if modules.by_objective or OBJECTIVES_FILE in start.manifest.files:
            files |= objective_weights.files()
        return files

    if start.parent:  # last of all, since it changes the run folder
        world.barrier()  # a slower rank may still be reading the staged checkpoint, which is about to move
        start = world.run_on_main(lambda: begin_fork(start, identity(), files_of_fork(), config))
    return Run(pipeline, stated, order, student, start, identity, checkpoints, callbacks)


def _require_same_paths(models: Models, world: World) -> None:
    """Raise on every rank if some chose the packed backbone for a model and others the plain one.

    Such ranks would make different collective calls, and wait for each other for ever.
    """
    capabilities = tuple(backbone.capabilities for backbone in models.backbones)
    if len(set(world.all_gather(capabilities))) > 1:
        raise SharedError("The packed path gives a model's own logits on some ranks only. Set train.backbone to plain.")


def _log_run_summary(config: Config, models: Models, order: DataOrder, world: World, uses_zero: bool) -> None:
    """Log what will train and how, and warn of settings that will have no effect."""
    train = config.train
    backbone = models.student.network
    weight_count = sum(weight.numel() for weight in models.student.parameters() if weight.requires_grad)
    engine = f"DeepSpeed ZeRO-{train.zero_stage}" if uses_zero else "plain data parallelism"
    offload = " with optimizer offload" if train.offload_optimizer else ""
    dtype = str(backbone.dtype).removeprefix("torch.")
    log.info(
        f"Training {weight_count:,} {dtype} weights for {order.steps} steps "
        f"on {world.size} rank(s), under {engine}{offload}."
    )
    if world.sequence_group.size > 1 and any(model.capabilities.divides_sequences for model in models.backbones):
        log.info(f"Each row is divided among {world.sequence_group.size} ranks, in {world.dp_size} group(s).")
    teacher_towers = [teacher_backbone.frozen_tower for teacher_backbone in models.backbones[1:]]
    if backbone.frozen_tower and any(tower is backbone.frozen_tower for tower in teacher_towers):
        log.info("Student and teacher have the same frozen vision tower, and share its outputs.")
    # Teachers that share their weights also share a lock.
    for lock in dict.fromkeys(teacher.lock for teacher in models.teachers.values()):
        roles = [role for role, teacher in models.teachers.items() if teacher.lock is lock]
        if len(roles) > 1:
            log.info(f"{', '.join(roles[:-1])} and {roles[-1]} share one copy of their weights.")

    if config.eval.samples and not config.eval_rollout.temperature:
        log.warning("eval.samples is not used: greedy samples would all be the same. Set eval.temperature.")
    if train.sft_steps >= order.steps:
        log.warning(f"The run ends within train.sft_steps ({train.sft_steps}), so loss.routing never applies.")
    if train.warmup_steps > order.steps:
        log.warning(f"The run ends before train.warmup_steps ({train.warmup_steps}), below train.learning_rate.")
