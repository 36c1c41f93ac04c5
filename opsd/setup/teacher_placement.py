"""Decides where each teacher is: on which devices, or behind which servers."""

import logging
from collections.abc import Collection, Mapping

from opsd.config import Config
from opsd.distributed import Parked, WeightStore, World, sharded_store
from opsd.models import PretrainedModel
from opsd.teacher import Placement, ServedTeacher, connect, place_each
from opsd.vllm import servers_for

log = logging.getLogger(__name__)


def place_teachers(config: Config, roles: Collection[str], world: World) -> dict[str, WeightStore]:
    """For those that are not served. Teachers in the same place get one store, and may then share their weights."""
    with world.sync_errors():
        places = place_each(config, roles, world.topology, world.local_rank, world.size)
    said = {role: f"{place.device} ({place.reason})" for role, place in places.items()}
    teachers = ", ".join(f"{role} on {said.get(role) or ' and '.join(config.all_teachers[role].url)}" for role in roles)
    log.info(
        "\n".join(world.all_gather(f"Rank {world.rank}: student on {world.device}, {teachers or 'and no teacher'}."))
    )
    stores = {place: _store(place, world) for place in dict.fromkeys(places.values())}
    return {role: stores[place] for role, place in places.items()}


def connect_teachers(
    config: Config, student: PretrainedModel, teachers: Mapping[str, PretrainedModel], world: World
) -> dict[str, ServedTeacher]:
    width, served = min(side.head_width for side in (student, *teachers.values())), {}
    with world.sync_errors():
        for role, teacher in teachers.items():
            if (settings := config.all_teachers[role]).url:
                servers = servers_for(settings, teacher.source, world.dp_rank, role)
                served[role] = connect(servers, teacher, width, config.loss)
    return served


def _store(place: Placement, world: World) -> WeightStore:
    if place.is_sharded:
        return sharded_store(world, on_host=bool(place.homes))
    return Parked(place.device, place.homes) if place.homes else WeightStore(place.device)
