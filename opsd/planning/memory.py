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

_RESERVE = 0.1  # of the tensors' bytes: for the allocator's gaps, CUDA's context and NCCL's buffers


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
    peaks, worst = dict[torch.device, Peak](), dict[str, float]()
    for device, own in sorted(phases.items(), key=lambda item: item[0].index or 0):
        for phase, parts in own.items():
            whole = added(parts, {"teachers": standing[device], "activations": visiting[device]})
            peak = Peak(phase, whole | {"reserve": _RESERVE * sum(whole.values())})
            peaks[device] = max(peaks.get(device, peak), peak, key=lambda each: each.total)
            worst[phase] = max(worst.get(phase, 0), peak.total)
    return Plan(peaks, worst, ranks[0].on_host(count), cluster.memory)
