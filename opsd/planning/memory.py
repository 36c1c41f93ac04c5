"""Each device's peak memory in a run's worst step, in which every prompt and every completion is the longest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from opsd.config import Config
from opsd.planning.breakdown import Breakdown, add_breakdowns
from opsd.planning.cluster import Cluster
from opsd.planning.phases import RankMemory
from opsd.planning.workload import Workload

# The fraction of the tensors' bytes that is added for the allocator's gaps, the CUDA graphs and the estimate's error.
_RESERVE_FRACTION = 0.1
GPU_OVERHEAD = 2e9  # bytes for CUDA's context, the kernels' code, NCCL's buffers and cuBLAS's workspaces


@dataclass(frozen=True)
class Peak:
    """A device's peak memory in one phase of a step, such as "sample" or "backward"."""

    phase: str
    parts: Breakdown

    @property
    def total(self) -> float:
        """The bytes of all parts together."""
        return sum(self.parts.values())


@dataclass(frozen=True)
class Plan:
    """The estimated memory of a run, in bytes.

    Attributes:
        devices: The highest peak of each device of one node.
        phases: The peak of each phase, on the device where that is highest.
        host: The tensors in one node's host memory.
        memory: What one device has available.
    """

    devices: Mapping[torch.device, Peak]
    phases: Mapping[str, float]
    host: float
    memory: float

    @property
    def peak(self) -> float:
        """The highest number of bytes that any device needs in any phase."""
        return max(peak.total for peak in self.devices.values())

    @property
    def fits(self) -> bool:
        """Whether every device's peak is within its memory."""
        return self.peak <= self.memory


def estimate(workload: Workload, config: Config, cluster: Cluster) -> Plan:
    """Estimate the peak memory of each device of a node, and of each phase of a step, under a config without `auto`.

    For CPU ranks the result has one device, which stands for a single rank's share of the memory.
    """
    num_local_ranks = len(cluster.node.students)
    num_planned_ranks = num_local_ranks if cluster.node.gpus else 1
    ranks = [RankMemory(workload, config, cluster, local_rank) for local_rank in range(num_planned_ranks)]

    # A teacher may be on another GPU than its rank's student, so these are summed over the ranks, by device.
    teacher_weights: Counter[torch.device | str] = Counter()
    teacher_activations: Counter[torch.device] = Counter()
    for rank in ranks:
        teacher_weights += rank.teacher_weights
        teacher_activations += rank.activations_on_other_gpus()

    phases_by_device: dict[torch.device, dict[str, Breakdown]] = {}
    for teacher_device in teacher_weights:
        if isinstance(teacher_device, torch.device):
            phases_by_device[teacher_device] = {"teacher": {}}  # the only phase of a device without a student
    for rank in ranks:
        phases_by_device[rank.device] = dict(rank.phases())

    peak_by_device: dict[torch.device, Peak] = {}
    bytes_by_phase: dict[str, float] = {}
    for device in sorted(phases_by_device, key=lambda device: device.index or 0):
        teachers = {"teachers": teacher_weights[device], "activations": teacher_activations[device]}
        peaks = []
        for phase, breakdown in phases_by_device[device].items():
            peak = _with_reserve(phase, add_breakdowns(breakdown, teachers), device)
            peaks.append(peak)
            bytes_by_phase[phase] = max(bytes_by_phase.get(phase, 0), peak.total)
        peak_by_device[device] = max(peaks, key=lambda peak: peak.total)
    return Plan(peak_by_device, bytes_by_phase, ranks[0].host_bytes(num_local_ranks), cluster.memory)


def _with_reserve(phase: str, tensors: Breakdown, device: torch.device) -> Peak:
    """Return a phase's peak: its tensors, plus a safety margin in proportion to them and a GPU's fixed overhead."""
    reserve = _RESERVE_FRACTION * sum(tensors.values())
    if device.type == "cuda":
        reserve += GPU_OVERHEAD
    return Peak(phase, {**tensors, "reserve": reserve})
