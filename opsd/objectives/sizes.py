"""The numbers of tokens that the loss processes at once. A chunk is divided into blocks, and a block into pieces.

- A chunk's gradient with respect to the logits exists all at once, and is added to the LM head's gradient with one
  matrix product. That product reads and writes the head's whole gradient, so a GPU needs long chunks.
- A block's float32 logits exist all at once.
- A piece is what uncompiled element-wise code takes at once, so that its many temporaries stay small.

In this module, `width` is the number of logits for each token.
"""

import torch

# Kernels may index a tensor with 32 bits.
_MAX_CHUNK_LOGITS = 2**31 - 1
# With 152,000 ids this gives 1,024 tokens, at which a matrix product is bound by arithmetic and not by memory.
_GPU_BLOCK_LOGITS = 300_000_000
_GPU_PIECE_LOGITS = 40_000_000
# For each CPU thread. These stay in its cache, and are enough to repay the Python overhead of calling an objective.
_CPU_PIECE_LOGITS = 300_000
# The plain divergence has less Python overhead, and gains more from staying in the nearest cache.
_CPU_DIVERGENCE_LOGITS = 100_000


def chunk_tokens(chunk_size: int, width: int) -> int:
    """Return the tokens in a chunk: `chunk_size`, or fewer if 32 bits could not index their [tokens, width] logits."""
    if chunk_size * width <= _MAX_CHUNK_LOGITS:
        return chunk_size
    return _tokens_within(_MAX_CHUNK_LOGITS, width)


def block_tokens(chunk_size: int, width: int, device: torch.device) -> int:
    """Return how many tokens' float32 logits the loss holds at once, with `width` logits for each token.

    On a CPU that is a whole chunk. Shorter blocks would save nothing there, since the gradient overwrites the logits.
    """
    if device.type == "cpu":
        return chunk_tokens(chunk_size, width)
    return min(chunk_size, _tokens_within(_GPU_BLOCK_LOGITS, width))


def piece_tokens(width: int, device: torch.device) -> int:
    """Return how many tokens of `width` logits an objective gets in one call, so that its temporaries stay small."""
    if device.type == "cpu":
        return _tokens_for_all_threads(_CPU_PIECE_LOGITS, width)
    return _tokens_within(_GPU_PIECE_LOGITS, width)


def divergence_piece_tokens(width: int, device: torch.device) -> int:
    """Return how many tokens of `width` logits the plain divergence takes at once when it is not compiled."""
    if device.type == "cpu":
        return _tokens_for_all_threads(_CPU_DIVERGENCE_LOGITS, width)
    return piece_tokens(width, device)


def slices(start: int, stop: int, size: int) -> list[slice]:
    """Divide the range from `start` to `stop` into consecutive slices of `size`. The last may be shorter."""
    return [slice(begin, min(begin + size, stop)) for begin in range(start, stop, size)]


def _tokens_within(max_logits: int, width: int) -> int:
    """Return the largest number of tokens that have at most `max_logits` logits, and at least 1.

    It is rounded down to a power of two, which fills the tiles of a GPU's kernels.
    """
    tokens = max(1, max_logits // width)
    return 1 << (tokens.bit_length() - 1)


def _tokens_for_all_threads(logits_per_thread: int, width: int) -> int:
    """Return the number of tokens that gives each CPU thread about `logits_per_thread` logits, and at least a token."""
    return torch.get_num_threads() * max(1, logits_per_thread // width)
