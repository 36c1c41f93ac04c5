"""Signals, full disks, no memory and dead ranks."""

import os
import resource
import signal
from functools import partial

import pytest
import torch

from tests.support.interruptions import arm, event_counts, train_until
from tests.support.ranks import train
from tests.support.runs import assert_close, assert_identical, checkpoint_names, snapshot
from tests.support.steps import around_each_step


@pytest.fixture(scope="module")
def wholes(resumable, tmp_path_factory):
    """For one rank and for two, the unbroken ZeRO-3 run and its last rank's count of events."""
    runs = {}
    for ranks in (1, 2):
        folder = tmp_path_factory.mktemp("whole")
        result = train(folder, resumable | {"train.zero_stage": 3}, ranks, prepare=partial(arm, folder)).succeeded()
        runs[ranks] = result, event_counts(folder, ranks - 1)
    return runs


@pytest.mark.parametrize(
    ("ranks", "kind", "share", "number"),
    [
        (2, "backward", 0.4, signal.SIGTERM),
        (2, "inference", 0.75, signal.SIGINT),
        (2, "save", 0.1, signal.SIGUSR1),
        (1, "backward", 0.6, signal.SIGINT),
        (1, "forward", 0.6, signal.SIGTERM),
        (1, "optimizer", 0.5, signal.SIGTERM),
    ],
)
def test_a_signal_to_one_rank_makes_all_save_and_leave(tmp_path, resumable, wholes, ranks, kind, share, number):
    (whole, counts), settings = wholes[ranks], resumable | {"train.zero_stage": 3}
    moment = ranks - 1, kind, round(counts[kind] * share)
    stopped = train(tmp_path, settings, ranks, prepare=partial(arm, tmp_path, moment, number))
    step = stopped.steps[-1]["step"]
    assert stopped.status == 128 + number and "Traceback" not in stopped.output, stopped.output
    assert f"Stopped by {number.name} after step {step}." in stopped.output and step < 6
    assert checkpoint_names(stopped)[-1] == f"step-{step:06d}"
    resumed = train(tmp_path, settings, ranks).succeeded()
    assert f"Resuming after step {step}," in resumed.output
    assert_identical(resumed, whole)


def test_an_evaluation_that_a_signal_put_off_is_made_up(tmp_path, resumable, unbroken):
    assert [line["step"] for line in train_until(3, tmp_path, resumable).evaluations] == [0]
    assert_identical(train(tmp_path, resumable).succeeded(), unbroken)


def test_a_signal_before_the_first_step(tmp_path, resumable, unbroken):
    stopped = train(tmp_path, resumable, prepare=partial(arm, tmp_path, (0, "inference", 5), signal.SIGTERM))
    assert stopped.status == 143 and "Nothing was trained yet" in stopped.output and not checkpoint_names(stopped)
    assert_identical(train(tmp_path, resumable).succeeded(), unbroken)


def limit_file_size(rank, size):
    """The kernel then refuses a larger file, as on a full disk."""
    if int(os.environ.get("RANK", 0)) == rank:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_save_that_fails_on_one_rank_leaves_the_last_checkpoint_whole(tmp_path, resumable, wholes, rank):
    settings = resumable | {"train.zero_stage": 3, "train.keep_checkpoints": 1, "train.keep_best": False}
    before = snapshot(train_until(2, tmp_path, settings, 2).folder / "checkpoints")
    unexplained = settings | {"logging.explained_prompts": 0}  # the samples' file would meet the limit first
    full = train(tmp_path, unexplained, 2, prepare=partial(limit_file_size, rank, 8_000))
    full.refused("output_dir: cannot write to", "step-000004", "File too large", "Earlier checkpoints are whole")
    assert snapshot(full.folder / "checkpoints") == before
    assert_identical(train(tmp_path, settings, 2).succeeded(), wholes[2][0])


def test_a_final_model_that_does_not_fit_costs_no_training(tmp_path, resumable, unbroken):
    full = train(tmp_path, resumable, prepare=partial(limit_file_size, 0, 100_000)).refused("Cannot write the model")
    assert not list(full.folder.glob("final*"))
    resumed = train(tmp_path, resumable).succeeded()
    assert "Resuming after step 6" in resumed.output
    assert_identical(resumed, unbroken)


FORWARD = "a layer of the student's, in training"


def exhaust_memory(target, cuda):
    def allocate(*_, **__):
        if cuda:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    if target == FORWARD:
        torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_: allocate() if torch.is_grad_enabled() and hasattr(module, "down_proj") else None
        )
    else:
        pytest.MonkeyPatch().setattr(target, allocate)


@pytest.mark.parametrize(
    ("target", "cuda", "settings", "advice"),
    [
        ("transformers.AutoModelForImageTextToText.from_pretrained", True, {}, "teacher.placement"),
        ("opsd.rollout.native.kv_cache.KVCache.add_prompt", False, {}, "Lower rollout.max_cache_tokens (131072)"),
        ("opsd.teacher.scoring.Teacher.score", True, {}, "Lower train.max_tokens_per_micro_batch (16384)"),
        ("opsd.objectives.chunked_loss._KnownGradients.backward", False, {}, "lower loss.chunk_tokens (256)"),
        ("opsd.teacher.scoring.Teacher.score", False, {"train.gradient_accumulation_steps": 2}, "Raise train.grad"),
        ("torch.optim.AdamW.step", True, {}, "train.offload_optimizer"),
    ],
)
def test_out_of_memory_names_the_setting(tmp_path, base, target, cuda, settings, advice):
    train(tmp_path, base | settings, prepare=partial(exhaust_memory, target, cuda)).refused("Out of memory", advice)


def exhaust_memory_in_step(step, target, cuda):
    """On the last rank only."""

    def wrapper(components, take, current):
        if current == step and components.world.rank == components.world.size - 1:
            exhaust_memory(target, cuda)
        return take()

    around_each_step(wrapper)


SAMPLER, LOSS = "opsd.rollout.sampler.Sampler.choose", "opsd.objectives.loss.Loss.gradient"
BACKWARD = "opsd.objectives.chunked_loss._KnownGradients.backward"


@pytest.mark.parametrize(
    ("ranks", "layout", "target", "phase"),
    [
        (2, {"train.zero_stage": 3}, SAMPLER, "while sampling"),
        (2, {"teacher.placement": "sharded"}, "opsd.teacher.scoring.Teacher._read", "in the teacher's pass"),
        (2, {"train.zero_stage": 0}, "opsd.models.backbones.packed.PackedBackbone.forward", "in the teacher's pass"),
        (2, {"train.zero_stage": 2, "train.reuse_prompt_pass": False}, FORWARD, "in the student's pass"),
        (2, {"train.zero_stage": 3}, LOSS, "in the student's pass"),
        (1, {"train.zero_stage": 3}, BACKWARD, "in the student's pass"),
    ],
)
def test_out_of_memory_on_one_rank_keeps_the_last_whole_step(
    tmp_path, resumable, unbroken, ranks, layout, target, phase
):
    settings = resumable | layout
    failed = train(tmp_path, settings, ranks, prepare=partial(exhaust_memory_in_step, 2, target, cuda=ranks > 1))
    failed.refused(f"Out of memory {phase}", "Step 1 is saved")
    assert checkpoint_names(failed) == ["step-000001"]
    smaller = {"train.max_tokens_per_micro_batch": 125, "train.activation_checkpointing": True}
    assert_close(train(tmp_path, settings | smaller, ranks).succeeded(), unbroken)


def test_out_of_memory_among_collective_calls_leaves_the_last_checkpoint(tmp_path, resumable, unbroken):
    failed = train(tmp_path, resumable, 2, prepare=partial(exhaust_memory_in_step, 4, BACKWARD, cuda=True))
    assert failed.status and "Out of memory in the student's pass" in failed.output, failed.output
    assert_close(train(tmp_path, resumable, 2).succeeded(), unbroken)


@pytest.mark.parametrize(("stage", "kind"), [(0, "backward"), (2, "inference"), (3, "backward")])
def test_a_rank_that_falls_silent_ends_the_job(tmp_path, base, stage, kind):
    settings = base | {"train.zero_stage": stage, "train.rank_timeout": 5}
    result = train(tmp_path, settings, 2, prepare=partial(arm, tmp_path, (1, kind, 3), signal.SIGSTOP))
    result.refused("Rank 0 lost touch with another rank", "train.rank_timeout (5 s)")
