"""The packed input of a forward pass, the cached states that it can start from, and the layers' interfaces to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from opsd.types.prompts import EncodedImage, Prompt, Transcript

if TYPE_CHECKING:  # reading data needs no torch, which takes seconds to import
    from numpy import ndarray
    from torch import Tensor

KeysAndValues = tuple["Tensor", "Tensor"]  # each [1, heads, tokens, dim]
KVStates = dict[int, KeysAndValues]  # by layer, for the tokens of all prompts
RecurrentState = tuple["Tensor", ...]  # the whole state of one recurrent layer; each tensor is [sequences, ...]
# Indexed by layer, then by prompt, then by the number of that prompt's tokens after which the state was taken.
RecurrentStates = dict[int, list[dict[int, RecurrentState]]]


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """The KV cache and recurrent states of prompts that a model has already run on.

    A packed sequence can start from them instead of computing those prompts again.
    """

    prompts: tuple[Prompt, ...]
    # For each prompt, the indices of its tokens in `states`. Prompts with a common prefix share those entries.
    rows: tuple[ndarray, ...]
    states: KVStates
    recurrent: RecurrentStates


@dataclass(frozen=True, eq=False)
class Prefill(PrefixCache):
    """The result of a forward pass over whole prompts, from which sampling starts.

    If it was computed with gradients enabled, training can reuse it.
    """

    hidden: Tensor  # [prompts, hidden], at the last token of each prompt


@dataclass(frozen=True)
class Segment:
    """The layout of one prompt's part of a packed sequence: the prompt's tokens, then those of each completion.

    Attributes:
        prompt: How many of the prompt's tokens are in the sequence. This excludes the shared prefix.
        completions: How many tokens of each completion are in the sequence.
        prefix_length: The length of the shared prefix, whose keys and values are computed for another prompt.
        prefix_owner: The index of that other prompt, counting the prefix cache's prompts and then the sequence's.
        image_prefix_length: The length of the prompt's image prefix, after which another prompt may branch off.
    """

    prompt: int
    completions: tuple[int, ...]
    prefix_length: int = 0
    prefix_owner: int = 0
    image_prefix_length: int = 0


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """Several prompts and their completions, concatenated without padding for one forward pass.

    Attributes:
        ids: [tokens], on the CPU like the other tensors here.
        positions: [tokens] or [axes, tokens], the position ids.
        segments: The layout of each prompt and its completions.
        images: The images and videos of all prompts and observations.
        image_positions: [features], the indices in `ids` at which the images' features go, in order.
        logits_indices: The indices of the tokens whose hidden states the forward pass returns.
        samples: The same input as separate (prompt, transcript) pairs, in the order of `logits_indices`.
        prefix_cache: The cached states that the sequence starts from, if any.
    """

    ids: Tensor
    positions: Tensor
    segments: tuple[Segment, ...]
    images: tuple[EncodedImage, ...]
    image_positions: Tensor
    logits_indices: Tensor
    samples: tuple[tuple[Prompt, Transcript], ...]
    prefix_cache: PrefixCache | None = None


class Attention(Protocol):
    """The attention function that a layer calls. It hides how the sequence is packed or cached."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend in one layer. Inputs are [batch, heads, tokens, dim]; the result is [batch, tokens, heads, dim]."""


class Scan(Protocol):
    """A recurrent layer's computation over unpacked sequences."""

    def __call__(self, inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        """Return the outputs and final state for [sequences, tokens, channels]. A `state` of None starts afresh."""


class Recurrence(Protocol):
    """The counterpart of `Attention` for recurrent layers. It hides how the sequence is packed or cached."""

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """Run `scan` on each prompt and completion in [1, tokens, channels], from the state that precedes it."""
