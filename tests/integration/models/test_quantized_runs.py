"""Runs with models that are held in 4 or 8 bits."""

import pytest
import torch

from tests.support import checkpoints
from tests.support.checks.models.quantized_models import LORA, check_student
from tests.support.checks.training.quantized_runs import (
    QLORA,
    check_nf4_teacher,
    check_qlora_step,
    check_resuming_export_and_evaluation,
)
from tests.support.checks.training.runs import layout, write_text_task
from tests.support.files import edited_weights, write_rows_for
from tests.support.quantized import dequantized, needs_bitsandbytes

pytestmark = needs_bitsandbytes


@pytest.fixture(scope="module")
def text_task(base, tmp_path_factory):
    return base | write_text_task(tmp_path_factory.mktemp("task")) | {"rollout.samples_per_prompt": 2}


def test_an_nf4_teacher_gives_the_step_of_its_dequantized_weights(text_task, tmp_path):
    check_nf4_teacher(tmp_path, text_task, ranks=1)


def test_qlora_on_two_ranks_has_the_gradient_of_lora_over_the_dequantized_weights(text_task, tmp_path):
    check_qlora_step(tmp_path, text_task | layout(2, 125), ranks=2)


def test_a_qlora_run_resumes_exports_and_evaluates_as_it_was_trained(text_task, tmp_path):
    check_resuming_export_and_evaluation(tmp_path, text_task | QLORA | {"teacher.quantization": "int8"}, ranks=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quantization", "dtype", "tolerance"),
    [("nf4", "float32", 1e-4), ("nf4", "bfloat16", 0.03), ("int8", "bfloat16", 0.06)],
)
def test_compiled_passes_and_decoding_on_a_gpu(tmp_path, monkeypatch, device, quantization, dtype, tolerance):
    checkpoint = checkpoints.text_model(tmp_path / "base", hidden=128, head_dim=32, initializer_range=0.05)
    with edited_weights(checkpoint) as weights:  # so that both dtypes quantize the same values
        weights |= {name: weight.to(torch.bfloat16) for name, weight in weights.items()}
    reference = dequantized(checkpoint, tmp_path / "reference", quantization)
    settings = LORA | {"student.quantization": quantization, "student.dtype": dtype, "train.compile": True}
    check_student(
        tmp_path, checkpoint, reference, write_rows_for((), tmp_path), settings, monkeypatch, device, tolerance
    )
