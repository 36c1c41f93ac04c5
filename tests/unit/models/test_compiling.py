"""The shared way to compile, try and fall back."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from opsd.models.layers.compiling import Compiler, mark_rows_dynamic
from tests.support.compiling import count_compilations


def says_whether_compiled(values):
    return values + torch.compiler.is_compiling()


def test_each_compiled_form_has_its_own_limit_of_variants(monkeypatch, caplog):
    graphs = count_compilations(monkeypatch)
    compiler = Compiler("Unfused")
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (2, 3):
            compiled = compiler.compile(says_whether_compiled)
            assert compiled(torch.zeros(width)).all()
        assert len(graphs) == 2 and not compiler.has_failed
        assert not compiled(torch.zeros(4)).any()
    assert caplog.text.count("Unfused: ") == 1


def test_after_a_failure_what_has_compiled_stays_in_use(monkeypatch, caplog):
    count_compilations(monkeypatch, fails_after=1)
    compiled = Compiler("Unfused").compile(says_whether_compiled)

    def is_compiled(*shape):
        values = torch.zeros(shape)
        mark_rows_dynamic(values)
        return bool(compiled(values).all())

    shapes = [(5, 2), (5, 3), (7, 2), (5, 4)]
    assert [is_compiled(*shape) for shape in shapes] == [True, False, True, False]
    assert caplog.text.count("Unfused: No working C compiler found") == 1


def test_a_call_outlasts_another_threads_compilation(monkeypatch):
    """The flag of tracing is made global here, as it is in torch 2.11."""
    count_compilations(monkeypatch)
    tracing = threading.Event()
    monkeypatch.setattr(torch.fx._symbolic_trace, "is_fx_symbolic_tracing", tracing.is_set)
    compiled = Compiler("Unfused").compile(says_whether_compiled)
    compiled(torch.zeros(2))
    with ThreadPoolExecutor(1) as thread:
        with torch._dynamo.convert_frame.compile_lock:
            tracing.set()
            result = thread.submit(compiled, torch.zeros(2))
            wait([result], timeout=0.2)  # a call that does not wait has failed by then
            tracing.clear()
        assert result.result().all()


@pytest.mark.parametrize(("found", "passes"), [(1.001, True), (1.1, False), (torch.nan, False)])
def test_a_trial_passes_only_within_its_tolerance(caplog, found, passes):
    expected = {"loss": torch.tensor(1.0)}
    assert Compiler("Unfused").passes(lambda: {"loss": torch.tensor(found)}, expected, 0.01) == passes
    assert ("the compiled loss is not" in caplog.text) != passes


def test_a_kernel_that_raises_fails_the_trial_unless_memory_ran_out(caplog):
    def trial(error):
        raise error

    with pytest.raises(torch.OutOfMemoryError):
        Compiler("Unfused").passes(lambda: trial(torch.OutOfMemoryError("CUDA out of memory")), {}, 0.01)
    assert not Compiler("Unfused").passes(lambda: trial(RuntimeError("no kernel image")), {}, 0.01)
    assert "Unfused: no kernel image" in caplog.text
