"""`opsd train`: starts a run, or resumes the one that its folder holds."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path

from opsd.config import Config
from opsd.distributed import World, explain_lost_rank, join_world, leave_world, reconcile
from opsd.reporting import print_outcome, read_metrics, restoring_messages, set_up_messages, with_sweep_folder
from opsd.resuming import claim_output_dir, find_resume_point, is_finished, require_same_inputs
from opsd.setup import build_run
from opsd.training import Trainer

log = logging.getLogger(__name__)


def train(config: Config) -> None:
    run(config, join_world(), ExitStack())  # the process ends, which frees everything
    leave_world()


def run(config: Config, world: World, cleanup: ExitStack) -> Path:
    """Train, and return the run's folder. Closing `cleanup` lets go of the models."""
    cleanup.enter_context(restoring_messages())
    set_up_messages(world.is_main)
    config = with_sweep_folder(config)
    config, launcher_options = reconcile(config, os.environ)
    with explain_lost_rank(world.rank, config), claim_output_dir(config, world):
        if world.run_on_main(lambda: is_finished(config)):
            require_same_inputs(config, world)
            folder = Path(config.output_dir)
            log.info(f"The run in {folder} has already finished. Nothing was changed.")
            print_outcome(folder, read_metrics(folder))
        else:
            cleanup.callback(world.shards.close)
            ready = build_run(config, world, launcher_options, find_resume_point(config, world))
            cleanup.callback(ready.pipeline.engine.close)
            trainer = Trainer(ready)
            with world.stop.listening():
                trainer.train()
    return Path(config.output_dir)
