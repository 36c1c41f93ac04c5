"""The CUDA code paths without a GPU. Fake tensors hold no data: mixing devices, or reading a value back, raises."""

import copy
import threading
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opsd.config.methods import RolloutSettings
from opsd.distributed import WeightStore
from opsd.models.loading.pretrained import PretrainedModel
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner
from opsd.rollout.sampler import Sampler
from opsd.setup import model_loading, teacher_loading
from opsd.teacher.scoring import Teacher
from tests.support import checkpoints
from tests.support.parts import CPU, make_config, make_groups, make_models, open_sides, student_loss

GPU = torch.device("cuda:0")


def move(module, device):
    """`Module.to`, which cannot turn real parameters into fake ones in place."""
    moved = {weight: torch.nn.Parameter(weight.to(device), weight.requires_grad) for weight in module.parameters()}
    for child in module.modules():
        child._parameters.update({name: moved.get(weight) for name, weight in child._parameters.items()})
        child._buffers.update({name: buffer.to(device) for name, buffer in child._buffers.items()})
    return module


@pytest.fixture
def fake_run(student, rows, monkeypatch):
    """Builds the models as a run does, with the student on a fake GPU."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (9, 0))

    def build(settings, teacher_device):
        groups = make_groups(make_models(student, settings), rows)
        assert all(
            each.image_prefix and each.next_position for group in groups for each in (group.student, group.teacher)
        )  # these need the values
        config = make_config({"student.model": student} | settings)
        ours, theirs = open_sides(config)
        loaded = {
            each.role: each.load_model(getattr(torch, config.student.dtype), CPU) for each in (ours, *theirs.values())
        }
        twin = copy.deepcopy(loaded["student"]).requires_grad_(False)
        monkeypatch.setattr(PretrainedModel, "load_model", lambda each, _, device: move(loaded[each.role], device))
        # These need the weights' values.
        monkeypatch.setattr("opsd.models.loading.weights.weights_fingerprint", lambda _: "")
        for module in (model_loading, teacher_loading):
            monkeypatch.setattr(module, "by_trial", lambda pretrained, _: pretrained)
        monkeypatch.setattr(teacher_loading, "frozen_copy", lambda *given: move(twin, given[-1].device))
        monkeypatch.setattr(
            "opsd.models.backbones.frozen_tower.same_weights", lambda *_: config.teacher.model == "self"
        )
        stores = {"student": WeightStore(GPU), "teacher": WeightStore(teacher_device)}
        with mode:
            return mode, model_loading.load_models(config, ours, theirs, stores), groups

    return build


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("teacher_device", [torch.device("cuda:1"), CPU], ids=str)
@pytest.mark.parametrize("separate", [True, False], ids=["separate teacher", "self"])
def test_a_forward_crosses_devices_and_reads_nothing_back(
    fake_run, monkeypatch, teacher, separate, teacher_device, dtype
):
    monkeypatch.setattr(Teacher, "works_ahead", False)  # tensors are fake in this thread only
    # Autograd's engine needs a real device.
    monkeypatch.setattr(
        torch.autograd, "grad", lambda loss, logits, weights: [logits.detach() * (loss * weights)[:, None].detach()]
    )
    settings = {"teacher.model": teacher if separate else "self", "student.dtype": dtype}
    mode, models, groups = fake_run(settings, teacher_device)
    assert {weight.device for weight in models.teachers["teacher"].backbone.parameters()} == {teacher_device}
    with mode:
        scores = models.teachers["teacher"].score(groups)
        loss, _ = student_loss(
            models, groups, {"loss.routing": ["distil", "grpo", "rlsd", "sft"], "loss.compile": False}
        )
    assert (scores.device, scores.shape) == (GPU, (63, 48 if separate else 32))
    assert (loss.device, loss.dtype, loss.requires_grad) == (GPU, torch.float32, True)


def decode_a_burst(engine, prompts, monkeypatch):
    """Three steps, up to where their tokens would be read back."""
    unread, settings = [], RolloutSettings(max_new_tokens=4, min_new_tokens=2, top_p=0.9)

    def record(_, samples, steps, settings):
        unread.append(steps)
        for sample in samples:
            sample.ids += [0] * len(steps)
            sample.has_ended = len(sample.ids) == settings.max_new_tokens

    monkeypatch.setattr(Sampler, "record", record)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    vars(engine)["runner"] = ModelRunner(engine.backbone, TorchPagedAttention())
    engine.sample(prompts, [[0, 1]] * len(prompts), settings)
    assert len(unread[-1]) == 3
    return unread[-1][-1]


def test_a_burst_of_steps_on_another_device_than_the_head_reads_nothing_back(fake_run, teacher, monkeypatch):
    mode, models, groups = fake_run({"teacher.model": teacher, "student.dtype": "bfloat16"}, torch.device("cuda:1"))
    with mode:
        engine = replace(models.teacher_engines["teacher"], prefill_tokens=200)
        tokens = decode_a_burst(engine, [group.teacher for group in groups], monkeypatch)
    assert (tokens.device, tokens.shape) == (GPU, (14,))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recurrent_layers_cross_devices_and_read_nothing_back(tmp_path, fake_run, monkeypatch, dtype):
    model, other = checkpoints.qwen3_vl(tmp_path, model_type="qwen3_5"), torch.device("cuda:1")
    mode, models, groups = fake_run({"student.model": model, "student.dtype": dtype}, other)
    prompts = [group.teacher for group in groups if not group.teacher.images]
    with mode, torch.no_grad():
        assert models.teachers["teacher"].score([group for group in groups if not group.teacher.images]).shape == (
            18,
            32,
        )
        tokens = decode_a_burst(models.teacher_engines["teacher"], prompts, monkeypatch)
    assert (tokens.device, tokens.shape) == (GPU, (4,))


def test_a_teacher_elsewhere_starts_on_the_next_batch_before_it_is_asked(student, teacher, rows, monkeypatch):
    models = make_models(student, {"teacher.model": teacher})
    assert (
        not models.teachers["teacher"].works_ahead
        and replace(
            models.teachers["teacher"], head=models.teachers["teacher"].head.map(lambda each: each.to("meta"))
        ).works_ahead
    )
    monkeypatch.setattr(Teacher, "works_ahead", True)
    groups, passes = make_groups(models, rows), threading.Semaphore(0)
    batches = [groups[:2], groups[2:3], [], groups[3:]]
    expected = [models.teachers["teacher"].score(batch) if batch else None for batch in batches]
    models.teachers["teacher"].backbone.register_forward_hook(lambda *_: passes.release())
    scores = models.teachers["teacher"].score_each(batches)
    first = next(scores)
    assert passes.acquire(timeout=60) and passes.acquire(timeout=60) and not passes.acquire(blocking=False)
    torch.testing.assert_close([first, *scores], expected, rtol=0, atol=0)
