"""`opsd plan`: will this run fit? It needs no weights and no GPU, so it can be asked before a job is queued."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from opsd.config import Config
from opsd.distributed import Topology, single_process_world
from opsd.errors import UserError
from opsd.planning import (
    PARTS,
    Cluster,
    Workload,
    cheapest_change,
    checkpoint_bytes,
    estimate,
    settle_auto,
    step_flops,
    with_gpu_defaults,
)
from opsd.preprocessing import open_inputs
from opsd.reporting import set_up_messages

_GPUS_IN_A_NODE = 8


def plan(config: Config, gpus: int, gpu_memory: float, nodes: int | None, ranks: int | None, as_json: bool) -> None:
    config = with_gpu_defaults(config)
    cluster = _cluster(config, gpus, gpu_memory, nodes, ranks)
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as charts:  # standard output is the plan's alone
        set_up_messages(is_main=True)
        inputs = open_inputs(config, single_process_world(), Path(charts), training_ranks=cluster.ranks)
        dtype = torch.bfloat16 if config.student.dtype == "auto" else getattr(torch, config.student.dtype)
        found = summary(Workload.of(inputs, config, dtype), config, cluster)
    print(json.dumps(found, indent=2) if as_json else describe(found))


def summary(workload: Workload, config: Config, cluster: Cluster) -> dict[str, Any]:
    settled, chosen = settle_auto(workload, config, cluster)
    planned, flops = estimate(workload, settled, cluster), step_flops(workload, settled)
    change = None if planned.fits else cheapest_change(workload, config, cluster)
    return {
        "fits": planned.fits,
        "peak_gb": _gb(planned.peak),
        "gpu_memory_gb": _gb(cluster.memory),
        "ranks": cluster.ranks,
        "devices": [
            {"device": str(device), "phase": peak.phase, "peak_gb": _gb(peak.total)}
            | {"parts_gb": {name: _gb(peak.parts[name]) for name in PARTS}}
            for device, peak in planned.devices.items()
        ],
        "phases_gb": {name: _gb(size) for name, size in planned.phases.items()},
        "host_gb": _gb(planned.host),
        "checkpoint_gb": _gb(checkpoint_bytes(workload, config)),
        "step_flops": {"total": sum(flops.values()), **flops},
        "longest_prompt": workload.longest_prompt,
        "auto": chosen,
        "suggestion": change and {"settings": change.settings, "peak_gb": _gb(change.peak)},
    }


def describe(found: dict[str, Any]) -> str:
    lines = [f"{'GB at the peak':<15}{'phase':<10}" + "".join(f"{name:>{len(name) + 2}}" for name in (*PARTS, "total"))]
    for (phase, parts, total), alike in groupby(
        found["devices"], lambda each: (each["phase"], each["parts_gb"], each["peak_gb"])
    ):
        names = [each["device"] for each in alike]
        title = names[0] + f"-{names[-1].rpartition(':')[2]}" * (len(names) > 1)
        sizes = "".join(f"{size:>{len(name) + 2}.1f}" for name, size in (parts | {"total": total}).items())
        lines.append(f"{title:<15}{phase:<10}{sizes}")
    lines += [
        f"Host memory: {found['host_gb']:.1f} GB on each node. A checkpoint: {found['checkpoint_gb']:.1f} GB. "
        f"A step: {found['step_flops']['total']:.2g} FLOPs.",
        *([f"auto is {_flags(found['auto'])}"] if found["auto"] else []),
    ]
    verdict = f"{found['peak_gb']:.1f} of {found['gpu_memory_gb']:g} GB, on {found['ranks']} rank(s)."
    if found["fits"]:
        return "\n".join([*lines, f"It fits: {verdict}"])
    lines.append(f"It does not fit: {verdict}")
    if not (change := found["suggestion"]):
        advice = "Use more GPUs, student.lora, student.quantization, teacher.quantization, teacher.url or shorter rows."
        return "\n".join([*lines, f"No change of layout fits. {advice}"])
    lines += [f"The cheapest change that fits, in {change['peak_gb']:.1f} GB:", f"  {_flags(change['settings'])}"]
    if "rollout.engine" in change["settings"]:
        lines.append("The student's whole weights do not fit to sample. vLLM needs rollout.url, and GPUs of its own.")
    return "\n".join(lines)


def _cluster(config: Config, gpus: int, gpu_memory: float, nodes: int | None, ranks: int | None) -> Cluster:
    nodes = nodes or (gpus // _GPUS_IN_A_NODE if gpus % _GPUS_IN_A_NODE == 0 else 1)
    if ranks is None:  # as `OPSD_TEACHER_GPUS=half` divides them
        apart = any(each.placement in ("complement", "span") for each in config.all_teachers.values())
        ranks = nodes * max(1, gpus // nodes // 2) if apart else gpus
    if gpus % nodes or ranks % nodes or ranks > gpus:
        raise UserError(
            f"{ranks} rank(s) and {gpus} GPU(s) do not divide among {nodes} node(s), with a GPU for each rank."
        )
    students = tuple(torch.device("cuda", index) for index in range(ranks // nodes))
    return Cluster(Topology(gpus // nodes, students), ranks, gpu_memory * 1e9)


def _flags(settings: dict[str, Any]) -> str:
    return " ".join(
        f"--{key} {value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    )


def _gb(size: float) -> float:
    return round(size / 1e9, 6)
