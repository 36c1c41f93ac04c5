"""`opsd plan`: whether a run will fit in memory. It needs no weights and no GPU, so it can run before queueing."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from opsd.config import Config
from opsd.distributed import Topology, single_process_world
from opsd.errors import UserError
from opsd.planning import (
    MEMORY_PARTS,
    Cluster,
    Workload,
    cheapest_change,
    checkpoint_bytes,
    choose_auto_values,
    estimate,
    step_flops,
    with_gpu_defaults,
)
from opsd.preprocessing import open_inputs
from opsd.reporting import set_up_console_logging

_GPUS_IN_A_NODE = 8


def plan(config: Config, gpus: int, gpu_memory: float, nodes: int | None, ranks: int | None, as_json: bool) -> None:
    """Estimate a run's memory on the given GPUs, and print whether it fits, as a table or as JSON.

    `gpu_memory` is in GB for one GPU. `nodes` and `ranks` are derived from `gpus` if they are None.
    """
    config = with_gpu_defaults(config)
    cluster = _build_cluster(config, gpus, gpu_memory, nodes, ranks)
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as charts:  # standard output is the plan's alone
        set_up_console_logging(is_main=True)
        inputs = open_inputs(config, single_process_world(), Path(charts), training_ranks=cluster.ranks)
        dtype = torch.bfloat16 if config.student.dtype == "auto" else getattr(torch, config.student.dtype)
        workload = Workload.of(inputs, config, dtype)
        report = summary(workload, config, cluster)
    print(json.dumps(report, indent=2) if as_json else describe(report))


def summary(workload: Workload, config: Config, cluster: Cluster) -> dict[str, Any]:
    """Estimate a run's memory and FLOPs, and return them as the object that `opsd plan --json` prints.

    Its `auto` has the values chosen for `auto` settings. If the run does not fit, its `suggestion` has the cheapest
    change of settings that does, or None.
    """
    resolved_config, auto_values = choose_auto_values(workload, config, cluster)
    memory = estimate(workload, resolved_config, cluster)
    flops = step_flops(workload, resolved_config)
    change = None if memory.fits else cheapest_change(workload, config, cluster)

    devices = []
    for device, peak in memory.devices.items():
        parts = {name: _gb(peak.parts[name]) for name in MEMORY_PARTS}
        devices.append({"device": str(device), "phase": peak.phase, "peak_gb": _gb(peak.total), "parts_gb": parts})
    return {
        "fits": memory.fits,
        "peak_gb": _gb(memory.peak),
        "gpu_memory_gb": _gb(cluster.memory),
        "ranks": cluster.ranks,
        "devices": devices,
        "phases_gb": {name: _gb(size) for name, size in memory.phases.items()},
        "host_gb": _gb(memory.host),
        "checkpoint_gb": _gb(checkpoint_bytes(workload, config)),
        "step_flops": {"total": sum(flops.values()), **flops},
        "longest_prompt": workload.longest_prompt,
        "auto": auto_values,
        "suggestion": {"settings": change.settings, "peak_gb": _gb(change.peak)} if change else None,
    }


def describe(report: dict[str, Any]) -> str:
    """Format the result of `summary` as text: a table of each device's peak, whether it fits, and what to change."""
    lines = _device_table(report["devices"])
    lines.append(
        f"Host memory: {report['host_gb']:.1f} GB on each node. A checkpoint: {report['checkpoint_gb']:.1f} GB. "
        f"A step: {report['step_flops']['total']:.2g} FLOPs."
    )
    if report["auto"]:
        lines.append(f"auto is {_as_flags(report['auto'])}")

    verdict = f"{report['peak_gb']:.1f} of {report['gpu_memory_gb']:g} GB, on {report['ranks']} rank(s)."
    if report["fits"]:
        return "\n".join([*lines, f"It fits: {verdict}"])
    lines.append(f"It does not fit: {verdict}")

    change = report["suggestion"]
    if not change:
        advice = "Use more GPUs, student.lora, student.quantization, teacher.quantization, teacher.url or shorter rows."
        return "\n".join([*lines, f"No change of layout fits. {advice}"])
    lines.append(f"The cheapest change that fits, in {change['peak_gb']:.1f} GB:")
    lines.append(f"  {_as_flags(change['settings'])}")
    if "rollout.engine" in change["settings"]:
        lines.append("The student's whole weights do not fit to sample. vLLM needs rollout.url, and GPUs of its own.")
    return "\n".join(lines)


def _device_table(devices: list[dict[str, Any]]) -> list[str]:
    """Return the lines of a table of each device's peak memory, by part.

    Neighbouring devices with the same figures share a line, titled as in `cuda:0-3`.
    """
    headings = "".join(f"  {name}" for name in (*MEMORY_PARTS, "total"))
    lines = [f"{'GB at the peak':<15}{'phase':<10}{headings}"]
    for (phase, parts, total), equal_devices in groupby(devices, itemgetter("phase", "parts_gb", "peak_gb")):
        names = [device["device"] for device in equal_devices]
        title = names[0]
        if len(names) > 1:
            last_index = names[-1].rpartition(":")[2]
            title += f"-{last_index}"
        sizes = parts | {"total": total}
        cells = "".join(f"{size:.1f}".rjust(len(name) + 2) for name, size in sizes.items())
        lines.append(f"{title:<15}{phase:<10}{cells}")
    return lines


def _build_cluster(config: Config, gpus: int, gpu_memory: float, nodes: int | None, ranks: int | None) -> Cluster:
    """Describe the cluster that the flags ask for.

    By default a node has 8 GPUs, and each GPU has a rank. If a teacher needs GPUs of its own, half of them have one.
    """
    if not nodes:
        nodes = gpus // _GPUS_IN_A_NODE if gpus % _GPUS_IN_A_NODE == 0 else 1
    gpus_per_node = gpus // nodes
    if ranks is None:  # as `OPSD_TEACHER_GPUS=half` divides them
        has_teacher_gpus = any(teacher.placement in ("complement", "span") for teacher in config.all_teachers.values())
        ranks = nodes * max(1, gpus_per_node // 2) if has_teacher_gpus else gpus
    if gpus % nodes or ranks % nodes or ranks > gpus:
        raise UserError(
            f"{ranks} rank(s) and {gpus} GPU(s) do not divide among {nodes} node(s), with a GPU for each rank."
        )
    student_devices = tuple(torch.device("cuda", index) for index in range(ranks // nodes))
    return Cluster(Topology(gpus_per_node, student_devices), ranks, gpu_memory * 1e9)


def _as_flags(settings: dict[str, Any]) -> str:
    """Format settings as command-line flags, such as `--train.zero_stage 3`."""
    flags = []
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value)
        flags.append(f"--{key} {text}")
    return " ".join(flags)


def _gb(size: float) -> float:
    """Convert bytes to GB, rounded to six decimals."""
    return round(size / 1e9, 6)
