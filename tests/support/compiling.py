"""Quick stand-ins for Inductor, behind the real Dynamo and AOTAutograd."""

import torch

from opsd.models.layers import compiling


def count_compilations(monkeypatch, fails_after=None):
    """Compile without generating kernels, and return a list that gains each graph.

    With `fails_after`, the compiler fails once it has made so many.
    """
    graphs = []

    def backend(graph, inputs):
        if len(graphs) == fails_after:
            raise RuntimeError("No working C compiler found")
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(compiling, "_inductor", backend)
    return graphs
