"""Gives the settings that are `auto` their values, for the devices that this job has."""

import logging
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from opsd.config import Config
from opsd.distributed import World
from opsd.planning import Cluster, Workload, changed, estimate, has_auto, leanest_of, settle_auto
from opsd.preprocessing import Inputs
from opsd.setup.model_loading import student_dtype

log = logging.getLogger(__name__)


def settled(config: Config, inputs: Inputs, world: World, launcher_options: Mapping[str, Any]) -> Config:
    if not has_auto(config):
        return config
    cluster = Cluster(world.topology, world.size, min(world.all_gather(device_memory(world))), bool(launcher_options))
    with world.sync_errors():
        workload = Workload.of(inputs, config, student_dtype(config, world.device))
        _, own = settle_auto(workload, config, cluster)
    # Nodes can differ in their free GPUs, and ranks with other values would make other collective calls.
    chosen = leanest_of(world.all_gather(own))
    config = changed(config, chosen)
    with world.sync_errors():
        plan = estimate(workload, config, cluster)
    peak = max(world.all_gather(plan.peak))
    values = ", ".join(f"{key} is {str(value).lower()}" for key, value in chosen.items())
    log.info(f"For {cluster.memory / 1e9:.1f} GB, {values}. The planned peak is {peak / 1e9:.1f} GB.")
    if peak > cluster.memory:
        log.warning("The longest rows may not fit. `opsd plan` finds settings under which they do.")
    return config


def device_memory(world: World) -> float:
    """CPU ranks divide their node's."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().total / len(world.topology.students)
