"""Compares the divergence that `torch.compile` fuses with the plain one."""

from functools import partial

import torch

from opsd.models.layers.head import Head
from opsd.objectives.compiling import _Compiled
from tests.support.spans import loss_of

TOKENS = 11
# Keys of `loss`, one set for each branch of the compiled functions.
DIVERGENCES = [{"beta": 0}, {"beta": 0.5}, {"beta": 1}, {"clip": 0.05}, {"top_k": 5, "top_k_tail": True}]


def assert_compiled_equals_plain(monkeypatch, caplog, divergence, device, chunk_tokens=7):
    """A shorter last chunk makes torch compile once more, for any number of tokens."""
    if device.type == "cpu":  # traced and rewritten in the same way, without half a minute in a C++ compiler
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    torch.compiler.reset()
    _Compiled.of.cache_clear()
    torch.manual_seed(0)
    hidden, head, teacher_hidden, teacher_head = (
        torch.randn(rows, 8, device=device, requires_grad=True) for rows in (TOKENS, 50, TOKENS, 50)
    )

    def values_and_gradients(compiled):
        settings = divergence | {"compile": compiled, "chunk_tokens": chunk_tokens}
        loss, stats = loss_of(hidden, Head(head), teacher_hidden, Head(teacher_head), torch.ones(TOKENS), **settings)
        return stats.divergence, stats.metrics, torch.autograd.grad(loss, (hidden, head))

    torch.testing.assert_close(values_and_gradients(True), values_and_gradients(False), rtol=1e-4, atol=1e-4)
    # A variant has a function of its own, beside the plain divergence that gives the metrics.
    assert _Compiled.of.cache_info().currsize == (1 if "beta" in divergence else 2)
    assert "torch.compile" not in caplog.text
