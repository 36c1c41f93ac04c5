"""`accelerate launch` on two CPU ranks, and the DeepSpeed file that it can pass on."""

import json

import pytest
import yaml

from tests.support.checks.cluster.launched_runs import ACCELERATE, TWO_STEPS, assert_same_run
from tests.support.ranks import launch, train


@pytest.fixture(scope="module")
def settings(base):
    return base | TWO_STEPS


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), settings).succeeded()


def test_the_shipped_accelerate_config_sets_the_stage(tmp_path, settings, alone):
    result = launch(tmp_path, [*ACCELERATE, "--config_file", "configs/accelerate/zero3.yaml"], settings).succeeded()
    assert_same_run(result, alone, "DeepSpeed ZeRO-3")
    assert yaml.safe_load((result.folder / "config.yaml").read_text())["train"]["zero_stage"] == 3


def train_with_deepspeed_file(folder, settings, zero_options):
    """Train on two ranks, which get the file as they would from `accelerate launch`."""
    file = folder / "ds.json"
    file.write_text(json.dumps({"zero_optimization": zero_options}))
    return train(folder, settings, 2, environment={"ACCELERATE_DEEPSPEED_CONFIG_FILE": file})


def test_a_deepspeed_files_own_options_reach_the_engine(tmp_path, settings, alone):
    options = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "offload_param": {"device": "cpu"},
        "overlap_comm": "auto",
    }
    assert_same_run(train_with_deepspeed_file(tmp_path, settings, options).succeeded(), alone, "DeepSpeed ZeRO-3")


def test_an_option_that_deepspeed_does_not_know_is_refused(tmp_path, settings):
    train_with_deepspeed_file(tmp_path, settings, {"stage": 3, "no_such_option": 1}).refused("no_such_option")


def test_a_conflict_ends_every_rank_with_one_message(tmp_path, settings):
    result = train_with_deepspeed_file(tmp_path, settings | {"train.zero_stage": 1}, {"stage": 3})
    result.refused("train.zero_stage is 1", "zero_optimization.stage 3")
