"""The Triton kernels of decoding, on the shapes that tests/integration/rollout/test_triton_kernels.py leaves out."""

from functools import partial

import pytest

from tests.support.paging import SHAPES
from tests.support.ranks import run_function

pytest.importorskip("triton")
from tests.support.checks.models import triton_kernels


@pytest.mark.parametrize(("shape", "rounds"), [(SHAPES[0], 1), (SHAPES[1], 1), (SHAPES[2], 3)], ids=str)
def test_the_kernels_attend_to_pages_as_to_a_list_in_the_interpreter(tmp_path, shape, rounds):
    run_function(
        tmp_path, partial(triton_kernels.assert_interpreted_kernels_attend_as_a_list_does, shape, rounds)
    ).succeeded()


@pytest.mark.parametrize(("dtype", "heads", "key_heads", "dim"), [("bf16", 8, 2, 256), ("fp32", 4, 2, 8)])
def test_the_kernels_compile_for_a_gpu(tmp_path, monkeypatch, dtype, heads, key_heads, dim):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton_kernels.assert_kernels_compile_for_hopper(dtype, heads, key_heads, dim)


@pytest.mark.parametrize("width", [5, 256, 1025])
def test_the_kernels_draw_as_the_naive_race_does_in_the_interpreter(tmp_path, width):
    check = partial(triton_kernels.assert_interpreted_kernels_draw_as_the_naive_race_does, width)
    run_function(tmp_path, check).succeeded()


def test_the_kernel_finds_the_nucleus_of_a_sort_in_the_interpreter(tmp_path):
    run_function(tmp_path, triton_kernels.assert_interpreted_kernel_finds_the_nucleus).succeeded()


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_draws_with_top_p_compile_for_a_gpu(tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton_kernels.assert_draws_compile_for_hopper(dtype, has_floors=True)
