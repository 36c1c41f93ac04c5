"""Times opsd, beside TRL where it can do the same work. It uses a GPU if there is one.

Run it from the checkout: python -m scripts.benchmark [--profile] [WORKLOAD ...]. docs/performance.md has the figures.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from scripts.benchmarks.processes import MeasurementFailed, Workers
from scripts.benchmarks.workloads import Job, Profiling

if TYPE_CHECKING:  # every worker imports this file, and must hold no more than its own task needs
    from scripts.benchmarks.catalogue import Benchmark
    from scripts.benchmarks.preparing import Checkpoints


def main() -> int:
    import torch

    from scripts.benchmarks.preparing import Checkpoints, prepare

    options = parse_options()
    # Either signal must unwind the stack, which ends the workers. A shell's background job would ignore an interrupt.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    benchmarks = chosen_benchmarks(options)
    on_gpu = torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    with tempfile.TemporaryDirectory() as folder, closing(Workers(options.timeout)) as workers:
        checkpoints = Checkpoints(Path(folder), workers, options.layers)
        if on_gpu or options.miniatures:  # on a CPU, processes that wait would crowd the memory that is measured
            prepare(list(benchmarks.values()), checkpoints, profiling_of(benchmarks, options), options.trl)
        while options.wait_for and not options.wait_for.exists():
            time.sleep(0.2)
        print(f"torch {torch.__version__} on {machine}")
        failed = [name for name, benchmark in benchmarks.items() if not run(name, benchmark, checkpoints, options)]
    if failed:
        print(f"\nThese failed: {', '.join(failed)}.")
    return 1 if failed else 0


def run(name: str, benchmark: "Benchmark", checkpoints: "Checkpoints", options: argparse.Namespace) -> bool:
    """Print a benchmark's figures as they come, and return whether it ran to its end."""
    print(f"\n{name}", flush=True)
    start = time.perf_counter()
    try:
        workload = benchmark.workload
        if benchmark.pair:
            student, teacher = checkpoints.of(benchmark.pair)
            workload = replace(workload, student=student, teacher=teacher)
        with tempfile.TemporaryDirectory() as folder:
            job = Job(workload, Path(folder), checkpoints.workers, profiling_of([name], options), options.trl)
            for line in benchmark.measure(job):
                print(f"  {line}", flush=True)
    except MeasurementFailed as failure:
        print(f"  FAILED: {failure}.", flush=True)
        return False
    print(f"  Measuring took {time.perf_counter() - start:.0f} s.", flush=True)
    return True


def profiling_of(names: Iterable[str], options: argparse.Namespace) -> Profiling:
    """Return the most that any of these benchmarks is profiled."""
    if not options.profile:
        return Profiling.NONE
    if options.switches_in and options.switches_in not in names:
        return Profiling.WITHOUT_SWITCHES
    return Profiling.WHOLE


def parse_options() -> argparse.Namespace:
    from opsd.config import build_config
    from opsd.errors import UserError
    from scripts.benchmarks.catalogue import BENCHMARKS, CPU_DEFAULTS, GPU_DEFAULTS

    table = "\n".join(f"  {name:<20}{benchmark.description}" for name, benchmark in BENCHMARKS.items())
    defaults = f"The default is {', '.join(CPU_DEFAULTS)} on a CPU,\nand {', '.join(GPU_DEFAULTS)} on a GPU."
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\n{table}\n\n{defaults}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD")
    add("--profile", action="store_true", help="says where opsd's time goes, and what each of its gains saves")
    add("--switches-in", metavar="WORKLOAD", help="saves time by switching gains off in this workload alone")
    add("--trl", action=argparse.BooleanOptionalAction, help="times TRL too, which is the default without --profile")
    add("--steps", type=positive, help="timed steps, after one to warm up")
    add("--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="one of opsd's settings")
    add("--zero-stage", type=int, help="opsd's. Without it, neither trainer uses DeepSpeed.")
    add("--plain", action="store_true", help="sends opsd down the plain path")
    add("--prompts", type=positive, help="for prompts: the smaller number")
    add("--layers", type=positive, help="for the full workloads: fewer layers, for a small machine")
    add("--miniatures", action="store_true", help="rehearses a GPU's run, with its workloads' miniatures by default")
    add("--timeout", type=positive, metavar="SECONDS", help="stops a process that takes longer, and goes on")
    add("--wait-for", type=Path, metavar="FILE", help="prepares at once, but times nothing until this file exists")
    options = parser.parse_intermixed_args()
    for name in filter(None, [*options.workloads, options.switches_in]):
        if name not in BENCHMARKS:
            parser.error(f"{name} is none of {', '.join(BENCHMARKS)}")
    try:
        build_config({}, {"student.model": "unused", "data.train": "unused", **dict(options.set)})
    except UserError as error:
        parser.error(str(error))
    if options.trl is None:
        options.trl = not options.profile
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def setting(text: str) -> tuple[str, Any]:
    key, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text} is not of the form KEY=VALUE")
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError(f"{value} is not YAML") from None


def chosen_benchmarks(options: argparse.Namespace) -> dict[str, "Benchmark"]:
    """Return the benchmarks to run, as the options change them."""
    from scripts.benchmarks.catalogue import BENCHMARKS

    overrides = dict(options.set)
    if options.zero_stage is not None:
        overrides["train.zero_stage"] = options.zero_stage
    if options.plain:
        overrides["train.backbone"] = "plain"
    chosen = {}
    for name in options.workloads or default_names(options):
        workload = replace(BENCHMARKS[name].workload, overrides=overrides)
        if options.steps:
            workload = replace(workload, steps=options.steps, trl=replace(workload.trl, most_steps=None))
        if options.prompts and name == "prompts":
            workload = replace(workload, prompts=options.prompts)
        chosen[name] = replace(BENCHMARKS[name], workload=workload)
    return chosen


def default_names(options: argparse.Namespace) -> list[str]:
    from scripts.benchmarks.catalogue import BENCHMARKS, CPU_DEFAULTS, GPU_DEFAULTS, MINIATURES
    from scripts.benchmarks.measuring import DEVICE

    if options.miniatures:
        return list(MINIATURES)
    if DEVICE.type == "cuda":
        return list(GPU_DEFAULTS)
    return [name for name in CPU_DEFAULTS if BENCHMARKS[name].times_trainers or not options.profile]


if __name__ == "__main__":
    sys.exit(main())
