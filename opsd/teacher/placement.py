"""Chooses each rank's teacher device, as a pure function of the node's topology."""

from dataclasses import dataclass

import torch

from opsd.distributed import Topology
from opsd.errors import UserError


@dataclass(frozen=True)
class Placement:
    device: torch.device
    reason: str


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


def _complement(topology: Topology, local_rank: int) -> Placement:
    gpus = [torch.device("cuda", index) for index in range(topology.gpus)]
    if free := [gpu for gpu in gpus if gpu not in topology.students]:
        return Placement(free[local_rank % len(free)], "a GPU that holds no student")
    following = topology.students[(local_rank + 1) % len(topology.students)]
    if following == topology.students[local_rank]:
        return Placement(following, "colocated, as there is no other device")
    return Placement(following, "the next rank's GPU")
