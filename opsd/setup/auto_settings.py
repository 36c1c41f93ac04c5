"""Resolution of the settings that are `auto`, by the memory planner and for this job's devices."""

import logging
from collections.abc import Mapping
from typing import Any

from opsd.config import Config
from opsd.distributed import World
from opsd.errors import UserError, as_user_error
from opsd.planning import (
    FALLBACK_SETTINGS,
    Cluster,
    Workload,
    auto_keys,
    choose_auto_values,
    estimate,
    leanest_settings,
    override_settings,
    with_eval_defaults,
    with_gpu_defaults,
)
from opsd.preprocessing import Inputs
from opsd.setup.device_memory import DeviceMemory, memory_to_plan_for
from opsd.setup.model_loading import student_dtype

log = logging.getLogger(__name__)


def with_device_defaults(config: Config, world: World) -> Config:
    """Return the config with the defaults of this job's kind of device. On GPUs, more settings default to `auto`."""
    return with_gpu_defaults(config) if _has_gpus(world) else config


def needs_plan(config: Config, world: World) -> bool:
    """Return whether any setting is `auto` on this job's devices, so that the memory planner has to run."""
    config = with_device_defaults(config, world)
    return bool(auto_keys(config, _has_gpus(world)))


def resolve_auto_settings(
    config: Config,
    inputs: Inputs,
    world: World,
    launcher_options: Mapping[str, Any],
    memory: DeviceMemory | None = None,
) -> Config:
    """Return a training job's config with the memory planner's value in place of each `auto`.

    Every rank must call it. The plan is for `memory`, which defaults to what the devices have available.
    """
    if not needs_plan(config, world):
        return config
    memory = memory or memory_to_plan_for(world)
    cluster = Cluster(world.topology, world.size, memory.available, bool(launcher_options))
    return _plan_auto_settings(with_device_defaults(config, world), inputs, world, cluster, trains=True)


def resolve_auto_for_evaluation(config: Config, inputs: Inputs, world: World) -> Config:
    """Return the config with its `auto` settings resolved, for a job that runs the models but does not train them.

    Every rank must call it. Without GPUs, the config is returned unchanged.
    """
    if not _has_gpus(world):
        return config
    config = with_eval_defaults(config)
    if not needs_plan(config, world):
        return config
    cluster = Cluster(world.topology, world.size, memory_to_plan_for(world).available)
    return _plan_auto_settings(config, inputs, world, cluster, trains=False)


def _plan_auto_settings(config: Config, inputs: Inputs, world: World, cluster: Cluster, trains: bool) -> Config:
    """Run the memory planner on every rank, and return the config with the leanest values that any rank chose.

    If the planner fails on the model, it warns and falls back to fixed, lean values.
    """
    peak = None
    with world.sync_errors():
        try:
            # The trace runs any model's own code on tensors without values, which can fail in any way.
            with as_user_error("The run cannot be planned"):
                workload = Workload.of(inputs, config, student_dtype(config, world.device), trains)
                planned_config, values = choose_auto_values(workload, config, cluster)
                peak = estimate(workload, planned_config, cluster).peak
        except UserError as error:
            log.warning(f"{error}\nIt takes lean values instead. Raise them if there is room.")
            values = {key: FALLBACK_SETTINGS[key] for key in auto_keys(config, cluster.has_gpus)}
    # Nodes can differ in their free GPUs, and ranks with other values would make other collective calls.
    chosen_values = leanest_settings(world.all_gather(values))
    peaks = [rank_peak for rank_peak in world.all_gather(peak) if rank_peak is not None]
    _log_plan(chosen_values, max(peaks, default=None), cluster)
    return override_settings(config, chosen_values)


def _log_plan(chosen_values: Mapping[str, Any], peak: float | None, cluster: Cluster) -> None:
    """Log the values chosen for `auto` settings and the planned peak in bytes, and warn if that does not fit."""
    values = ", ".join(f"{key} is {str(value).lower()}" for key, value in chosen_values.items())
    peak_note = "" if peak is None else f" The planned peak is {peak / 1e9:.1f} GB."
    log.info(f"For {cluster.memory / 1e9:.1f} GB, {values}.{peak_note}")
    if peak is not None and peak > cluster.memory:
        log.warning("The longest rows may not fit. `opsd plan` finds settings under which they do.")


def _has_gpus(world: World) -> bool:
    """Return whether this rank's student is on a GPU."""
    return world.device.type == "cuda"
