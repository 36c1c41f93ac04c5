"""The devices that a plan is made for."""

from dataclasses import dataclass

from opsd.distributed import Topology


@dataclass(frozen=True)
class Cluster:
    """A set of identical nodes to plan a run for.

    Attributes:
        node: The devices of one node.
        ranks: The number of ranks on all nodes together.
        memory: The bytes that one device has.
        has_launcher_options: Whether the launcher was given DeepSpeed options, which makes even one rank use ZeRO.
    """

    node: Topology
    ranks: int
    memory: float
    has_launcher_options: bool = False

    @property
    def has_gpus(self) -> bool:
        """Whether the students run on GPUs, and not on CPUs."""
        return self.node.students[0].type == "cuda"
