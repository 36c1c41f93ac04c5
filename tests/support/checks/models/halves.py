"""Checks a decoder's halves, in passes and in decoding, against transformers' own model in float64."""

from pathlib import Path

import torch

from opsd.batching import pack
from opsd.config.methods import RolloutSettings
from opsd.models.trainable import add_lora, freeze_parts
from opsd.rollout.native.runner import ModelRunner
from opsd.types import PrefixCache
from tests.support.files import read_rows
from tests.support.gradients import assert_gradients_match, relative_errors
from tests.support.oracle import completion_logits, load_plain, row_inputs
from tests.support.parts import CPU, completion_ids, make_config, make_groups, make_models, sampled_ids

LORA = {"student.lora": {"r": 2}}
SOME_LORA = {"student.lora": {"r": 2, "target_modules": ["v_proj", "down_proj"]}}
CHECKPOINTING = {"train.activation_checkpointing": True}


def models_and_oracle(checkpoint, settings, device=CPU):
    """Build a run's models, with the student's weights moved from their start, and that student in float64."""
    models = make_models(checkpoint, settings, device, device)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in models.student.network.decoder.parameters():  # biases and LoRA start as zeros, and norms as ones
            weight += 0.05 * torch.randn(weight.shape, generator=generator).to(weight)

    oracle = load_plain(checkpoint)
    student = make_config(settings).student
    model = models.exported
    if student.lora:
        add_lora(oracle, freeze_parts(oracle, models.student.network.family, student), student.lora)
        model = model.get_base_model()
    oracle.load_state_dict(model.state_dict())
    return models, dict(model.named_parameters()), oracle


def assert_compiled_passes_match_float64(checkpoint, rows, settings, device=CPU, after_prefill=False):
    """Compare the logits, with and without gradient, and the gradient of each weight. Return the student's backbone."""
    models, weights, oracle = models_and_oracle(checkpoint, settings | {"train.compile": True}, device)
    backbone = models.student.network
    groups = make_groups(models, rows)[:3]
    samples = [(group.student, group.completions) for group in groups]

    expected = []
    for row, group in zip(read_rows(rows), groups, strict=False):
        inputs = row_inputs(backbone.family.processor, row, Path(rows).parent)
        expected += [completion_logits(oracle, inputs, completion) for completion in completion_ids(group)]
    expected = torch.cat(expected)
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    expected.backward(direction)

    def logits(cache=None):
        return (backbone(packed=pack(samples, cache)) @ backbone.head.weight.T).to(CPU, torch.float64)

    cache = None
    if after_prefill:
        prefill = backbone.prefill([prompt for prompt, _ in samples])
        cache = PrefixCache(prefill.prompts, prefill.rows, prefill.states, prefill.recurrent)
    found = logits(cache)
    found.backward(direction)
    with torch.no_grad():
        _assert_close(logits(), expected, backbone.dtype)
    _assert_close(found, expected, backbone.dtype)

    gradients = {name: weight.grad.to(CPU, torch.float64) for name, weight in weights.items() if weight.requires_grad}
    exact = {name: oracle.get_parameter(name).grad for name in gradients}
    if backbone.dtype == torch.float32:
        assert_gradients_match(gradients, exact, 5e-4)
    else:
        assert relative_errors(gradients, exact)[0] < 0.1
    assert backbone.halves is not None and not backbone.compiler.has_failed
    return backbone


def assert_decoding_matches_float64(checkpoint, rows, settings, monkeypatch, device=CPU):
    """Compare the logits of each step of two samples, and return the models. No weight may change."""
    models, weights, oracle = models_and_oracle(checkpoint, settings, device)
    backbone = models.student.network
    before = {name: weight.clone() for name, weight in weights.items()}
    steps = noted_decoding_steps(monkeypatch)
    prompt = make_groups(models, rows)[0].student
    rollout = RolloutSettings(samples_per_prompt=2, min_new_tokens=6, max_new_tokens=6)
    (completions,) = sampled_ids(models.rollout_engine, [prompt], [[0, 1]], rollout)

    inputs = row_inputs(backbone.family.processor, read_rows(rows)[0], Path(rows).parent)
    with torch.no_grad():
        expected = torch.stack([completion_logits(oracle, inputs, completion)[1:] for completion in completions])
        found = torch.stack(steps, 1) @ backbone.head.weight.T
    _assert_close(found.to(CPU, torch.float64), expected, backbone.dtype)
    assert all(torch.equal(weight, before[name]) for name, weight in weights.items())

    decoding = models.rollout_engine.runner.decoding
    assert decoding.step(keeps_addresses=False) is not None, "the lean step failed its trial"
    assert decoding.is_compiled == (backbone.compiler is not None)
    assert not (backbone.compiler and backbone.compiler.has_failed)
    return models


def noted_decoding_steps(monkeypatch):
    """Return a list that gains the hidden states of each step of the native engine."""
    steps = []
    step = ModelRunner.step

    def noted_step(*arguments):
        steps.append(step(*arguments).clone())
        return steps[-1]

    monkeypatch.setattr(ModelRunner, "step", noted_step)
    return steps


def _assert_close(found, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 0.06
    assert (found - expected).norm() <= tolerance * expected.norm()
