"""A loss mask with holes, on the layouts that pick a token's hidden state in another way."""

import pytest

from tests.support.checks.training.masks import check_step_with_holes
from tests.support.ranks import train

LAYOUTS = {
    "ZeRO-3": {"train.zero_stage": 3, "train.max_tokens_per_micro_batch": 125},
    "a divided sequence": {"train.zero_stage": 0, "train.sequence_parallel_size": 2},
    "the plain path": {"train.zero_stage": 0, "train.backbone": "plain"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_matches_the_oracle(tmp_path, base, student, teacher, layout):
    def on_two_ranks(settings, prepare):
        return train(tmp_path, settings, ranks=2, prepare=prepare)

    check_step_with_holes(on_two_ranks, base | LAYOUTS[layout], student, teacher)
