"""Short runs to resume from, and the checks that a resumed run must pass."""

import shutil

import torch
from safetensors.torch import load_file

from opsd.checkpoints import list_checkpoints
from tests.support.ranks import train
from tests.support.runs import assert_close, assert_identical


def three_steps(resumable):
    """Return the settings of a run that keeps a checkpoint of each of its three steps."""
    return resumable | {
        "train.steps": 3,
        "train.warmup_steps": 1,
        "train.save_every": 1,
        "train.keep_checkpoints": 3,
        "train.eval_every": 2,
    }


def copy_up_to_checkpoint(step, result, folder):
    """Copy a finished run into `folder`, without its final model and its checkpoints after `step`.

    The logs run ahead of the last checkpoint, as they do after a kill. Return the copy's run folder.
    """
    run = shutil.copytree(result.folder, folder / "run")
    shutil.rmtree(run / "final")
    for saved_step, checkpoint in list_checkpoints(run / "checkpoints").items():
        if saved_step > step:
            shutil.rmtree(checkpoint)
    return run


def assert_ends_close(result, unbroken):
    """Check the samples, the metrics and the final weights, to rounding."""
    assert_close(result, unbroken)
    found = load_file(result.folder / "final/model.safetensors")
    expected = load_file(unbroken.folder / "final/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def assert_resumes_bit_for_bit(folder, settings, ranks):
    """Train, go on again from the first step's checkpoint, and compare. Return the unbroken run."""
    whole = train(folder / "whole", settings, ranks).succeeded()
    copy_up_to_checkpoint(1, whole, folder)
    resumed = train(folder, settings, ranks).succeeded()
    assert "Resuming after step 1" in resumed.output
    assert_identical(resumed, whole)
    return whole
