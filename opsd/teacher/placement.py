"""The choice of each teacher's dtype and devices. It is a pure function of the settings and the node's GPUs."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from opsd.config import Config, TeacherSettings
from opsd.distributed import Topology
from opsd.errors import UserError
from opsd.models import PretrainedModel


@dataclass(frozen=True)
class TeacherPlacement:
    """The place where one rank keeps and runs a teacher.

    Attributes:
        device: The device that runs its forward passes.
        reason: Why it was placed there, for the log.
        homes: The devices that store its large weights between uses, or nothing if they all stay on `device`.
        is_sharded: Whether its weights are sharded across the ranks.
    """

    device: torch.device
    reason: str = field(compare=False)
    homes: tuple[torch.device, ...] = ()
    is_sharded: bool = False


def teacher_dtype(role: str, settings: TeacherSettings, student_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to load a teacher in, which is the student's under `auto`.

    Raises:
        UserError: If an EMA or live teacher is given another dtype than the student.
    """
    dtype = student_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.update_rate and dtype != student_dtype:
        raise UserError(f"{role}.dtype: a {role}.model of {settings.model} has the student's dtype.")
    return dtype


def weight_sharing_key(teacher: PretrainedModel, settings: TeacherSettings, dtype: torch.dtype) -> tuple[object, ...]:
    """Return a key that is equal for teachers which can share one copy of their weights, given the same placement."""
    return teacher.base_identity, teacher.adapter, dtype, settings.update_rate, settings.update_every


def choose_teacher_placements(
    config: Config, roles: Collection[str], topology: Topology, local_rank: int, ranks: int
) -> dict[str, TeacherPlacement]:
    """Choose this rank's placement for each teacher in `roles`, by role. Served teachers are left out.

    Args:
        config: The run's settings.
        roles: The roles of the teachers that the run uses.
        topology: The node's GPUs, and the device of each local rank's student.
        local_rank: This rank's index on its node.
        ranks: The number of ranks on all nodes.
    """
    local_teachers = {role: config.all_teachers[role] for role in roles if not config.all_teachers[role].url}
    placements = {}
    for role in local_teachers:
        settings = _settings_to_place_by(local_teachers[role], local_teachers.values())
        if settings.placement == "sharded":
            reason = f"sharded over {ranks} ranks" if ranks > 1 else "colocated, as there is one rank"
            placement = TeacherPlacement(topology.students[local_rank], reason, is_sharded=ranks > 1)
        else:
            placement = place_teacher(settings.placement, topology, local_rank, config.train.zero_stage, role)
        if settings.offload:
            reason = f"{placement.reason}, waiting in host memory"
            placement = replace(placement, reason=reason, homes=(torch.device("cpu"),))
        placements[role] = placement
    return placements


def _settings_to_place_by(teacher: TeacherSettings, all_teachers: Collection[TeacherSettings]) -> TeacherSettings:
    """Return the settings whose `placement` and `offload` apply to a teacher.

    A teacher that sets neither follows the first teacher of the same model that does, so the two share their weights.
    """
    for candidate in (teacher, *all_teachers):
        is_placed_explicitly = candidate.placement != "auto" or candidate.offload
        if candidate.model == teacher.model and is_placed_explicitly:
            return candidate
    return teacher


def place_teacher(
    setting: str, topology: Topology, local_rank: int, zero_stage: int, role: str = "teacher"
) -> TeacherPlacement:
    """Resolve a teacher's `placement` setting, which must not be `sharded`, to this rank's devices."""
    student_device = topology.students[local_rank]
    if setting == "cpu":
        return TeacherPlacement(torch.device("cpu"), "as set")
    if setting == "colocate":
        return TeacherPlacement(student_device, "colocated")
    if setting == "complement":
        return _place_away_from_student(topology, local_rank)
    if setting == "span":
        return _place_across_free_gpus(topology, local_rank, role)
    if setting == "auto":
        return _place_automatically(topology, local_rank, zero_stage)

    index = int(setting.removeprefix("cuda:"))
    if index >= topology.gpus:
        raise UserError(f"{role}.placement is {setting}, but this node has {topology.gpus} visible GPU(s).")
    device = torch.device("cuda", index)
    if device != student_device:
        return TeacherPlacement(device, "as set")
    complement = _place_away_from_student(topology, local_rank)
    return TeacherPlacement(
        complement.device, f"{setting} holds this rank's student, so its complement: {complement.reason}"
    )


def _place_automatically(topology: Topology, local_rank: int, zero_stage: int) -> TeacherPlacement:
    """Place a teacher on a GPU without a student if the run has one and does not use ZeRO, else beside the student."""
    student_device = topology.students[local_rank]
    if topology.gpus <= 1:
        return TeacherPlacement(student_device, "colocated, as there is one device")
    if zero_stage:
        return TeacherPlacement(student_device, "colocated under ZeRO")
    if topology.gpus > len(topology.students):
        return _place_away_from_student(topology, local_rank)
    # Another rank's GPU would not help, since this process and that rank's would only take turns on it.
    return TeacherPlacement(student_device, "colocated, as no GPU is free")


def _place_across_free_gpus(topology: Topology, local_rank: int, role: str) -> TeacherPlacement:
    """Spread a teacher's weights over this rank's equal share of the GPUs that have no student.

    The first of those GPUs runs the forward passes.
    """
    if not topology.gpus:
        return _place_away_from_student(topology, local_rank)
    free_gpus = _free_gpus(topology)
    rank_count = len(topology.students)
    if len(free_gpus) < rank_count:
        raise UserError(
            f"{role}.placement is span, but this node has {len(free_gpus)} free GPU(s) for {rank_count} rank(s), "
            "each of which has its own copy. Start fewer ranks, or set it to sharded."
        )

    gpus_per_rank = len(free_gpus) // rank_count
    gpus = tuple(free_gpus[local_rank::rank_count][:gpus_per_rank])
    gpu_names = ", ".join(str(gpu) for gpu in gpus)
    homes = gpus if len(gpus) > 1 else ()
    return TeacherPlacement(gpus[0], f"its weights span {gpu_names}", homes)


def _place_away_from_student(topology: Topology, local_rank: int) -> TeacherPlacement:
    """Place a teacher on a GPU that has no student, or else on the next rank's GPU, or else beside its own student."""
    free_gpus = _free_gpus(topology)
    if free_gpus:
        return TeacherPlacement(free_gpus[local_rank % len(free_gpus)], "a GPU that holds no student")
    next_rank_device = topology.students[(local_rank + 1) % len(topology.students)]
    if next_rank_device == topology.students[local_rank]:
        return TeacherPlacement(next_rank_device, "colocated, as there is no other device")
    return TeacherPlacement(next_rank_device, "the next rank's GPU")


def _free_gpus(topology: Topology) -> list[torch.device]:
    """Return the node's GPUs that no rank's student uses."""
    gpus = [torch.device("cuda", index) for index in range(topology.gpus)]
    return [gpu for gpu in gpus if gpu not in topology.students]
