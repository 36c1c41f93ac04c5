"""The Triton kernels of decoding, without a GPU. The nightly tier has more shapes."""

from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.files import write_rows_for
from tests.support.ranks import run_function

pytest.importorskip("triton")
from tests.support.checks.models import triton_kernels


def test_the_kernels_attend_to_pages_as_to_a_list_in_the_interpreter(tmp_path):
    """Five readers with four heads each fill two tiles of queries. The second round meets pages that are empty."""
    check = partial(triton_kernels.assert_interpreted_kernels_attend_as_a_list_does, (4, 1, 24), rounds=2, page_size=2)
    run_function(tmp_path, check).succeeded()


def test_one_recording_of_the_kernels_serves_two_rollouts(tmp_path):
    checkpoint = checkpoints.text_model(tmp_path / "model", layers=1)
    check = partial(triton_kernels.assert_one_recording_serves_two_rollouts, checkpoint, write_rows_for((), tmp_path))
    run_function(tmp_path, check).succeeded()


def test_the_kernels_compile_for_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton_kernels.assert_kernels_compile_for_hopper("bf16", heads=16, key_heads=8, dim=128)
    triton_kernels.assert_draws_compile_for_hopper("bf16", has_floors=False)


def test_the_kernels_draw_as_the_naive_race_does_in_the_interpreter(tmp_path):
    check = partial(triton_kernels.assert_interpreted_kernels_draw_as_the_naive_race_does, width=300)
    run_function(tmp_path, check).succeeded()
