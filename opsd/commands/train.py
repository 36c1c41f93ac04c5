"""`opsd train`: starts a run, forks one, or resumes the one that its folder holds."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from opsd.config import Config
from opsd.distributed import World, explain_lost_rank, join_world, leave_world, merge_launcher_settings
from opsd.reporting import (
    print_outcome,
    read_fork_origin,
    read_metrics,
    require_tensorboard,
    restore_logging_on_exit,
    set_up_console_logging,
    with_sweep_folder,
)
from opsd.resuming import (
    check_fork_folders,
    claim_output_dir,
    find_resume_point,
    is_finished,
    is_new_fork,
    require_same_inputs,
    stage_fork,
)
from opsd.setup import build_run
from opsd.training import Trainer

log = logging.getLogger(__name__)


def train(config: Config) -> None:
    """Run `opsd train`: join the other ranks, and start, fork or resume the run in `output_dir`."""
    run(config, join_world(), ExitStack())  # the process ends, which frees everything
    leave_world()


def run(config: Config, world: World, cleanup: ExitStack) -> Path:
    """Lock the run folder, train to the end, and return the folder. Every rank must call it.

    Whatever frees the models is added to `cleanup`, for the caller to close.
    """
    cleanup.enter_context(restore_logging_on_exit())
    set_up_console_logging(world.is_main)
    config = with_sweep_folder(config)
    config, launcher_options = merge_launcher_settings(config, os.environ)
    with explain_lost_rank(world.rank, config):
        world.run_on_main(lambda: require_tensorboard(config))
        world.run_on_main(lambda: check_fork_folders(config))
        with claim_output_dir(config, world) as undo_start_up:
            _run_in_folder(config, world, launcher_options, cleanup, undo_start_up)
    return Path(config.output_dir)


def _run_in_folder(
    config: Config, world: World, launcher_options: Mapping[str, Any], cleanup: ExitStack, undo_start_up: ExitStack
) -> None:
    """Build the run in the locked folder and train it. If it has already finished, only check it and print its result.

    `undo_start_up` removes what start-up has added to the folder. It is cancelled once training is sure to begin.
    """
    folder = Path(config.output_dir)
    starts_fork = world.run_on_main(lambda: is_new_fork(config))
    origin = world.run_on_main(lambda: read_fork_origin(folder))
    if origin and not starts_fork:
        log.info(f"The run in {folder} is a fork of {origin.run}, after step {origin.step}.")
    if world.run_on_main(lambda: is_finished(config)):
        require_same_inputs(config, world)
        log.info(f"The run in {folder} has already finished. Nothing was changed.")
        print_outcome(folder, read_metrics(folder))
        return

    cleanup.callback(world.shards.close)
    start = stage_fork(config, world) if starts_fork else find_resume_point(config, world)
    built_run = build_run(config, world, launcher_options, start)
    cleanup.callback(built_run.pipeline.engine.close)
    if built_run.pipeline.environments:
        cleanup.callback(built_run.pipeline.environments.close)
    undo_start_up.pop_all()
    trainer = Trainer(built_run)
    with world.stop.listening():
        trainer.train()
