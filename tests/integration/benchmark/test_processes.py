"""A measurement that fails or hangs must lose nothing but itself."""

import os
import time
from functools import partial

import pytest

from scripts.benchmarks.processes import MeasurementFailed, Worker, Workers


def test_results_that_came_before_a_failure_are_kept():
    results = Worker().results(partial(map, int), ["1", "2", "three"])
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(MeasurementFailed, match="status 1"):
        next(results)


def test_a_worker_that_takes_too_long_is_stopped():
    with pytest.raises(MeasurementFailed, match=r"stopped after 0\.5 s"):
        Worker(timeout=0.5).result(time.sleep, 600)


def test_each_task_gets_a_process_of_its_own_which_is_gone_afterwards():
    workers = Workers()
    workers.start_ahead(("json",))
    workers.wait_for_imports()
    ids = {workers.take(("json",)).result(os.getpid) for _ in range(2)}
    assert len(ids) == 2
    for process_id in ids:
        with pytest.raises(ProcessLookupError):
            os.kill(process_id, 0)
