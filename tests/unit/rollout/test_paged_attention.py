import os
import subprocess
import sys

import pytest
import torch

from opsd.rollout.native import backends
from opsd.rollout.native.paged_attention import TorchPagedAttention
from tests.support import checkpoints
from tests.support.files import REPOSITORY, write_rows_for
from tests.support.paging import SHAPES, assert_attends_as_a_list_does
from tests.support.parts import make_models

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_torch_attends_to_pages_as_to_a_list(device, dtype):
    for shape in SHAPES:
        assert_attends_as_a_list_does(TorchPagedAttention(4), shape, device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (16, 8, 128), (28, 4, 128)], ids=str)
def test_triton_attends_to_pages_as_to_a_list(device, dtype, shape):
    if device.type == "cpu":
        pytest.skip("Triton's interpreter has a test of its own")
    from opsd.rollout.native.triton_attention import TritonPagedAttention

    assert_attends_as_a_list_does(TritonPagedAttention(device, dtype), shape, device, dtype, padding=3)


def run_apart(*arguments, **variables):
    """Triton reads its mode as it is imported."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.paging", *arguments]
    done = subprocess.run(
        command, cwd=REPOSITORY, env=os.environ | variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr


def test_the_triton_kernels_are_right_in_the_interpreter_and_under_one_recording(tmp_path):
    model = checkpoints.text_model(tmp_path / "model", layers=1)
    run_apart("interpret", model, write_rows_for((), tmp_path), TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def test_the_triton_kernels_compile_for_a_gpu(tmp_path):
    run_apart("compile_for_hopper", TRITON_CACHE_DIR=str(tmp_path))


class Faulty(TorchPagedAttention):
    def __call__(self, layer, query, key, value, scale):
        return super().__call__(layer, query, key, value, scale * 1.5)


def without_a_compiler(*_):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("kernels", "warning"),
    [
        (lambda *_: TorchPagedAttention(), None),
        (lambda *_: Faulty(), "not torch's"),
        (without_a_compiler, "C compiler"),
    ],
)
def test_kernels_that_fail_their_trial_are_not_used(student, monkeypatch, caplog, kernels, warning):
    monkeypatch.setattr("opsd.rollout.native.triton_attention.TritonPagedAttention", kernels)
    assert (backends._triton_attention(make_models(student).student.network) is None) == bool(warning)
    assert warning in caplog.text if warning else "Triton" not in caplog.text
