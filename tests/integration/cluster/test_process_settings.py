"""What differs on a GPU, or inside a user's program, shown on CPU ranks."""

from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import opsd
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import oracle_step
from tests.support.ranks import run_ranks, train, write_config


def give_ddp_device_ids():
    """As on GPUs, where DDP then moves each call's arguments. Its constructor refuses them for a CPU."""
    construct = DistributedDataParallel.__init__

    def with_device_ids(self, *arguments, **options):
        construct(self, *arguments, **options)
        self.device_ids = [0]
        print("DDP has device ids", flush=True)

    DistributedDataParallel.__init__ = with_device_ids


def test_stage_0_trains_where_ddp_has_device_ids(tmp_path, base, student, teacher, rows):
    settings = base | REVEALING_STEP | {"train.zero_stage": 0, "train.max_tokens_per_micro_batch": 200}
    result = train(tmp_path, settings, 2, prepare=give_ddp_device_ids).succeeded()
    assert result.output.count("DDP has device ids") == 2
    assert_step_matches(result, student, oracle_step(student, teacher, rows, result.rollouts))


def switches():
    return {
        "TF32 products": torch.backends.cuda.matmul.allow_tf32,
        "TF32 convolutions": torch.backends.cudnn.allow_tf32,
        "cuDNN's attention": torch.backends.cuda.cudnn_sdp_enabled(),
    }


def train_from_python(config):
    torch.set_float32_matmul_precision("high")
    in_run = []
    opsd.train(config, callbacks=lambda _: in_run.append(switches()), train={"cpu_threads": 2})
    assert in_run and not any(in_run[0].values())
    assert all(switches().values()) and torch.get_num_threads() == 1


def test_a_run_from_python_has_its_own_switches_and_restores_the_callers(tmp_path, base):
    run_ranks(tmp_path, None, prepare=partial(train_from_python, write_config(tmp_path, base))).succeeded()


def print_switches_in_convolutions():
    def report(module, _):
        if isinstance(module, torch.nn.Conv2d):
            print(f"Switches on: {sum(switches().values())}", flush=True)

    torch.nn.modules.module.register_module_forward_pre_hook(report)


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_command_runs_the_tower_without_tf32_or_cudnns_attention(tmp_path, base, rows, command):
    arguments = [command, "--config", write_config(tmp_path, base | {"data.eval": rows})]
    output = run_ranks(tmp_path, arguments, prepare=print_switches_in_convolutions).succeeded().output
    assert output.count("Switches on: 0") == output.count("Switches on:") > 0
