"""A stand-in for CUDA graphs, and a count of their use. As a script, it is `opsd train` with that count."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from opsd.cli import main
from opsd.rollout.decoding import CudaGraphs, record_cuda_graph


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the recorded operations on the same memory, and runs no Python between."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert all(isinstance(each, torch.Tensor | None) for each in tree_leaves(result)), f"{function} reads a value"
        assert "lift_fresh" not in str(function), "a tensor is made from Python's numbers, so on the host"
        self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self, output):
        fresh = {}

        def current(each):
            return fresh.get(id(each), each)

        for function, args, kwargs, result in self.operations:
            args, kwargs = tree_map(current, (args, kwargs))
            made = zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True)
            fresh.update({id(old): new for old, new in made if old is not None})
        return output.copy_(fresh[id(output)])


def record_on_tape(work, device):
    work()
    with Tape() as tape:
        output = work()
    return lambda: tape.replay(output)


@dataclass
class CountedRecorder:
    record: Callable
    recordings: int = 0
    replays: int = 0

    @classmethod
    def of(cls, graphs, device):
        """On a GPU, the recorder that opsd chose, which must be the real one. On a CPU, the tape."""
        assert graphs.recorder is (record_cuda_graph if device.type == "cuda" else None)
        return cls(graphs.recorder or record_on_tape)

    def __call__(self, work, device):
        replay = self.record(work, device)
        self.recordings += 1

        def counted():
            self.replays += 1
            return replay()

        return counted


def train_and_count():
    choose, recorders = CudaGraphs.for_backbone, []

    def counting(backbone, wanted):
        recorders.append(CountedRecorder.of(choose(backbone, wanted), backbone.device))
        return CudaGraphs(recorders[-1])

    CudaGraphs.for_backbone = counting
    main(["train", *sys.argv[1:]])
    print(f"Graphs: {sum(r.recordings for r in recorders)} recorded, {sum(r.replays for r in recorders)} replayed")


if __name__ == "__main__":
    train_and_count()
