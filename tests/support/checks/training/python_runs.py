"""Calls `opsd.train` several times in one process."""

import gc
import os
import threading
import weakref
from functools import partial

import pytest
import torch

import opsd
from examples.jsd import jsd
from opsd.config import with_value
from tests.support.ranks import run_function, train
from tests.support.runs import final_weights, without_timings
from tests.support.steps import around_each_step

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


def nested(settings):
    """Turn settings with dotted keys into a mapping that `opsd.train` takes."""
    config = {"logging": {"wandb": "disabled", "rollouts_every": 1}}
    for key, value in settings.items():
        config = with_value(config, key.split("."), value)
    return config


def assert_runs_share_a_process(folder, settings, stages, ranks):
    """Train at each ZeRO stage in turn, and check that the runs at stage 2 equal that of the command bit for bit."""
    settings = settings | {"train.steps": 2}
    run_function(folder, partial(_train_at_each_stage, folder, nested(settings), stages), ranks).succeeded()
    command = train(folder / "command", settings | {"train.zero_stage": 2}, ranks).succeeded()
    run_folders = [folder / str(number) / "run" for number, stage in enumerate(stages) if stage == 2]
    assert run_folders
    for run_folder in run_folders:
        assert without_timings(run_folder) == without_timings(command.folder)
        assert final_weights(run_folder) == final_weights(command.folder)


def _train_at_each_stage(folder, config, stages):
    """Check that each run frees its weights. A failure precedes stage 3, and a lone rank's last run is in a thread."""
    variables = {name: os.environ.get(name) for name in RANK_VARIABLES}
    has_launcher = "RANK" in os.environ
    weights = []

    def note_weights(pipeline, take, _):
        held = [weight for backbone in pipeline.models.backbones for weight in backbone.parameters()]
        weights.extend(map(weakref.ref, [*held, *pipeline.engine.optimizer_state()]))
        return take()

    around_each_step(note_weights)
    for number, stage in enumerate(stages):
        run = partial(opsd.train, config, output_dir=folder / str(number) / "run", train={"zero_stage": stage})
        if stage == 3:
            with pytest.raises(opsd.UserError, match="lambda raised ZeroDivisionError"):
                run(output_dir=folder / "failed", loss={"routing": lambda batch: jsd(batch) * (1 // (2 - batch.step))})
            gc.collect()
        if number == len(stages) - 1 and not has_launcher:
            thread = threading.Thread(target=run)
            thread.start()
            thread.join()
        result = run()
        assert [line["step"] for line in result.metrics if "loss" in line] == [1, 2]
        assert weights
        assert all(weight() is None for weight in weights)
    assert {name: os.environ.get(name) for name in RANK_VARIABLES} == variables
    assert torch.distributed.is_initialized() == has_launcher
