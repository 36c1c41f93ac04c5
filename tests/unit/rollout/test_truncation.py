import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from opsd.rollout.truncation import truncate
from tests.support.draws import naive_floor


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (None, 0.7), (20, 0.5), (999, 0.01), (None, 1)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    logits = 2 * torch.randn(30, 100, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 100)(None, logits))
    assert torch.equal(truncate(logits, top_k, top_p), expected)


@pytest.mark.parametrize("spread", [0.01, 1, 8])
@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.95, 0.999])
def test_top_p_keeps_what_a_sort_in_float64_keeps_at_a_real_vocabulary(spread, top_p):
    logits = spread * torch.randn(3, 151_669, generator=torch.Generator().manual_seed(0))
    logits[1] = logits[1].bfloat16()  # many ties
    logits[2, ::2] = -torch.inf
    for row, kept in zip(logits, truncate(logits, None, top_p).isfinite(), strict=True):
        floor = naive_floor(row, top_p=top_p)
        assert kept[row >= floor].all()
        assert not kept[row < floor - 2e-6].any()
