"""The real launchers, on two CPU ranks."""

import json

import pytest
import yaml

from tests.support.ranks import launch, train

ACCELERATE = ["accelerate", "launch"]


@pytest.fixture(scope="module")
def settings(base):
    return base | {"train.steps": 2, "train.max_tokens_per_micro_batch": 200}


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), settings).succeeded()


def assert_same_run(result, alone, engine):
    assert f"on 2 rank(s), under {engine}" in result.output
    assert "Rank 1: student on cpu, teacher on cpu" in result.output
    assert result.rollouts == alone.rollouts
    assert [step["loss"] for step in result.steps] == pytest.approx([step["loss"] for step in alone.steps], rel=1e-4)


def test_the_shipped_accelerate_config_sets_the_stage(tmp_path, settings, alone):
    result = launch(tmp_path, [*ACCELERATE, "--config_file", "configs/accelerate/zero3.yaml"], settings).succeeded()
    assert_same_run(result, alone, "DeepSpeed ZeRO-3")
    assert yaml.safe_load((result.folder / "config.yaml").read_text())["train"]["zero_stage"] == 3


def test_stage_0_on_ranks_that_use_deepspeed_started(tmp_path, settings, alone):
    launcher = [*ACCELERATE, "--use_deepspeed", "--num_processes", "2"]
    assert_same_run(launch(tmp_path, launcher, settings | {"train.zero_stage": 0}).succeeded(), alone, "plain")


def test_torchrun(tmp_path, settings, alone):
    result = launch(tmp_path, ["torchrun", "--nproc_per_node", "2"], settings).succeeded()
    assert_same_run(result, alone, "DeepSpeed ZeRO-2")


def test_a_conflict_ends_every_rank_with_one_message(tmp_path, settings):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    launcher = [*ACCELERATE, "--use_deepspeed", "--num_processes", "2", "--deepspeed_config_file", tmp_path / "ds.json"]
    result = launch(tmp_path, launcher, settings | {"train.zero_stage": 1})
    assert result.status != 0
    assert result.output.count("train.zero_stage is 1, but accelerate launch was given zero_optimization.stage 3") == 1


def test_an_error_during_training_is_said_once(tmp_path, settings):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").write_text("")
    result = launch(tmp_path, ["torchrun", "--nproc_per_node", "2"], settings)
    assert result.status != 0 and result.output.count("error: output_dir: cannot write to") == 1
    assert len(result.steps) == 2


def test_a_deepspeed_files_own_options_reach_the_engine(tmp_path, settings, alone):
    def run(folder, options):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3, **options}}))
        return train(folder, settings, 2, environment={"ACCELERATE_DEEPSPEED_CONFIG_FILE": tmp_path / "ds.json"})

    options = {"stage3_param_persistence_threshold": 0, "offload_param": {"device": "cpu"}, "overlap_comm": "auto"}
    assert_same_run(run(tmp_path / "good", options).succeeded(), alone, "DeepSpeed ZeRO-3")
    run(tmp_path / "bad", {"no_such_option": 1}).refused("no_such_option")
