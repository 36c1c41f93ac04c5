"""Bytes of what a rank holds for the models themselves: weights, gradients and the optimizer's state."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from opsd.config import Config
from opsd.distributed import MAX_BUCKET
from opsd.planning.breakdown import FLOAT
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
    """Return the bytes that one rank's engine holds. Gradients are added up in float32, whatever the weights' type."""
    size = student.itemsize
    is_half = size < FLOAT
    stage = config.train.zero_stage
    trained = student.trained.total
    largest = student.trained_sizes[0]
    in_engine = size * (trained + student.frozen.total)
    tower = size * student.frozen_tower
    whole = FLOAT * trained  # one float32 value for each weight that trains
    if not is_zero:
        fresh = size * (trained if is_half else largest)
        return StudentState(in_engine + tower, (2 + is_half) * whole, size * trained * (ranks > 1), whole, fresh)

    share = whole / ranks
    in_transit = largest + 2 * min(MAX_BUCKET[device.type], trained)  # elements of gradients, while they are reduced
    reducing = size * in_transit
    if stage == 3:
        weights = in_engine / ranks + tower
        gathered = min(in_engine, size * (_KEPT_GATHERED + _PREFETCHED + student.head))
        if config.train.offload_optimizer:
            # The host has the masters, two moments, the gradient and its sum so far.
            return StudentState(weights, 0, 0, 0, reducing, gathered=gathered, on_host=5 * share)
        return StudentState(weights, 3 * share, share, 0, reducing, min(share, FLOAT * _SUB_GROUP), gathered)

    weights = in_engine + tower
    if config.train.offload_optimizer:
        # The host has the masters, two moments, the gradient, and the new weights on their way back.
        on_host = 4 * share + size * trained / ranks
        if stage == 1:  # the whole sum stays on the device, and is reduced in float32 after the last micro-batch
            summed: float = whole
            in_backward = FLOAT * in_transit + share * is_half
        elif is_half:  # the rank's partition of the sum stays on the device until the last micro-batch has ended
            summed = share
            in_backward = reducing
        else:  # only float32 gradients are added up on the host
            summed = 0
            in_backward = reducing
            on_host += share
        return StudentState(weights, 0, size * largest, summed, in_backward, on_host=on_host)
    if stage == 2:
        return StudentState(weights, 3 * share, 0, share, reducing + share * (not is_half), share)
    if is_half:
        return StudentState(weights, 3 * share, whole, size * trained, size * trained + whole, share)
    return StudentState(weights, 3 * share, 0, whole, max(share, reducing), share)


def teacher_weights(
    workload: Workload, config: Config, places: Mapping[str, Placement], own: torch.device, ranks: int
) -> Counter[torch.device | str]:
    """One rank's, by device. `own` is its student's."""
    held: Counter[torch.device | str] = Counter()
    loaded_bases = set()
    for role in {(workload.identities[role], place): role for role, place in places.items()}.values():
        base = workload.bases[role], places[role]
        follows_another = base in loaded_bases and role not in workload.copies
        loaded_bases.add(base)
        for device, size in _of_teacher(workload, config, role, places[role], own, ranks, follows_another):
            held[HOST if device.type != own.type else device] += int(size)
    return held


def _of_teacher(
    workload: Workload,
    config: Config,
    role: str,
    place: Placement,
    own: torch.device,
    ranks: int,
    follows_another: bool,
) -> Iterator[tuple[torch.device, float]]:
    """Yield a teacher's bytes by device. With `follows_another`, an earlier one in its place holds its base."""
    teacher, rate = workload.teachers[role], config.all_teachers[role].update_rate
    size, is_beside = teacher.itemsize, role in workload.copies and place.device == own
    # A copy has its own weights where the student trains them, or has partitioned them in another way.
    shares_other = follows_another or (is_beside and config.train.zero_stage < 3)
    shares_large = shares_other or (is_beside and place.is_sharded and not place.homes)
    averaged = size + FLOAT * bool(rate and rate < 1 and size < FLOAT)
    large = averaged * teacher.trained.large + size * teacher.frozen.large * (not shares_large)
    other = averaged * teacher.trained.other + size * teacher.frozen.other * (not shares_other)
    adapter = size * teacher.frozen_adapter.total * shares_large  # which is never shared
    tower = size * teacher.frozen_tower * (role not in workload.copies and not follows_another)
    yield place.device, other + adapter + tower
    for home in place.homes or [place.device]:
        yield home, large / max(1, len(place.homes)) / (ranks if place.is_sharded else 1)
    if place.device != own:
        yield own, size * teacher.head
