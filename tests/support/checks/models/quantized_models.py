"""Compares quantized models with ordinary ones that hold their dequantized weights, in float64."""

from pathlib import Path

import torch
from peft import PeftModel

from opsd.batching import pack
from opsd.checkpoints import write_model
from opsd.config.methods import RolloutSettings
from opsd.holders import open_student
from opsd.models import quantized_layers
from tests.support.checks.models.halves import noted_decoding_steps
from tests.support.files import read_rows
from tests.support.gradients import assert_gradients_match, relative_errors
from tests.support.oracle import completion_logits, load_plain, row_inputs
from tests.support.parts import CPU, completion_ids, make_config, make_groups, make_models, sampled_ids

LORA = {"student.lora": {"r": 2, "alpha": 4}}
QLORA = LORA | {"student.quantization": "nf4"}


def check_student(folder, checkpoint, reference, rows, settings, monkeypatch, device=CPU, tolerance=1e-4):
    """Check a quantized student's logits, gradients, decoding and exports against PEFT over `reference`.

    A `tolerance` above float32's is a share of the norms. Return the run's models.
    """
    models = make_models(checkpoint, settings, device, device)
    backbone = models.student.network
    assert quantized_layers(models.exported)
    adapters = {name: weight for name, weight in models.exported.named_parameters() if weight.requires_grad}
    assert {weight.dtype for weight in adapters.values()} == {backbone.dtype}
    generator = torch.Generator().manual_seed(0)
    for weight in adapters.values():
        weight.detach().copy_(0.1 * torch.randn(weight.shape, generator=generator))

    base = open_student(make_config({"student.model": checkpoint} | settings))
    write_model(models.exported, base, folder / "adapter", merge_lora=False)
    write_model(models.exported, base, folder / "merged", merge_lora=True)
    oracle = PeftModel.from_pretrained(load_plain(reference), folder / "adapter", is_trainable=True).double().eval()
    group = make_groups(models, rows)[0]
    inputs = row_inputs(backbone.family.processor, read_rows(rows)[0], Path(rows).parent)

    def logits_of(model, completions):
        return torch.cat([completion_logits(model, inputs, completion) for completion in completions])

    def assert_close(found, expected):
        assert (found.to(expected) - expected).norm() <= tolerance * expected.norm()

    expected = logits_of(oracle, completion_ids(group))
    head = backbone.head.map(torch.Tensor.double)
    found = head.logits(backbone(packed=pack([(group.student, group.completions)])).double())
    assert_close(found, expected)
    assert_close(logits_of(load_plain(folder / "merged"), completion_ids(group)), expected)

    direction = torch.randn(expected.shape, generator=generator, dtype=torch.float64)
    expected.backward(direction)
    found.backward(direction.to(found))
    gradients = {name: weight.grad.to(CPU, torch.float64) for name, weight in adapters.items()}
    exact = {name: oracle.get_parameter(name).grad for name in gradients}
    if tolerance <= 1e-4:
        assert_gradients_match(gradients, exact, 5e-4)
    else:
        assert relative_errors(gradients, exact)[0] < 2 * tolerance

    steps = noted_decoding_steps(monkeypatch)
    rollout = RolloutSettings(min_new_tokens=4, max_new_tokens=4)
    ((completion,),) = sampled_ids(models.rollout_engine, [group.student], [[0]], rollout)
    if backbone.capabilities.packs_samples:
        assert_close(head.logits(torch.cat(steps).double()), logits_of(oracle, [completion])[1:])
        assert models.rollout_engine.runner.decoding.step(keeps_addresses=False), "the lean step failed its trial"
        assert not (backbone.compiler and backbone.compiler.has_failed)
    return models
