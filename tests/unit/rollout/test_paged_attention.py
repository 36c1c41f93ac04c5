import pytest
import torch

from opsd.rollout.native import backends
from opsd.rollout.native.paged_attention import TorchPagedAttention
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


class Faulty(TorchPagedAttention):
    def __call__(self, layer, query, key, value, scale):
        return super().__call__(layer, query, key, value, scale * 1.5)


def without_a_compiler(*_):
    raise RuntimeError("Failed to find C compiler.")


def without_libcuda(*_):
    raise AssertionError("libcuda.so cannot found!")


def without_a_cache(*_):
    raise OSError("Read-only file system: '/.triton'")


@pytest.mark.parametrize(
    ("kernels", "warning"),
    [
        (lambda *_: TorchPagedAttention(), None),
        (lambda *_: Faulty(), "not torch's"),
        (without_a_compiler, "C compiler"),
        (without_libcuda, "libcuda"),
        (without_a_cache, "Read-only"),
    ],
)
def test_kernels_that_fail_their_trial_are_not_used(student, monkeypatch, caplog, kernels, warning):
    monkeypatch.setattr("opsd.rollout.native.triton_attention.TritonPagedAttention", kernels)
    assert (backends._try_triton_attention(make_models(student).student.network) is None) == bool(warning)
    assert warning in caplog.text if warning else "Triton" not in caplog.text
