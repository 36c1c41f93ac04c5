"""Each device's peak in a run's worst step, in which every prompt and every completion is the longest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from opsd.config import Config
from opsd.planning.breakdown import Parts, added
from opsd.planning.cluster import Cluster
from opsd.planning.phases import Rank
from opsd.planning.workload import Workload

_RESERVE = 0.1  # of the tensors' bytes: for the allocator's gaps, the pool of CUDA graphs, and the plan's own error
GPU_OVERHEAD = 2e9  # bytes: CUDA's context, the kernels' code, NCCL's buffers and cuBLAS's workspaces


@dataclass(frozen=True)
class Peak:
    phase: str
    parts: Parts

    @property
    def total(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Plan:
    devices: Mapping[torch.device, Peak]  # of one node
    phases: Mapping[str, float]  # each one's bytes, on the device where it takes most
    host: float  # bytes of tensors on one node
    memory: float

    @property
    def peak(self) -> float:
        return max(each.total for each in self.devices.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.memory


def estimate(workload: Workload, config: Config, cluster: Cluster) -> Plan:
    """On CPU ranks, the one device stands for a single rank's share of the memory."""
    count = len(cluster.node.students)
    ranks = [Rank(workload, config, cluster, number) for number in range(count if cluster.node.gpus else 1)]
    standing: Counter[torch.device | str] = sum((rank.teachers for rank in ranks), Counter())
    visiting: Counter[torch.device] = sum((rank.work_elsewhere() for rank in ranks), Counter())
    phases: dict[torch.device, dict[str, Parts]] = {
        device: {"teacher": {}} for device in standing if isinstance(device, torch.device)
    }
    phases |= {rank.device: dict(rank.phases()) for rank in ranks}
    peaks: dict[torch.device, Peak] = {}
    worst: dict[str, float] = {}
    for device in sorted(phases, key=lambda device: device.index or 0):
        others = {"teachers": standing[device], "activations": visiting[device]}
        moments = [_with_reserve(phase, added(parts, others), device) for phase, parts in phases[device].items()]
        peaks[device] = max(moments, key=lambda moment: moment.total)
        for moment in moments:
            worst[moment.phase] = max(worst.get(moment.phase, 0), moment.total)
    return Plan(peaks, worst, ranks[0].on_host(count), cluster.memory)


def _with_reserve(phase: str, tensors: Parts, device: torch.device) -> Peak:
    reserve = _RESERVE * sum(tensors.values())
    if device.type == "cuda":
        reserve += GPU_OVERHEAD
    return Peak(phase, {**tensors, "reserve": reserve})
