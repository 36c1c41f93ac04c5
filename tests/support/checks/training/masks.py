"""Runs whose trajectories have holes in their loss masks, as the observations of an episode would make."""

from dataclasses import replace

import pytest
import torch

from opsd.reporting.sample_files import read_samples
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.naive import Naive
from tests.support.oracle import dense_metrics, load_plain


def mask_with_holes(ids):
    """Leave out about half of the ids, by their values, so that holes fall at the start, inside and at the end."""
    mask = [(token + position) % 2 == 0 for position, token in enumerate(ids)]
    mask[len(ids) // 2] = True
    return mask


def punch_holes():
    """Make the local engines of this process return trajectories with holes."""
    from opsd.rollout.sampler import Sampler

    unmasked = Sampler.trajectory

    def masked(sampler, sample, settings):
        trajectory = unmasked(sampler, sample, settings)
        return replace(trajectory, loss_mask=tuple(mask_with_holes(trajectory.ids)))

    Sampler.trajectory = masked


def check_step_with_holes(train, settings, student, teacher):
    """Take one step with `train(settings, prepare)`, and compare its gradient and its metrics with the oracle's."""
    settings = settings | REVEALING_STEP | {"data.shuffle": False}
    result = train(settings, punch_holes).succeeded()
    masks = [mask_with_holes(line["completion_ids"]) for line in result.rollouts]
    assert {(mask[0], mask[-1]) for mask in masks} == {(True, True), (True, False), (False, True), (False, False)}
    for line, mask in zip(result.rollouts, masks, strict=True):
        assert line.get("loss_mask", [1] * len(mask)) == mask

    naive = Naive(student, settings["data.train"], result.rollouts)
    teacher_model = load_plain(teacher).requires_grad_(False)
    by_sample = []
    for reply, mask in zip(naive.samples(), masks, strict=True):
        student_logits = naive.read(naive.student, reply)[mask]
        teacher_logits = naive.read_privileged(teacher_model, reply)[mask]
        by_sample.append(dense_metrics(student_logits, teacher_logits, beta=0.5))
    means = {name: torch.cat([metrics[name] for metrics in by_sample]).mean() for name in by_sample[0]}
    _, gradients = naive.gradient_of(means["loss"])
    assert_step_matches(result, student, ({name: mean.item() for name, mean in means.items()}, gradients))

    (step,) = result.steps
    lengths = [sum(mask) for mask in masks]
    assert step["completion/tokens"] == sum(lengths)
    assert step["completion/max_length"] == max(lengths)
    assert step["completion/mean_length"] == pytest.approx(sum(lengths) / len(lengths))
    (explained,) = read_samples(result.folder)
    assert sum(token["count"] for token in explained["heaviest"]) == sum(lengths)
