"""Teachers on another device than the student, with fake tensors in place of GPUs."""

import threading
from dataclasses import replace

import torch

from opsd.teacher.scoring import Teacher
from tests.support.checks.models.fake_devices import (
    GPU,
    SECOND_GPU,
    assert_a_forward_crosses_devices,
    decode_a_burst,
    fake_run,
)
from tests.support.parts import make_groups, make_models, teacher_inputs, teacher_prompt_of


def test_a_forward_crosses_devices_and_reads_nothing_back(monkeypatch, rows, student, teacher):
    assert_a_forward_crosses_devices(monkeypatch, rows, student, teacher, SECOND_GPU, "bfloat16")


def test_a_burst_of_steps_on_another_device_than_the_head_reads_nothing_back(monkeypatch, rows, student, teacher):
    settings = {"student.model": student, "teacher.model": teacher, "student.dtype": "bfloat16"}
    mode, models, groups = fake_run(monkeypatch, rows, settings, SECOND_GPU)
    with mode:
        engine = replace(models.teacher_engines["teacher"], prefill_tokens=200)
        tokens = decode_a_burst(engine, [teacher_prompt_of(group) for group in groups], monkeypatch)
        penalised = decode_a_burst(engine, [teacher_prompt_of(groups[0])], monkeypatch, repetition_penalty=1.5)
    assert (tokens.device, tokens.shape) == (GPU, (14,))
    assert (penalised.device, penalised.shape) == (GPU, (2,))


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
    batches = [teacher_inputs(batch) for batch in (groups[:2], groups[2:3], [], groups[3:])]
    expected = [models.teachers["teacher"].score(batch) if batch else None for batch in batches]
    models.teachers["teacher"].backbone.register_forward_hook(lambda *_: passes.release())
    scores = models.teachers["teacher"].score_batches(batches)
    first = next(scores)
    assert passes.acquire(timeout=60) and passes.acquire(timeout=60) and not passes.acquire(blocking=False)
    torch.testing.assert_close([first, *scores], expected, rtol=0, atol=0)
