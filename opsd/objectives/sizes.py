"""How many tokens the loss takes at once. A chunk is cut into blocks, and a block into pieces.

- A chunk's gradient in the logits exists at once, and goes into the head's gradient with one product. That product
  reads and writes all of the head's gradient, so a GPU wants long chunks.
- A block's float32 logits exist at once.
- A piece is what unfused element-wise work takes at once, so its many copies stay small.
"""

import torch

# Kernels may index a tensor with 32 bits.
_MOST_CHUNK_LOGITS = 2**31 - 1
# With a head of 152,000 these are 1,024 tokens, at which a product is bound by arithmetic and not by reading the head.
_GPU_BLOCK_LOGITS = 300_000_000
_GPU_PIECE_LOGITS = 40_000_000
# For each of a CPU's threads. They stay in its cache, and are enough to repay the Python around an objective.
_CPU_PIECE_LOGITS = 300_000
# The plain divergence has less Python around it, and gains more from the nearest cache.
_CPU_DIVERGENCE_LOGITS = 100_000


def chunk_tokens(chunk_size: int, width: int) -> int:
    """Return a chunk's tokens: as many as the settings ask for, unless 32 bits could not index their logits."""
    if chunk_size * width <= _MOST_CHUNK_LOGITS:
        return chunk_size
    return _tokens_within(_MOST_CHUNK_LOGITS, width)


def block_tokens(chunk_size: int, width: int, device: torch.device) -> int:
    """Return a block's tokens. A CPU gains nothing from shorter ones, since its gradient overwrites its logits."""
    if device.type == "cpu":
        return chunk_tokens(chunk_size, width)
    return min(chunk_size, _tokens_within(_GPU_BLOCK_LOGITS, width))


def piece_tokens(width: int, device: torch.device) -> int:
    if device.type == "cpu":
        return _for_each_thread(_CPU_PIECE_LOGITS, width)
    return _tokens_within(_GPU_PIECE_LOGITS, width)


def divergence_piece_tokens(width: int, device: torch.device) -> int:
    """Return the tokens that the plain divergence takes at once where it is not fused."""
    if device.type == "cpu":
        return _for_each_thread(_CPU_DIVERGENCE_LOGITS, width)
    return piece_tokens(width, device)


def slices(start: int, stop: int, size: int) -> list[slice]:
    """Cut a range of tokens into slices of `size`. The last may be shorter."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _tokens_within(logits: int, width: int) -> int:
    """Return the most tokens that have no more than `logits`, as a power of two, which fills a GPU's tiles."""
    tokens = max(1, logits // width)
    return 1 << (tokens.bit_length() - 1)


def _for_each_thread(logits: int, width: int) -> int:
    return torch.get_num_threads() * max(1, logits // width)
