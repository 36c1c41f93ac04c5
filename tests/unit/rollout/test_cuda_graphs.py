"""Recording a graph where memory is short."""

import weakref

import pytest
import torch

from opsd.rollout.native.cuda_graphs import CudaGraphs

CPU = torch.device("cpu")


def test_the_cache_is_emptied_before_each_recording_for_which_the_pool_is_new_or_grows(monkeypatch):
    events = []
    graphs = CudaGraphs(CPU)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty"))
    monkeypatch.setattr(graphs, "record", lambda work: events.append("record") or (lambda: events.append("replay")))

    def events_of(rows):
        events.clear()
        graphs.run(rows, lambda: events.append("work"))
        return " ".join(events)

    assert events_of(16) == "work empty record"
    assert events_of(16) == "replay"
    assert events_of(8) == "work record"
    assert events_of(32) == "work empty record"
    graphs.drop_if_moved("other addresses")
    assert events_of(8) == "work empty record"


def test_a_recording_that_runs_out_of_memory_ends_the_graphs_and_not_the_run(monkeypatch, caplog):
    replays = []

    def record_only_one(work):
        if replays:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

        def replay():
            return work()

        replays.append(weakref.ref(replay))
        return replay

    graphs = CudaGraphs(CPU)
    monkeypatch.setattr(graphs, "record", record_only_one)
    sizes = [8, 16, 16, 8]
    assert [len(graphs.run(rows, torch.ones(rows).clone)) for rows in sizes] == sizes
    assert caplog.text.count("without CUDA graphs") == 1 and "out of memory" in caplog.text
    assert replays[0]() is None  # so its pool is freed


@pytest.fixture
def one_spare_gigabyte(device):
    if device.type == "cpu":
        pytest.skip("CUDA's allocator cannot be rehearsed")
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved(device) + 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(device).total_memory, device)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("recorded_bytes", "fails"), [(600 * 2**20, False), (2**31, True)])
def test_a_recording_gets_the_idle_memory_and_work_goes_on_if_that_is_too_little(
    device, one_spare_gigabyte, recorded_bytes, fails
):
    """The first run of the work leaves 600 MiB idle in the cache, and there is no room for as much again."""

    def work():
        size = recorded_bytes if torch.cuda.is_current_stream_capturing() else 600 * 2**20
        return torch.ones(size, dtype=torch.uint8, device=device)[:8].sum()

    graphs = CudaGraphs(device)
    assert [graphs.run(8, work).item() for _ in range(2)] == [8, 8]
    assert graphs.have_failed == fails
