"""What a step must compute and read, worked out from the model's shapes and the samples' lengths.

Nothing is counted as it runs, since compiled and replayed kernels escape a dispatch mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import nn

from opsd.models import PackedBackbone
from opsd.types import PackedSequence

_FORWARDS_IN_TRAINING = 3  # a backward pass costs two


class Lengths(NamedTuple):
    """The tokens of a prompt, and of each of its samples."""

    prompt: int
    samples: Sequence[int]


@dataclass(frozen=True)
class Shapes:
    """Of a dense decoder. Its vision tower and its recurrent states are left out."""

    layer_weights: int  # in the matrices of all layers
    last_mlp_weights: int
    head_weights: int
    attention_layers: int
    query_width: int  # heads times their size
    key_width: int  # the same for the keys' heads
    bytes_per_number: int

    @classmethod
    def of(cls, backbone: PackedBackbone) -> Self:
        family = backbone.family
        layers = backbone.decoder.layers
        return cls(
            layer_weights=_matrix_weights(layers),
            last_mlp_weights=_matrix_weights(layers[-1].mlp),
            head_weights=backbone.head.weight.numel(),
            attention_layers=len(family.attention_layers),
            query_width=family.text_config.num_attention_heads * family.head_dim,
            key_width=family.key_heads * family.head_dim,
            bytes_per_number=backbone.dtype.itemsize,
        )


def training_flops(shapes: Shapes, packed: PackedSequence) -> int:
    """Return the FLOPs of the student's forward and backward over a micro-batch.

    Work that opsd saves is not counted: a shared prefix counts once, and the last layer's attention and MLP only where
    a token is predicted. Nor is work that it repeats, for checkpointing or in attention's backward, nor the teacher's
    logits, which the loss computes within this pass. Those lower the share of the peak.
    """
    prompt_pairs = 0  # of a query and a key
    completion_pairs = 0
    for segment in packed.segments:
        prompt_pairs += _pairs(segment.prefix_length, segment.prompt)
        completion_pairs += sum(_pairs(segment.prefix_length + segment.prompt, fed) for fed in segment.completions)
    layer_pairs = shapes.attention_layers * completion_pairs + (shapes.attention_layers - 1) * prompt_pairs
    attention = 4 * shapes.query_width * layer_pairs
    at_every_token = (shapes.layer_weights - shapes.last_mlp_weights) * len(packed.ids)
    at_predictions = (shapes.last_mlp_weights + shapes.head_weights) * len(packed.logits_indices)
    return _FORWARDS_IN_TRAINING * (2 * (at_every_token + at_predictions) + attention)


def decoding_bytes(shapes: Shapes, groups: Sequence[Lengths]) -> int:
    """Return the bytes that sampling reads if it takes all samples at once, and the weights and cache once a step.

    A prompt's keys and values count once for all of its samples, until the last of them ends.
    """
    steps = 0
    cached_tokens = 0
    for prompt, samples in groups:
        steps_of_prompt = max(samples) - 1  # the first token comes from the prefill
        steps = max(steps, steps_of_prompt)
        cached_tokens += prompt * steps_of_prompt + sum(_pairs(0, length - 1) for length in samples)
    weights = steps * (shapes.layer_weights + shapes.head_weights)
    return shapes.bytes_per_number * (weights + 2 * shapes.attention_layers * shapes.key_width * cached_tokens)


def _pairs(earlier: int, tokens: int) -> int:
    """Return how many keys so many causal queries read in all, after the `earlier` tokens."""
    return tokens * earlier + tokens * (tokens + 1) // 2


def _matrix_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)
