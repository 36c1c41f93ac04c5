"""Placement of each teacher: on which devices it is loaded, or which vLLM servers run it."""

import logging
from collections.abc import Collection, Mapping

import torch

from opsd.alignment import Bridge, build_bridge
from opsd.config import Config
from opsd.distributed import OffloadedStore, WeightStore, World, sharded_store
from opsd.errors import UserError
from opsd.models import PretrainedModel
from opsd.plugins import TEACHER
from opsd.teacher import ServedTeacher, TeacherPlacement, choose_teacher_placements, connect_served_teacher
from opsd.vllm import servers_for

log = logging.getLogger(__name__)


def place_teachers(config: Config, roles: Collection[str], world: World) -> dict[str, WeightStore]:
    """Choose the devices of each local teacher, log every rank's choice, and return each teacher's weight store.

    Every rank must call it. Served teachers get no store. Teachers with the same placement get the same store, and may
    then share their weights.
    """
    with world.sync_errors():
        placements = choose_teacher_placements(config, roles, world.topology, world.local_rank, world.size)

    descriptions = []
    for role in roles:
        if role in placements:
            location = f"{placements[role].device} ({placements[role].reason})"
        else:
            location = " and ".join(config.all_teachers[role].url)
        descriptions.append(f"{role} on {location}")
    teachers = ", ".join(descriptions) or "and no teacher"
    rank_lines = world.all_gather(f"Rank {world.rank}: student on {world.device}, {teachers}.")
    log.info("\n".join(rank_lines))

    stores = {placement: _build_store(placement, world) for placement in dict.fromkeys(placements.values())}
    return {role: stores[placement] for role, placement in placements.items()}


def connect_teachers(
    config: Config, student: PretrainedModel, teachers: Mapping[str, PretrainedModel], world: World
) -> dict[str, ServedTeacher]:
    """Connect to the vLLM servers of each teacher that has a `url`, and return those teachers by role.

    Every rank must call it. It needs no weights, so an unsuitable server is rejected before any load.
    """
    served_roles = [role for role in teachers if config.all_teachers[role].url]
    if not served_roles:
        return {}
    served = {}
    with world.sync_errors():
        student_side = (student, student.skeleton(torch.float32))
        bridges = {}
        width = student.head_width  # the number of logits that the loss covers
        for role, teacher in teachers.items():
            # A local teacher matters here only if its head may narrow the loss.
            if role in served_roles or teacher.head_width < width:
                teacher_side = (teacher, teacher.skeleton(torch.float32))
                bridges[role] = build_bridge(
                    student_side, teacher_side, config.loss.merge_stop_ids, torch.device("cpu")
                )
                width = bridges[role].width(width, teacher.head_width)
        for role in served_roles:
            require_servable_ids(config, role, bridges[role])
            servers = servers_for(config.all_teachers[role], teachers[role].source, world.dp_rank, role)
            served[role] = connect_served_teacher(servers, teachers[role], bridges[role], width, config.loss)
    return served


def require_servable_ids(config: Config, role: str, bridge: Bridge) -> None:
    """Raise a `UserError` if `loss.top_k` would apply to a served teacher that has another vocabulary.

    Its server can score only the sampled text. `loss.top_k` applies to the row's teacher, which is `teacher`, or any of
    them under `data.teacher_column`.
    """
    can_be_row_teacher = role == TEACHER or config.data.teacher_column
    if config.all_teachers[role].url and bridge.translation and config.loss.top_k and can_be_row_teacher:
        raise UserError(
            f"{role}.model has another vocabulary than student.model, so {role}.url can score only the sampled text, "
            "and not the ids of loss.top_k. Replace loss.top_k with loss.sampled_token: true, or remove "
            f"{role}.url and set {role}.placement to sharded."
        )


def _build_store(placement: TeacherPlacement, world: World) -> WeightStore:
    """Build the store for a placement: sharded over the ranks, offloaded to other devices, or whole on one device."""
    if placement.is_sharded:
        return sharded_store(world, on_host=bool(placement.homes))
    if placement.homes:
        return OffloadedStore(placement.device, placement.homes)
    return WeightStore(placement.device)
