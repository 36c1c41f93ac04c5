"""A packed sequence, the states that it can start from, and the layers' view of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from opsd.types.prompts import EncodedImage, Prompt, Transcript

if TYPE_CHECKING:  # reading data needs no torch, which takes seconds to import
    from numpy import ndarray
    from torch import Tensor

KeysAndValues = tuple["Tensor", "Tensor"]  # each [1, heads, tokens, dim]
KVStates = dict[int, KeysAndValues]  # by layer, of all prompts' tokens
RecurrentState = tuple["Tensor", ...]  # all that a recurrent layer remembers; each is [sequences, ...]
RecurrentStates = dict[int, list[dict[int, RecurrentState]]]  # by layer, for each prompt, by the tokens read so far


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """Prompts that a model has already read. A packed sequence can start from the states of its layers."""

    prompts: tuple[Prompt, ...]
    rows: tuple[ndarray, ...]  # where each prompt's tokens lie in `states`. Prompts that begin alike share those.
    states: KVStates
    recurrent: RecurrentStates


@dataclass(frozen=True, eq=False)
class Prefill(PrefixCache):
    """A pass over whole prompts, from which sampling starts. Taken with gradients on, it also serves training."""

    hidden: Tensor  # [prompts, hidden], at the end of each


@dataclass(frozen=True)
class Segment:
    """One prompt's stretch of a packed sequence: the prompt, then the tokens fed for each completion."""

    prompt: int  # the tokens that are fed, so without the shared prefix
    completions: tuple[int, ...]
    prefix_length: int = 0  # the prompt's first tokens, whose keys and values another prompt has computed
    prefix_owner: int = 0  # that prompt's index, counting the prefix cache's prompts and then the sequence's
    image_prefix_length: int = 0  # where another prompt may branch off from this one


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """Several prompts and their completions, end to end without padding. Its own tensors are on the CPU."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] or [axes, tokens]
    segments: tuple[Segment, ...]
    images: tuple[EncodedImage, ...]
    image_positions: Tensor  # where the images' features go, in order
    logits_indices: Tensor  # the positions whose hidden states are wanted
    samples: tuple[tuple[Prompt, Transcript], ...]  # the same work, unpacked, in the order of `logits_indices`
    prefix_cache: PrefixCache | None = None


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Inputs are [batch, heads, tokens, dim]. The result is [batch, tokens, heads, dim]."""


class Scan(Protocol):
    def __call__(self, inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        """A recurrent layer over [sequences, tokens, channels], from `state` or from the start."""


class Recurrence(Protocol):
    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """Scans each stretch of [1, tokens, channels] from the state that precedes it."""
