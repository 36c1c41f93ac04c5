"""Checks that a run survives a signal, a full disk, a lack of memory or a silent rank."""

import os
import resource
import signal
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from tests.support.interruptions import arm, event_counts, train_until
from tests.support.ranks import Result, train
from tests.support.runs import assert_close, assert_identical, checkpoint_names, snapshot
from tests.support.steps import around_each_step

# Changes to the `resumable` settings. No checkpoint is due after step 1, so one that appears there is a fault's.
THREE_STEPS = {"train.steps": 3, "train.save_every": 2, "train.zero_stage": 3, "data.eval": None}

# Places where memory can run out.
SAMPLER = "opsd.rollout.sampler.Sampler.choose"
STUDENT_LAYER = "a layer of the student's, in training"
LOSS = "opsd.objectives.loss.Loss.write_gradient"
BACKWARD = "opsd.objectives.chunked_loss._PrecomputedGradients.backward"


@dataclass(frozen=True)
class WholeRun:
    """A run without a fault, which a run with one must equal in the end."""

    settings: dict
    ranks: int
    result: Result
    event_counts: dict  # of the last rank, by kind


def train_whole(folder, settings, ranks):
    result = train(folder, settings, ranks, prepare=partial(arm, folder)).succeeded()
    return WholeRun(settings, ranks, result, event_counts(folder, ranks - 1))


def assert_resumes_after_a_signal(folder, whole, number, kind, share, saved_step):
    """Signal the last rank once it has seen `share` of its events of a kind. The run must stop at `saved_step`."""
    moment = (whole.ranks - 1, kind, round(whole.event_counts[kind] * share))
    stopped = train(folder, whole.settings, whole.ranks, prepare=partial(arm, folder, moment, number))
    assert stopped.status == 128 + number, stopped.output
    assert "Traceback" not in stopped.output
    assert stopped.steps[-1]["step"] == saved_step
    assert f"Stopped by {number.name} after step {saved_step}." in stopped.output
    assert checkpoint_names(stopped)[-1] == f"step-{saved_step:06d}"

    resumed = train(folder, whole.settings, whole.ranks).succeeded()
    assert f"Resuming after step {saved_step}," in resumed.output
    assert_identical(resumed, whole.result)


def limit_file_size(rank, size):
    """Have the kernel refuse a rank any larger file, as on a full disk."""
    if int(os.environ.get("RANK", 0)) == rank:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def assert_a_failed_save_leaves_the_last_checkpoint(folder, whole, failing_rank):
    settings = whole.settings | {"train.keep_checkpoints": 1, "train.keep_best": False}
    stopped = train_until(1, folder, settings, whole.ranks)
    before = snapshot(stopped.folder / "checkpoints")

    unexplained = settings | {"logging.explained_prompts": 0}  # the samples' file would meet the limit first
    failed = train(folder, unexplained, whole.ranks, prepare=partial(limit_file_size, failing_rank, 8_000))
    failed.refused("output_dir: cannot write to", "step-000002", "File too large", "Earlier checkpoints are whole")
    assert snapshot(failed.folder / "checkpoints") == before

    assert_identical(train(folder, settings, whole.ranks).succeeded(), whole.result)


def exhaust_memory(target, cuda):
    """Make `target` run out of memory, with the error of CUDA's allocator or of the CPU's."""

    def allocate(*_, **__):
        if cuda:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    def allocate_in_a_trained_layer(module, *_):
        if torch.is_grad_enabled() and hasattr(module, "down_proj"):
            allocate()

    if target == STUDENT_LAYER:
        torch.nn.modules.module.register_module_forward_hook(allocate_in_a_trained_layer)
    else:
        pytest.MonkeyPatch().setattr(target, allocate)


def exhaust_memory_in_step(step, target, cuda):
    """Make `target` run out of memory from `step` on, on the last rank only."""
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

    def wrapper(_, take, current_step):
        if is_last_rank and current_step == step:
            exhaust_memory(target, cuda)
        return take()

    around_each_step(wrapper)


def assert_a_lack_of_memory_keeps_the_last_step(folder, whole, ranks, layout, target, phase):
    """Run out of memory in step 2, and resume with settings that need less."""
    settings = whole.settings | layout
    failed = train(folder, settings, ranks, prepare=partial(exhaust_memory_in_step, 2, target, cuda=ranks > 1))
    failed.refused(f"Out of memory {phase}", "Step 1 is saved")
    assert checkpoint_names(failed) == ["step-000001"]

    smaller = {"train.max_tokens_per_micro_batch": 125, "train.activation_checkpointing": True}
    assert_close(train(folder, settings | smaller, ranks).succeeded(), whole.result)


def assert_a_silent_rank_ends_the_job(folder, settings, kind):
    """Freeze rank 1 at its third event of a kind."""
    settings = settings | {"train.rank_timeout": 2}
    result = train(folder, settings, 2, prepare=partial(arm, folder, (1, kind, 3), signal.SIGSTOP))
    result.refused("Rank 0 lost touch with another rank", "train.rank_timeout (2 s)")
