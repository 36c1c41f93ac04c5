from contextlib import ExitStack

import pytest
import torch
from torch import backends

from opsd.distributed.torch_settings import set_up_torch

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
OPERATIONS = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
ALLOCATOR_VARIABLES = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]


@pytest.fixture(autouse=True)
def torchs_defaults(monkeypatch):
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (backends, *OPERATIONS):
        owner.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


def precisions():
    return [operation.fp32_precision for operation in OPERATIONS]


def older_switches():
    return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32


@pytest.mark.parametrize("products", ["highest", "high", "medium"])
@pytest.mark.parametrize("convolutions", [True, False])
def test_float32_is_exact_in_a_run_and_torchs_older_switches_are_restored(products, convolutions):
    torch.set_float32_matmul_precision(products)
    backends.cudnn.allow_tf32 = convolutions
    before = precisions(), older_switches()
    with ExitStack() as cleanup:
        set_up_torch(CPU, cleanup)
        assert set(precisions()) == {"ieee"}
        assert older_switches() == ("highest", False, False)
    assert (precisions(), older_switches()) == before


@pytest.mark.parametrize("owner", [backends, backends.cuda.matmul], ids=["for all", "for products"])
def test_so_are_the_newer_ones_under_which_the_older_cannot_be_read(owner):
    owner.fp32_precision = "tf32"
    before = precisions()
    with ExitStack() as cleanup:
        set_up_torch(CPU, cleanup)
        assert set(precisions()) == {"ieee"}
    assert precisions() == before
    owner.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def is_expandable():
    """torch keeps the allocator's settings even where there is no GPU."""
    return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]


needs_a_cuda_build = pytest.mark.skipif(not backends.cuda.is_built(), reason="needs a CUDA build of torch, but no GPU")


@needs_a_cuda_build
def test_each_run_on_a_gpu_has_expandable_segments_and_the_caller_has_none(monkeypatch):
    emptied_while_expandable = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied_while_expandable.append(is_expandable()))
    for _ in range(2):
        with ExitStack() as cleanup:
            set_up_torch(GPU, cleanup)
            assert is_expandable()
        assert not is_expandable()
    assert emptied_while_expandable == [True, False] * 2


@needs_a_cuda_build
@pytest.mark.parametrize("variable", [*ALLOCATOR_VARIABLES, None])
def test_an_allocator_that_the_user_has_set_up_is_left_alone(monkeypatch, variable):
    with ExitStack() as cleanup:
        if variable:
            monkeypatch.setenv(variable, "max_split_size_mb:64")
        else:
            torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
            cleanup.callback(torch._C._accelerator_setAllocatorSettings, "")
        set_up_torch(GPU, cleanup)
        assert not is_expandable()


@pytest.mark.gpu
def test_float32_convolutions_and_products_agree_with_float64(device):
    """TF32's errors would be about 3e-4."""
    torch.set_float32_matmul_precision("high")
    generator = torch.Generator().manual_seed(0)
    for operation, shapes in (
        (torch.nn.functional.conv2d, [(8, 64, 32, 32), (64, 64, 3, 3)]),
        (torch.matmul, [(512, 512), (512, 512)]),
    ):
        inputs = [torch.randn(shape, generator=generator) for shape in shapes]
        with ExitStack() as cleanup:
            set_up_torch(device, cleanup)
            found = operation(*(tensor.to(device) for tensor in inputs)).cpu()
        expected = operation(*(tensor.double() for tensor in inputs))
        assert (found - expected).norm() / expected.norm() < 2e-5


@pytest.mark.gpu
def test_where_cuda_has_started_a_freed_pool_is_given_back_although_a_moment_lies_in_it(device):
    if device.type == "cpu":
        pytest.skip("CUDA's allocator cannot be rehearsed")
    pool_bytes = 2**30
    torch.empty(pool_bytes, dtype=torch.uint8, device=device)  # the caller's, which stays in the cache
    with ExitStack() as cleanup:
        set_up_torch(device, cleanup)
        before = torch.cuda.memory_reserved(device)
        torch.empty(pool_bytes, dtype=torch.uint8, device=device)
        moment = torch.empty(pool_bytes // 8, dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()
        assert moment.nbytes / 2 < torch.cuda.memory_reserved(device) - before < pool_bytes / 4
