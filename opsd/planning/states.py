"""The bytes that one rank needs for its models' weights, gradients and optimizer state, under DDP and ZeRO."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from opsd.config import Config
from opsd.distributed import MAX_BUCKET_ELEMENTS
from opsd.planning.breakdown import FLOAT32_BYTES
from opsd.planning.profile import Profile
from opsd.planning.workload import Workload
from opsd.teacher import TeacherPlacement

HOST = "host"  # stands for host memory among the devices

# These three follow from DeepSpeed's defaults for ZeRO-3, and are in elements.
# A weight stays gathered if it is needed again within 1e9 elements. The backward pass runs in reverse, so that is true
# of the last 5e8 elements of the forward pass.
_KEPT_GATHERED = 500_000_000
_PREFETCHED = 50_000_000
_SUB_GROUP = 1_000_000_000  # the optimizer steps this many at a time


class StudentState(NamedTuple):
    """The bytes that the student's training engine takes on one rank. All but `on_host` are on its device.

    Attributes:
        weights: The weights.
        optimizer: The float32 master weights and the Adam moments.
        buffers: The gradient buffers that the engine never frees.
        summed: The accumulated gradients, which exist from the end of an update's first micro-batch on.
        in_backward: Further gradients that exist by the end of a backward pass.
        in_update: Further gradients that exist while the optimizer steps.
        gathered: The whole weights that ZeRO-3 has gathered during a forward or backward pass.
        on_host: All that is offloaded to host memory.
    """

    weights: float
    optimizer: float = 0
    buffers: float = 0
    summed: float = 0
    in_backward: float = 0
    in_update: float = 0
    gathered: float = 0
    on_host: float = 0


def student_state(student: Profile, config: Config, ranks: int, device: torch.device, is_zero: bool) -> StudentState:
    """Estimate the bytes of the student's weights, gradients and optimizer state on one rank.

    `is_zero` says whether the run uses DeepSpeed, or else DDP. Both accumulate gradients in float32, whatever the
    weights' dtype.
    """
    if not is_zero:
        return _ddp_state(student, ranks)
    # The gradients that are in flight while they are reduced: the largest weight's, and two buckets.
    in_flight_elements = student.trained_sizes[0] + 2 * min(MAX_BUCKET_ELEMENTS[device.type], student.trained.total)
    if config.train.zero_stage == 3:
        return _stage_3_state(student, ranks, in_flight_elements, config.train.offload_optimizer)
    if config.train.offload_optimizer:
        return _offloaded_stage_1_or_2_state(student, ranks, in_flight_elements, config.train.zero_stage)
    return _stage_1_or_2_state(student, ranks, in_flight_elements, config.train.zero_stage)


def _ddp_state(student: Profile, ranks: int) -> StudentState:
    """Estimate the student's state on one rank under DDP, where nothing is partitioned."""
    is_half_precision = student.itemsize < FLOAT32_BYTES
    float32_copy = FLOAT32_BYTES * student.trained.total  # the bytes of one float32 value per trained weight
    gradient_bytes = student.itemsize * student.trained.total
    largest_gradient_bytes = student.itemsize * student.trained_sizes[0]
    return StudentState(
        weights=_unpartitioned_weight_bytes(student),
        optimizer=(3 if is_half_precision else 2) * float32_copy,  # a float32 weight is its own master
        buffers=gradient_bytes if ranks > 1 else 0,  # DDP's buckets
        summed=float32_copy,
        # Autograd adds each float32 gradient to the sum at once, but half-precision ones stay until the end.
        in_backward=gradient_bytes if is_half_precision else largest_gradient_bytes,
    )


def _stage_1_or_2_state(student: Profile, ranks: int, in_flight_elements: int, stage: int) -> StudentState:
    """Estimate the student's state on one rank under ZeRO-1 or ZeRO-2, with the optimizer on the device.

    `in_flight_elements` counts the gradients that are being reduced at any moment.
    """
    is_half_precision = student.itemsize < FLOAT32_BYTES
    float32_copy = FLOAT32_BYTES * student.trained.total  # the bytes of one float32 value per trained weight
    partition = float32_copy / ranks
    in_flight_bytes = student.itemsize * in_flight_elements
    state = StudentState(weights=_unpartitioned_weight_bytes(student), optimizer=3 * partition, in_update=partition)

    if stage == 2:
        in_backward = in_flight_bytes if is_half_precision else in_flight_bytes + partition
        return state._replace(summed=partition, in_backward=in_backward)
    if is_half_precision:
        gradient_bytes = student.itemsize * student.trained.total
        return state._replace(buffers=float32_copy, summed=gradient_bytes, in_backward=gradient_bytes + float32_copy)
    return state._replace(summed=float32_copy, in_backward=max(partition, in_flight_bytes))


def _offloaded_stage_1_or_2_state(student: Profile, ranks: int, in_flight_elements: int, stage: int) -> StudentState:
    """Estimate the student's state on one rank under ZeRO-1 or ZeRO-2, with the optimizer offloaded to the host.

    `in_flight_elements` counts the gradients that are being reduced at any moment.
    """
    is_half_precision = student.itemsize < FLOAT32_BYTES
    float32_copy = FLOAT32_BYTES * student.trained.total  # the bytes of one float32 value per trained weight
    partition = float32_copy / ranks
    in_flight_bytes = student.itemsize * in_flight_elements
    # The host has the masters, two moments, the gradient, and the new weights on their way back.
    on_host = 4 * partition + student.itemsize * student.trained.total / ranks
    state = StudentState(
        weights=_unpartitioned_weight_bytes(student),
        buffers=student.itemsize * student.trained_sizes[0],
        on_host=on_host,
    )

    if stage == 1:  # the whole sum stays on the device, and is reduced in float32 after the last micro-batch
        in_backward: float = FLOAT32_BYTES * in_flight_elements
        if is_half_precision:
            in_backward += partition
        return state._replace(summed=float32_copy, in_backward=in_backward)
    if is_half_precision:  # the rank's partition of the sum stays on the device until the last micro-batch has ended
        return state._replace(summed=partition, in_backward=in_flight_bytes)
    # Only float32 gradients are accumulated on the host.
    return state._replace(in_backward=in_flight_bytes, on_host=on_host + partition)


def _stage_3_state(student: Profile, ranks: int, in_flight_elements: int, offloads_optimizer: bool) -> StudentState:
    """Estimate the student's state on one rank under ZeRO-3, which partitions all weights but a frozen vision tower's.

    `in_flight_elements` counts the gradients that are being reduced at any moment.
    """
    engine_weight_bytes = student.itemsize * (student.trained.total + student.frozen.total)
    partition = FLOAT32_BYTES * student.trained.total / ranks  # the bytes of one rank's share of a float32 copy
    state = StudentState(
        weights=engine_weight_bytes / ranks + student.itemsize * student.frozen_tower,
        in_backward=student.itemsize * in_flight_elements,
        gathered=min(engine_weight_bytes, student.itemsize * (_KEPT_GATHERED + _PREFETCHED + student.head)),
    )
    if offloads_optimizer:  # the host has the masters, two moments, the gradient and its sum so far
        return state._replace(on_host=5 * partition)
    in_update = min(partition, FLOAT32_BYTES * _SUB_GROUP)
    return state._replace(optimizer=3 * partition, buffers=partition, in_update=in_update)


def _unpartitioned_weight_bytes(student: Profile) -> int:
    """Return the bytes of all of the student's weights, which every rank has below ZeRO-3."""
    return student.itemsize * (student.trained.total + student.frozen.total + student.frozen_tower)


def teacher_weight_bytes(
    workload: Workload,
    config: Config,
    placements: Mapping[str, TeacherPlacement],
    student_device: torch.device,
    ranks: int,
) -> Counter[torch.device | str]:
    """Return the bytes that one rank's teachers add to each device, or to `HOST`, counting shared weights once.

    `placements` says where each teacher is, by role.
    """
    # Teachers with the same weights and the same placement are loaded once.
    distinct_teachers = {(workload.identities[role], placement): role for role, placement in placements.items()}

    bytes_by_device: Counter[torch.device | str] = Counter()
    loaded_bases = set()
    for role in distinct_teachers.values():
        placement = placements[role]
        base = (workload.bases[role], placement)
        is_base_loaded = base in loaded_bases and role not in workload.student_copies
        loaded_bases.add(base)
        for device, size in _bytes_of_teacher(workload, config, role, placement, student_device, ranks, is_base_loaded):
            key = device if device.type == student_device.type else HOST
            bytes_by_device[key] += int(size)
    return bytes_by_device


def _bytes_of_teacher(
    workload: Workload,
    config: Config,
    role: str,
    placement: TeacherPlacement,
    student_device: torch.device,
    ranks: int,
    is_base_loaded: bool,
) -> Iterator[tuple[torch.device, float]]:
    """Yield the bytes that one teacher's weights add, as pairs of a device and a size. A device may come up twice.

    Frozen weights are free if the teacher shares them, either with the student or, if `is_base_loaded`, with an earlier
    teacher that has the same base model and placement.
    """
    teacher = workload.teachers[role]
    itemsize = teacher.itemsize
    is_student_copy = role in workload.student_copies
    is_beside_student = is_student_copy and placement.device == student_device
    # A copy of the student can share its frozen weights only if both are whole, or both are partitioned alike.
    shares_other = is_base_loaded or (is_beside_student and config.train.zero_stage < 3)
    shares_large = shares_other or (is_beside_student and placement.is_sharded and not placement.homes)

    # The weights that the student trains are never shared. A half-precision EMA also keeps them in float32.
    update_rate = config.all_teachers[role].update_rate
    trained_itemsize = itemsize
    if update_rate and update_rate < 1 and itemsize < FLOAT32_BYTES:
        trained_itemsize += FLOAT32_BYTES
    large_bytes = trained_itemsize * teacher.trained.large
    other_bytes = trained_itemsize * teacher.trained.other

    if shares_large:
        other_bytes += itemsize * teacher.frozen_adapter.total  # an adapter is never shared
    else:
        large_bytes += itemsize * teacher.frozen.large
    if not shares_other:
        other_bytes += itemsize * teacher.frozen.other
    if not is_student_copy and not is_base_loaded:
        other_bytes += itemsize * teacher.frozen_tower
    yield placement.device, other_bytes

    # Only the large weights are offloaded or sharded.
    storage_devices = placement.homes or [placement.device]
    num_shards = ranks if placement.is_sharded else 1
    for device in storage_devices:
        yield device, large_bytes / len(storage_devices) / num_shards
    if placement.device != student_device:  # the loss needs a copy of the LM head
        yield student_device, itemsize * teacher.head
