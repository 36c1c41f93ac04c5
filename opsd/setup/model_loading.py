"""Loading of a student and its teachers, which share the weights that they have in common."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from opsd.alignment import build_bridge
from opsd.config import Config
from opsd.distributed import NO_SEQUENCE_PARALLELISM, SequenceGroup, WeightStore
from opsd.identity import require_recorded_bases
from opsd.models import (
    Backbone,
    Compiler,
    FrozenTowers,
    PackedBackbone,
    PretrainedModel,
    adapt_student,
    attach_frozen,
    build_backbone,
    choose_path_by_trial,
    enable_activation_checkpointing,
    freeze_student,
    load_into,
    stream_weights,
    streamed_units,
    warn_of_plain_paths,
    weights_of_units,
)
from opsd.objectives import Student
from opsd.plugins import STUDENT
from opsd.rollout import Vocabulary, build_rollout_engine
from opsd.setup.teacher_loading import LoadedModel, TeacherLoader
from opsd.step import Models
from opsd.teacher import ServedTeacher, Teacher


def load_models(
    config: Config,
    student: PretrainedModel,
    teachers: Mapping[str, PretrainedModel],
    stores: Mapping[str, WeightStore],
    served: Mapping[str, ServedTeacher] = MappingProxyType({}),
    sequence_group: SequenceGroup = NO_SEQUENCE_PARALLELISM,
    saved: Collection[str] = (),
    trains: bool = True,
    evaluation_only: Collection[str] = (),
) -> Models:
    """Load the weights of the student and its teachers, and build their backbones and rollout engines.

    Args:
        config: The run's settings.
        student: The student, opened but without weights.
        teachers: Every teacher by role, likewise, including the served ones.
        stores: Where the student and each local teacher keep their weights, by role.
        served: The teachers that run on vLLM servers, by role.
        sequence_group: The ranks that divide each sequence among them.
        saved: The names of the files in the checkpoint to resume from.
        trains: False for a command that only measures the models.
        evaluation_only: The roles of teachers that no step uses. They affect neither the stop tokens nor the number
            of logits that the loss covers.
    """
    local_teachers = {role: teacher for role, teacher in teachers.items() if role not in served}
    for pretrained in (student, *local_teachers.values()):
        require_recorded_bases(pretrained)

    # Load the student. It runs on the packed path only if a trial shows that this reproduces the logits of its own
    # transformers forward.
    store = stores[STUDENT]
    model, fingerprint = load_into(store, student, student_dtype(config, store.device))
    units = streamed_units(student.family, model)
    with stream_weights(units, store):
        student = choose_path_by_trial(student, model)
    if trains:
        lora_targets = freeze_student(model, student, config.student, saved)
    else:
        lora_targets = []
        model.requires_grad_(False)

    # Frozen teachers are loaded before the student gets its adapters. Live and EMA teachers are copied afterwards.
    loader = TeacherLoader(config, LoadedModel(student, model, store, fingerprint), local_teachers, stores)
    warn_of_plain_paths([student, *loader.pretrained.values()], config.train)
    torch.manual_seed(config.seed)
    exported = adapt_student(model, student, lora_targets, config.student) if trains else attach_frozen(model, student)
    loader.copy_student()
    if trains and config.train.activation_checkpointing:
        enable_activation_checkpointing(model)

    # Build the backbones, and the bridges from the student's tokens to each local teacher's.
    towers = FrozenTowers(model, student, config)
    units = streamed_units(student.family, model)
    with stream_weights(units, store):
        learner = Student(build_backbone(student.family, model, towers.student, sequence_group))
    teacher_models = {pretrained.role: (pretrained, loaded) for pretrained, loaded in loader.loaded}
    for role in served:
        teacher_models[role] = (teachers[role], teachers[role].skeleton(model.dtype))
    bridges = {}
    for role, teacher_model in teacher_models.items():
        if role not in served:
            bridges[role] = build_bridge((student, model), teacher_model, config.loss.merge_stop_ids, store.device)
    scorers, emas = loader.build(learner, towers, sequence_group, bridges)
    _apply_speed_settings(learner.network, [teacher.backbone for teacher in scorers.values()], config)

    # The teachers can add stop tokens, and narrow the logits that the loss covers.
    teacher_vocabularies = {role: Vocabulary.of(*teacher_model) for role, teacher_model in teacher_models.items()}
    vocabulary = Vocabulary.of(student, model)
    width = min(student.head_width, len(learner.network.head.weight))
    all_teachers: dict[str, Teacher | ServedTeacher] = {**scorers, **served}
    for role, teacher in all_teachers.items():
        is_in_steps = role not in evaluation_only
        vocabulary = vocabulary.with_teacher(teacher_vocabularies[role], teacher.bridge, takes_stop_ids=is_in_steps)
        if is_in_steps:
            width = teacher.loss_width(width)

    teacher_engines = {}
    for role, scorer in scorers.items():
        teacher_vocabulary = vocabulary if scorer.bridge.shares_ids else teacher_vocabularies[role]
        teacher_engines[role] = build_rollout_engine(scorer.backbone, scorer.head, teacher_vocabulary, config)
    return Models(
        student=learner,
        rollout_engine=build_rollout_engine(learner.network, learner.network.head, vocabulary, config),
        vocabulary=vocabulary,
        exported=exported,
        fingerprints={"student.model": fingerprint} | loader.fingerprints,
        width=width,
        teachers=scorers,
        served=served,
        teacher_engines=teacher_engines,
        emas=emas,
        streamed=partial(stream_weights, units, store),
        large_weights=weights_of_units(units),
    )


def load_for_inference(pretrained: PretrainedModel, dtype: torch.dtype, device: torch.device) -> Any:
    """Load a model onto `device` for inference, with any adapters and checkpoints applied to its base model."""
    require_recorded_bases(pretrained)
    model, _ = load_into(WeightStore(device), pretrained, dtype)
    return attach_frozen(model, pretrained)


def _apply_speed_settings(student: Backbone, teachers: Sequence[Backbone], config: Config) -> None:
    """Apply `train.compile` to every model, and `rollout.merge_weights` to the student.

    Teachers do not merge their weights, since they seldom sample. Both settings affect only packed backbones.
    """
    compiler = Compiler("The layers go on unfused (train.compile)")
    for backbone in (student, *teachers):
        should_compile = config.train.compile
        if should_compile == "auto":
            should_compile = backbone.device.type == "cuda"
        if should_compile and isinstance(backbone, PackedBackbone):
            backbone.compile_layers(compiler)
    if isinstance(student, PackedBackbone):
        should_merge = config.rollout.merge_weights
        if should_merge == "auto":  # on a GPU, a run's planner has already decided this by the free memory
            should_merge = student.device.type == "cpu"
        student.merges_weights = should_merge


def student_dtype(config: Config, device: torch.device) -> torch.dtype:
    """Return `student.dtype` as a torch dtype. `auto` is bfloat16 on a GPU with native support, and else float32."""
    if config.student.dtype != "auto":
        return getattr(torch, config.student.dtype)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32
