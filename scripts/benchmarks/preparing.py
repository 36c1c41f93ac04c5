"""Does all that need not be timed before anything is: checkpoints, imports and compilation, side by side."""

import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scripts.benchmarks.catalogue import Benchmark
from scripts.benchmarks.pairs import Pair, Paths
from scripts.benchmarks.processes import MeasurementFailed, Workers
from scripts.benchmarks.trainers import OPSD_MODULES, TRL_MODULES, measure_opsd
from scripts.benchmarks.workloads import Profiling, Workload

# The last layer is compiled in a form of its own.
_STAND_IN_LAYERS = 2


@dataclass
class Checkpoints:
    """Writes each pair's checkpoints once."""

    folder: Path
    workers: Workers
    layers: int | None = None
    _written: dict[str, Paths] = field(default_factory=dict)

    def of(self, pair: Pair) -> Paths:
        if pair.name not in self._written:
            self._written[pair.name] = self.workers.take().result(pair.write, self.folder / pair.name, self.layers)
        return self._written[pair.name]


def prepare(benchmarks: Sequence[Benchmark], checkpoints: Checkpoints, profiling: Profiling, with_trl: bool) -> None:
    """Start every trainer's process, write the checkpoints, and fill the compilers' caches."""
    workers = checkpoints.workers
    by_pair: dict[Pair, Workload] = {}
    for benchmark in benchmarks:
        if benchmark.pair and benchmark.times_trainers:
            by_pair[benchmark.pair] = benchmark.workload
            workers.start_ahead(OPSD_MODULES)
            if with_trl:
                workers.start_ahead(TRL_MODULES)
    with ThreadPoolExecutor(2 * len(by_pair) + 1) as pool:
        tasks: list[Future[Any]] = [pool.submit(checkpoints.of, pair) for pair in by_pair]
        for pair, workload in by_pair.items():
            if pair.takes_layers:
                folder = checkpoints.folder / f"{pair.name}-stand-in"
                tasks.append(pool.submit(workers.take().result, _compile, pair, workload, folder, profiling))
    for task in tasks:
        try:
            task.result()
        except MeasurementFailed as failure:  # each workload does what is missing in its own turn
            print(f"A preparation failed: {failure}.", file=sys.stderr)
    workers.wait_for_imports()


def _compile(pair: Pair, workload: Workload, folder: Path, profiling: Profiling) -> None:
    """Measure a little work on few layers of the real widths, which leaves their kernels in the caches on disk."""
    student, teacher = pair.write(folder, _STAND_IN_LAYERS)
    stand_in = replace(workload, student=student, teacher=teacher, prompts=2, samples=2, new_tokens=16, steps=1)
    stand_in = replace(stand_in, warm_up_tokens=None)
    list(measure_opsd(stand_in, folder / "opsd", stand_in.write_rows(folder), profiling))
    shutil.rmtree(folder)
