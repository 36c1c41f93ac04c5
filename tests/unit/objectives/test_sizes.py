import pytest
import torch

from opsd.objectives.sizes import block_tokens, chunk_tokens, piece_tokens

GPU = torch.device("cuda")


@pytest.mark.parametrize(
    ("asked", "width", "expected"),
    [(12_000, 151_936, 12_000), (16_384, 151_936, 8192), (8192, 262_208, 4096), (8192, 262_144, 4096)],
)
def test_a_chunks_logits_can_be_indexed_with_32_bits(asked, width, expected):
    assert chunk_tokens(asked, width) == expected


def test_only_the_gradient_grows_with_a_long_chunk_on_a_gpu():
    assert [block_tokens(chunk, 151_936, GPU) for chunk in (64, 2048, 8192)] == [64, 1024, 1024]
    assert piece_tokens(151_936, GPU) == 256
