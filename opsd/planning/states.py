"""Bytes of what a rank holds for the models themselves: weights, gradients and the optimizer's state."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from opsd.config import Config
from opsd.distributed import MAX_BUCKET
from opsd.planning.parts import FLOAT
from opsd.planning.profile import Profile
from opsd.planning.workload import Workload
from opsd.teacher import Placement

HOST = "host"

# DeepSpeed's defaults, in elements. It keeps a gathered weight that is needed again within 1e9: so the last 5e8.
_KEPT_GATHERED, _PREFETCHED, _SUB_GROUP = 500_000_000, 50_000_000, 1_000_000_000


class StudentState(NamedTuple):
    weights: float
    optimizer: float
    buffers: float  # for gradients, which the engine never frees
    summed: float  # more of them, from the end of an update's first micro-batch
    in_backward: float  # more again, by the end of a backward pass
    in_update: float = 0  # or while the optimizer steps
    gathered: float = 0  # ZeRO-3's whole weights, in a forward or a backward pass
    on_host: float = 0


def student_state(student: Profile, config: Config, ranks: int, device: torch.device, is_zero: bool) -> StudentState:
    size, trained, largest, train = student.itemsize, student.trained.total, student.trained_sizes[0], config.train
    in_engine, tower = size * (trained + student.frozen.total), size * student.frozen_tower
    whole, is_half = FLOAT * trained, size < FLOAT  # a half-precision gradient is added to a float32 one
    if not is_zero:
        fresh = size * (trained if is_half else largest)
        return StudentState(in_engine + tower, (2 + is_half) * whole, size * trained * (ranks > 1), whole, fresh)
    share, reducing = whole / ranks, size * (largest + 2 * min(MAX_BUCKET[device.type], trained))
    state = StudentState(in_engine + tower, 3 * share, 0, share, reducing + share * (not is_half), share)
    if train.zero_stage == 1 and is_half:
        state = state._replace(buffers=whole, summed=size * trained, in_backward=size * trained + whole)
    elif train.zero_stage == 1:
        state = state._replace(summed=whole, in_backward=max(share, reducing))
    elif train.zero_stage == 3:
        gathered = min(in_engine, size * (_KEPT_GATHERED + _PREFETCHED + student.head))
        stepping = min(share, FLOAT * _SUB_GROUP)
        state = StudentState(in_engine / ranks + tower, 3 * share, share, 0, reducing, stepping, gathered)
    if not train.offload_optimizer:
        return state
    state = state._replace(optimizer=0, in_update=0, on_host=5 * share)  # with the gradient, and its sum so far
    return state if train.zero_stage == 1 else state._replace(buffers=0, summed=0, in_backward=reducing)


def teacher_weights(
    workload: Workload, config: Config, places: Mapping[str, Placement], own: torch.device, ranks: int
) -> Counter[torch.device | str]:
    """One rank's, by device. `own` is its student's."""
    held: Counter[torch.device | str] = Counter()
    for role in {(workload.identities[role], place): role for role, place in places.items()}.values():
        for device, size in _of_teacher(workload, config, role, places[role], own, ranks):
            held[HOST if device.type != own.type else device] += int(size)
    return held


def _of_teacher(
    workload: Workload, config: Config, role: str, place: Placement, own: torch.device, ranks: int
) -> Iterator[tuple[torch.device, float]]:
    teacher, rate = workload.teachers[role], config.all_teachers[role].update_rate
    size, is_beside = teacher.itemsize, role in workload.copies and place.device == own
    # A copy has its own weights where the student trains them, or has partitioned them in another way.
    shares_other = is_beside and config.train.zero_stage < 3
    shares_large = shares_other or (is_beside and place.is_sharded and not place.homes)
    averaged = size + FLOAT * bool(rate and rate < 1 and size < FLOAT)
    large = averaged * teacher.trained.large + size * teacher.frozen.large * (not shares_large)
    other = averaged * teacher.trained.other + size * teacher.frozen.other * (not shares_other)
    yield place.device, other + size * teacher.frozen_tower * (role not in workload.copies)
    for home in place.homes or [place.device]:
        yield home, large / max(1, len(place.homes)) / (ranks if place.is_sharded else 1)
    if place.device != own:
        yield own, size * teacher.head
