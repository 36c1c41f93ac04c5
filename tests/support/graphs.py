"""Stand-ins for CUDA graphs, and a count of their use. As a script, it is `opsd train` with that count."""

import sys

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from opsd.cli import main
from opsd.rollout.native import engine as native_engine
from opsd.rollout.native.backends import build_runner
from opsd.rollout.native.cuda_graphs import CudaGraphs
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the recorded operations on the same memory, and runs no Python between."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._schema.is_mutable and isinstance(args[0], Tensor):
            self.overwritten.append((args[0], args[0].clone()))
        # Paged attention would overwrite the step's keys, which nothing could undo. Its query stands in for its result.
        is_attention = function.namespace in ("opsd", "opsd_tests")
        result = (
            args[1].clone(memory_format=torch.contiguous_format) if is_attention else function(*args, **kwargs or {})
        )
        assert all(isinstance(each, torch.Tensor | None) for each in tree_leaves(result)), f"{function} reads a value"
        assert "lift_fresh" not in str(function), "a tensor is made from Python's numbers, so on the host"
        # A graph knows addresses only, so a weight that has moved since is read where it was.
        held = tree_map(lambda each: each.data if isinstance(each, torch.nn.Parameter) else each, (args, kwargs or {}))
        self.operations.append((function, *held, result))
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


def record_on_tape(work):
    with Tape() as tape:
        output = work()
    for tensor, before in reversed(tape.overwritten):  # a real recording runs nothing
        tensor.copy_(before)
    return lambda: tape.replay(output)


class CountedGraphs(CudaGraphs):
    """Real ones on a GPU, and tapes on a CPU."""

    def __init__(self, device):
        super().__init__(device)
        self.recordings = self.replays = 0

    def record(self, work):
        replay = super().record(work) if self._device.type == "cuda" else record_on_tape(work)
        self.recordings += 1

        def counted():
            self.replays += 1
            return replay()

        return counted


class OpaqueAttention(TorchPagedAttention):
    """Like Triton's, it is one operation that takes padded rows and finds the pool for itself."""

    loaded = None

    def load(self, pool, layout, heads):
        super().load(pool, layout, heads)
        OpaqueAttention.loaded, self.rows = self, len(layout.splits)

    def __call__(self, layer, query, key, value, scale):
        return _attend(layer, query, key, value, scale)


@torch.library.custom_op("opsd_tests::attend", mutates_args=())
def _attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    own = OpaqueAttention.loaded
    output = TorchPagedAttention.__call__(own, layer, *(each[: own.rows] for each in (query, key, value)), scale)
    return pad(output, (0, 0, 0, 0, 0, len(query) - own.rows))


def counting_runner(backbone, wants_graphs=True):
    """On a GPU, opsd must have chosen Triton's kernels and graphs by itself."""
    chosen = build_runner(backbone, wants_graphs)
    assert (chosen.graphs is not None) == (backbone.device.type == "cuda")
    return ModelRunner(
        backbone, chosen.attention if chosen.graphs else OpaqueAttention(), CountedGraphs(backbone.device)
    )


def train_and_count():
    runners = []
    native_engine.build_runner = lambda *arguments: runners.append(counting_runner(*arguments)) or runners[-1]
    main(["train", *sys.argv[1:]])
    (graphs,) = (runner.graphs for runner in runners)
    print(f"Graphs: {graphs.recordings} recorded, {graphs.replays} replayed")


if __name__ == "__main__":
    train_and_count()
