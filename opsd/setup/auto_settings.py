"""Gives the settings that are `auto` their values, for the devices that this job has."""

import logging
from collections.abc import Mapping
from typing import Any

from opsd.config import Config
from opsd.distributed import World
from opsd.errors import UserError, as_user_error
from opsd.planning import (
    UNPLANNED,
    Cluster,
    Workload,
    changed,
    estimate,
    for_evaluation,
    leanest_of,
    open_settings,
    settle_auto,
    with_gpu_defaults,
)
from opsd.preprocessing import Inputs
from opsd.setup.device_memory import DeviceMemory, memory_to_plan_for
from opsd.setup.model_loading import student_dtype

log = logging.getLogger(__name__)


def with_device_defaults(config: Config, world: World) -> Config:
    """Return the config with `auto` wherever that is this device's default."""
    return with_gpu_defaults(config) if _has_gpus(world) else config


def needs_plan(config: Config, world: World) -> bool:
    return bool(open_settings(with_device_defaults(config, world), _has_gpus(world)))


def settled(
    config: Config,
    inputs: Inputs,
    world: World,
    launcher_options: Mapping[str, Any],
    memory: DeviceMemory | None = None,
) -> Config:
    """Return a training job's config with the planner's values. By default, they are for the memory that is there."""
    if not needs_plan(config, world):
        return config
    memory = memory or memory_to_plan_for(world)
    cluster = Cluster(world.topology, world.size, memory.available, bool(launcher_options))
    return _planned(with_device_defaults(config, world), inputs, world, cluster, trains=True)


def settled_for_evaluation(config: Config, inputs: Inputs, world: World) -> Config:
    """Return the config with a GPU's values, for a job that only samples from the models of `inputs`."""
    if not _has_gpus(world):
        return config
    config = for_evaluation(config)
    if not needs_plan(config, world):
        return config
    cluster = Cluster(world.topology, world.size, memory_to_plan_for(world).available)
    return _planned(config, inputs, world, cluster, trains=False)


def _planned(config: Config, inputs: Inputs, world: World, cluster: Cluster, trains: bool) -> Config:
    """Plan on every rank, and agree on the values. A run that cannot be planned gets fixed ones."""
    peak = None
    with world.sync_errors():
        try:
            # The trace runs any model's own code on tensors without values, which can fail in any way.
            with as_user_error("The run cannot be planned"):
                workload = Workload.of(inputs, config, student_dtype(config, world.device), trains)
                planned, values = settle_auto(workload, config, cluster)
                peak = estimate(workload, planned, cluster).peak
        except UserError as error:
            log.warning(f"{error}\nIt takes lean values instead. Raise them if there is room.")
            values = {key: UNPLANNED[key] for key in open_settings(config, cluster.has_gpus)}
    # Nodes can differ in their free GPUs, and ranks with other values would make other collective calls.
    chosen = leanest_of(world.all_gather(values))
    peaks = [rank_peak for rank_peak in world.all_gather(peak) if rank_peak is not None]
    _describe(chosen, max(peaks, default=None), cluster)
    return changed(config, chosen)


def _describe(chosen: Mapping[str, Any], peak: float | None, cluster: Cluster) -> None:
    values = ", ".join(f"{key} is {str(value).lower()}" for key, value in chosen.items())
    planned = "" if peak is None else f" The planned peak is {peak / 1e9:.1f} GB."
    log.info(f"For {cluster.memory / 1e9:.1f} GB, {values}.{planned}")
    if peak is not None and peak > cluster.memory:
        log.warning("The longest rows may not fit. `opsd plan` finds settings under which they do.")


def _has_gpus(world: World) -> bool:
    return world.device.type == "cuda"
