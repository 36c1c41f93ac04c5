"""Tokens that a trajectory's mask leaves out are read by every model, and count in no weight, mean or metric."""

import pytest
import torch

from tests.support.checks.training.masks import check_step_with_holes, mask_with_holes, punch_holes
from tests.support.naive import LINEAR_STEPS, Naive, chosen
from tests.support.objectives import dense_divergence
from tests.support.oracle import load_plain
from tests.support.ranks import train


def test_a_step_on_two_ranks_matches_the_oracle(tmp_path, base, student, teacher):
    def on_two_ranks(settings, prepare):
        return train(tmp_path, settings, ranks=2, prepare=prepare)

    settings = base | {"train.zero_stage": 2, "train.max_tokens_per_micro_batch": 200}
    check_step_with_holes(on_two_ranks, settings, student, teacher)


def by_gap(samples):
    """Weigh each token by its models' disagreement, less with every token that came before it."""
    weights = []
    for sample in samples:
        gaps = (sample.logprobs - sample.teacher_logprobs).abs()
        weights.append(gaps / gaps.mean() * 0.8 ** torch.arange(len(sample.ids)))
    return weights


def test_token_weights_sample_means_and_ratios_match_the_oracle(tmp_path, base, student, teacher, rows):
    teacher_model = load_plain(teacher).requires_grad_(False)

    def method(naive, step):
        initial_student = naive.snapshot()
        groups = naive.groups(step)
        for mini_batch in (groups[:3], groups[3:]):
            losses = []
            for reply in (reply for group in mini_batch for reply in group):
                mask = mask_with_holes(reply.ids)
                student_logits = naive.read(naive.student, reply)
                teacher_logits = naive.read_privileged(teacher_model, reply)
                old_logprobs = chosen(naive.read(initial_student, reply), reply)[mask]
                gaps = (old_logprobs - chosen(teacher_logits, reply)[mask]).abs()
                weights = gaps / gaps.mean() * 0.8 ** torch.arange(sum(mask))
                ratios = (chosen(student_logits, reply)[mask].detach() - old_logprobs).exp().clamp(max=1.01)
                divergences = dense_divergence(student_logits, teacher_logits, reply.ids)[mask]
                losses.append((weights * ratios * divergences).mean())
            yield torch.stack(losses).mean()

    settings = {
        "data.shuffle": False,
        "rollout.samples_per_prompt": 2,
        "train.mini_batches": 2,
        "loss.ratio_cap": 1.01,
        "loss.reduction": "sample_mean",
        "loss.token_weights": f"{__name__}:by_gap",
    }
    result = train(tmp_path, base | LINEAR_STEPS | settings, prepare=punch_holes).succeeded()
    Naive(student, rows, result.rollouts).train(method, steps=1).assert_matches(result)
    assert result.steps[0]["ratio/mean"] != pytest.approx(1, abs=1e-6)
