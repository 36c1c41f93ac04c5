"""Chooses each teacher's dtype, and its devices for each rank, as a pure function of the node's topology."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from opsd.config import Config, TeacherSettings
from opsd.distributed import Topology
from opsd.errors import UserError
from opsd.models import PretrainedModel


@dataclass(frozen=True)
class Placement:
    device: torch.device  # that computes
    reason: str = field(compare=False)
    homes: tuple[torch.device, ...] = ()  # where its large weights wait, if not all on that device
    is_sharded: bool = False


def teacher_dtype(role: str, settings: TeacherSettings, students: torch.dtype) -> torch.dtype:
    dtype = students if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.update_rate and dtype != students:
        raise UserError(f"{role}.dtype: a {role}.model of {settings.model} has the student's dtype.")
    return dtype


def weights_identity(teacher: PretrainedModel, settings: TeacherSettings, dtype: torch.dtype) -> tuple[object, ...]:
    """Teachers for which it is equal have one copy of their weights, if they are placed alike."""
    return teacher.base_identity, teacher.adapter, dtype, settings.update_rate, settings.update_every


def place_each(
    config: Config, roles: Collection[str], topology: Topology, local_rank: int, ranks: int
) -> dict[str, Placement]:
    """Of the teachers that are not served."""
    settings = {role: config.all_teachers[role] for role in roles if not config.all_teachers[role].url}

    def place(role: str) -> Placement:
        """`auto` joins a teacher of the same model that was placed, so that the two share their weights."""
        alike = (each for each in (settings[role], *settings.values()) if each.model == settings[role].model)
        own: TeacherSettings = next(
            (each for each in alike if each.placement != "auto" or each.offload), settings[role]
        )
        if own.placement == "sharded":
            reason = f"sharded over {ranks} ranks" if ranks > 1 else "colocated, as there is one rank"
            found = Placement(topology.students[local_rank], reason, is_sharded=ranks > 1)
        else:
            found = place_teacher(own.placement, topology, local_rank, config.train.zero_stage, role)
        if not own.offload:
            return found
        return replace(found, reason=f"{found.reason}, waiting in host memory", homes=(torch.device("cpu"),))

    return {role: place(role) for role in settings}


def place_teacher(
    setting: str, topology: Topology, local_rank: int, zero_stage: int, role: str = "teacher"
) -> Placement:
    own = topology.students[local_rank]
    if setting == "cpu":
        return Placement(torch.device("cpu"), "as set")
    if setting == "colocate":
        return Placement(own, "colocated")
    if setting == "complement":
        return _complement(topology, local_rank)
    if setting == "span":
        return _span(topology, local_rank, role)
    if setting == "auto":
        if topology.gpus <= 1:
            return Placement(own, "colocated, as there is one device")
        if zero_stage:
            return Placement(own, "colocated under ZeRO")
        # On the next rank's GPU, its process and that student's would only take turns.
        is_free = topology.gpus > len(topology.students)
        return _complement(topology, local_rank) if is_free else Placement(own, "colocated, as no GPU is free")

    index = int(setting.removeprefix("cuda:"))
    if index >= topology.gpus:
        raise UserError(f"{role}.placement is {setting}, but this node has {topology.gpus} visible GPU(s).")
    if torch.device("cuda", index) != own:
        return Placement(torch.device("cuda", index), "as set")
    complement = _complement(topology, local_rank)
    return Placement(complement.device, f"{setting} holds this rank's student, so its complement: {complement.reason}")


def _span(topology: Topology, local_rank: int, role: str) -> Placement:
    if not topology.gpus:
        return _complement(topology, local_rank)
    free, ranks = _free(topology), len(topology.students)
    if len(free) < ranks:
        raise UserError(
            f"{role}.placement is span, but this node has {len(free)} free GPU(s) for {ranks} rank(s), each of which "
            "has its own copy. Start fewer ranks, or set it to sharded."
        )
    own = tuple(free[local_rank::ranks][: len(free) // ranks])
    return Placement(own[0], f"its weights span {', '.join(map(str, own))}", own if len(own) > 1 else ())


def _free(topology: Topology) -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(topology.gpus)]
    return [gpu for gpu in gpus if gpu not in topology.students]


def _complement(topology: Topology, local_rank: int) -> Placement:
    if free := _free(topology):
        return Placement(free[local_rank % len(free)], "a GPU that holds no student")
    following = topology.students[(local_rank + 1) % len(topology.students)]
    if following == topology.students[local_rank]:
        return Placement(following, "colocated, as there is no other device")
    return Placement(following, "the next rank's GPU")
