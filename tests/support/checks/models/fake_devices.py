"""The CUDA code paths without a GPU. Fake tensors hold no data: mixing devices, or reading a value back, raises."""

import copy

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opsd.config.methods import RolloutSettings
from opsd.distributed import WeightStore
from opsd.models import LeanDecoding
from opsd.models.loading.pretrained import PretrainedModel
from opsd.rollout.draws import TorchDraws
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner
from opsd.rollout.sampler import Sampler
from opsd.setup import model_loading, teacher_loading
from opsd.teacher.scoring import Teacher
from tests.support import checkpoints
from tests.support.parts import (
    CPU,
    make_config,
    make_groups,
    make_models,
    open_sides,
    student_loss,
    teacher_inputs,
    teacher_prompt_of,
)

GPU = torch.device("cuda:0")
SECOND_GPU = torch.device("cuda:1")


def move(module, device):
    """Do what `Module.to` does, which cannot turn real parameters into fake ones in place."""
    moved = {weight: torch.nn.Parameter(weight.to(device), weight.requires_grad) for weight in module.parameters()}
    for child in module.modules():
        child._parameters.update({name: moved.get(weight) for name, weight in child._parameters.items()})
        child._buffers.update({name: buffer.to(device) for name, buffer in child._buffers.items()})
    return module


def fake_run(monkeypatch, rows, settings, teacher_device):
    """Build the models as a run does, with the student on a fake GPU. Return the fake mode, the models and groups."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (9, 0))
    groups = make_groups(make_models(settings["student.model"], settings), rows)
    for group in groups:
        for prompt in (group.student, teacher_prompt_of(group)):
            assert (
                prompt.image_prefix and prompt.next_position and prompt.id_array.size
            )  # these need the values, and are cached

    config = make_config(settings | {"train.compile": False})
    student, teachers = open_sides(config)
    dtype = getattr(torch, config.student.dtype)
    loaded = {side.role: side.load_model(dtype, CPU) for side in (student, *teachers.values())}
    twin = copy.deepcopy(loaded["student"]).requires_grad_(False)
    monkeypatch.setattr(PretrainedModel, "load_model", lambda side, _, device: move(loaded[side.role], device))

    # These need the weights' values.
    monkeypatch.setattr("opsd.models.layers.attention_backends.first_that_works", lambda kinds, *_: kinds[0]())
    monkeypatch.setattr("opsd.models.loading.weights.weights_fingerprint", lambda _: "")
    for module in (model_loading, teacher_loading):
        monkeypatch.setattr(module, "choose_path_by_trial", lambda pretrained, _: pretrained)
    monkeypatch.setattr(LeanDecoding, "_run_trials", lambda *_: True)
    monkeypatch.setattr(teacher_loading, "frozen_copy", lambda *given: move(twin, given[-1].device))
    monkeypatch.setattr("opsd.models.backbones.frozen_tower.same_weights", lambda *_: config.teacher.model == "self")

    stores = {"student": WeightStore(GPU), "teacher": WeightStore(teacher_device)}
    with mode:
        return mode, model_loading.load_models(config, student, teachers, stores), groups


def decode_a_burst(engine, prompts, monkeypatch, **changes):
    """Take three steps, up to where their tokens would be read back, and return the last step's."""
    unread = []

    def record(_, samples, steps, settings):
        unread.append(steps)
        for sample in samples:
            sample.ids += [0] * len(steps)
            sample.has_ended = len(sample.ids) == settings.max_new_tokens

    monkeypatch.setattr(Sampler, "record", record)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    vars(engine)["runner"] = ModelRunner(engine.backbone, TorchPagedAttention())
    vars(engine.sampler).update(draws=TorchDraws, _penalised_draws=TorchDraws)
    settings = RolloutSettings(max_new_tokens=4, min_new_tokens=2, top_p=0.9, **changes)
    engine.sample(prompts, [[0, 1]] * len(prompts), settings)
    assert len(unread[-1]) == 3
    return unread[-1][-1]


def assert_a_forward_crosses_devices(monkeypatch, rows, student, teacher, teacher_device, dtype):
    """Score and compute every objective's loss. `teacher` is the fixture's folder, or "self"."""
    monkeypatch.setattr(Teacher, "works_ahead", False)  # tensors are fake in this thread only
    # Autograd's engine needs a real device.
    monkeypatch.setattr(
        torch.autograd, "grad", lambda loss, logits, weights: [logits.detach() * (loss * weights)[:, None].detach()]
    )
    settings = {"student.model": student, "teacher.model": teacher, "student.dtype": dtype}
    mode, models, groups = fake_run(monkeypatch, rows, settings, teacher_device)
    assert {weight.device for weight in models.teachers["teacher"].backbone.parameters()} == {teacher_device}

    every_objective = {"loss.routing": ["distil", "grpo", "rlsd", "sft"], "loss.compile": False}
    with mode:
        scores = models.teachers["teacher"].score(teacher_inputs(groups))
        loss, _ = student_loss(models, groups, every_objective)
    teacher_width = 32 if teacher == "self" else 48
    assert (scores.device, scores.shape) == (GPU, (63, teacher_width))
    assert (loss.device, loss.dtype, loss.requires_grad) == (GPU, torch.float32, True)


def assert_recurrent_layers_cross_devices(monkeypatch, folder, rows, dtype):
    """Score and decode the rows without images, with a Qwen3.5 teacher on the second GPU."""
    settings = {"student.model": checkpoints.qwen3_vl(folder, model_type="qwen3_5"), "student.dtype": dtype}
    mode, models, groups = fake_run(monkeypatch, rows, settings, SECOND_GPU)
    text_groups = [group for group in groups if not teacher_prompt_of(group).images]
    prompts = [teacher_prompt_of(group) for group in text_groups]
    with mode, torch.no_grad():
        scores = models.teachers["teacher"].score(teacher_inputs(text_groups))
        tokens = decode_a_burst(models.teacher_engines["teacher"], prompts, monkeypatch)
    assert scores.shape == (18, 32)
    assert (tokens.device, tokens.shape) == (GPU, (4,))
