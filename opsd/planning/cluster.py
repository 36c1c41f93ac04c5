"""The devices that a plan is for."""

from dataclasses import dataclass

from opsd.distributed import Topology


@dataclass(frozen=True)
class Cluster:
    node: Topology
    ranks: int  # on all nodes
    memory: float  # bytes of one device
    has_launcher_options: bool = False

    @property
    def has_gpus(self) -> bool:
        return self.node.students[0].type == "cuda"
