"""The passes before training: the student reads a sample once for all of them, and results skip the mask's holes."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoProcessor

from opsd.alignment import SAME_IDS
from opsd.distributed import single_process_world
from opsd.objectives import load_terms
from opsd.step.forward_passes import run_forward_passes
from opsd.step.meter import StepMeter
from opsd.step.samples import StepSamples
from opsd.step.student_pass import PassResources
from opsd.types import FinishReason, Trajectory
from tests.support.oracle import chat_inputs, completion_logits, load_plain
from tests.support.parts import count_calls, make_config, make_groups, make_models

IDS = (5, 6, 7, 8, 9)
LOSS_MASK = [False, True, False, True, True]
SAMPLER_LOGPROBS = (-1.0, -2.0, -3.0)
TEMPERATURE = 0.5


@pytest.mark.parametrize("reads_entropy", [False, True])
def test_one_pass_gives_all_that_is_wanted_of_the_student(student, rows, reads_entropy):
    settings = {"rollout.temperature": TEMPERATURE, "train.ppo_epochs": 2, "loss.ratio_cap": 2, "loss.top_k": 3}
    config = make_config(settings | {"loss.token_weights": "position_decay"})
    models = replace(make_models(student), served={"teachers.served": SimpleNamespace(bridge=SAME_IDS)})
    text_group = make_groups(models, rows, [IDS])[1]
    trajectory = Trajectory(IDS, tuple(LOSS_MASK), FinishReason.LENGTH, SAMPLER_LOGPROBS)
    sample = replace(text_group.targets[0].sample, ids=trajectory.loss_ids, objectives={"distil": 1.0})
    group = text_group.with_targets([replace(text_group.targets[0], trajectory=trajectory, sample=sample)])
    world = single_process_world()
    engine = SimpleNamespace(gathered_parameters=lambda but: nullcontext())
    resources = PassResources(models, engine, config, world, StepMeter(config, world, models.backbones))
    batch = SimpleNamespace(mini_batches=[range(1)])
    samples = StepSamples((sample,), (trajectory,), ({},))

    calls = count_calls(models.student.network)
    terms = load_terms(config)
    measured = run_forward_passes(
        resources, batch, [group], samples, terms, ["student"], plugins_read_entropy=reads_entropy
    )
    assert len(calls) == 1

    inputs = chat_inputs(AutoProcessor.from_pretrained(student), "Two and two?", images=[])
    logits = completion_logits(load_plain(student), inputs, IDS).detach()
    policy_logprobs = (logits / TEMPERATURE).log_softmax(-1)[range(len(IDS)), IDS][LOSS_MASK]
    log_ratios = logits.log_softmax(-1)[range(len(IDS)), IDS][LOSS_MASK] - torch.tensor(SAMPLER_LOGPROBS)
    index = sample.index
    assert measured.plugin_logprobs["student"][index].tolist() == pytest.approx(policy_logprobs.tolist(), abs=1e-4)
    assert measured.old_logprobs[index].tolist() == pytest.approx(policy_logprobs.tolist(), abs=1e-4)
    assert measured.sampler_log_ratios[index].tolist() == pytest.approx(log_ratios.tolist(), abs=1e-4)
    entropy = torch.special.entr((logits / TEMPERATURE).softmax(-1)).sum(-1)[LOSS_MASK]
    expected_entropy = {index: pytest.approx(entropy.tolist(), abs=1e-4)} if reads_entropy else {}
    assert {key: values.tolist() for key, values in measured.entropy.items()} == expected_entropy
    # A server is asked about every token that it reads.
    assert measured.student_top_k[index].tolist() == logits.topk(3).indices.tolist()
