"""Packing of prompts and their completions into one sequence without padding.

This is the only place where the tensors of different samples are joined.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from opsd.batching.prefixes import SharedPrefix, shared_prefixes
from opsd.types import Completion, EncodedImage, PackedSequence, PrefixCache, Prompt, Segment, Transcript


def pack(
    entries: Sequence[tuple[Prompt, Sequence[Completion | Transcript]]], cache: PrefixCache | None = None
) -> PackedSequence:
    """Pack prompts and their completions into one sequence, for a forward pass that scores the completions' tokens.

    Each entry is laid out as `[prompt, completion 1, ..., completion G]`, so its prompt is processed once. The prompt's
    last position predicts the first token of every completion. A completion's last token predicts nothing, so it is
    left out of the input. A prefix that several prompts share is included only once.

    Args:
        entries: Each prompt with its completions. For a prompt without any, the hidden state at its end is requested.
        cache: Prompts whose keys and values already exist. A prefix that it has is left out of the input, and of a
            prompt that it has whole, only the last token remains.

    Returns:
        The sequence, whose `logits_indices` give the position that predicts each completion token, in order.
    """
    ids: list[Tensor] = []
    positions: list[Tensor] = []
    segments: list[Segment] = []
    images: list[EncodedImage] = []
    image_positions = [torch.zeros(0, dtype=torch.long)]
    logits_indices: list[np.ndarray] = []
    samples: list[tuple[Prompt, Transcript]] = []

    prompts = [prompt for prompt, _ in entries]
    prefixes = shared_prefixes(prompts, cache.prompts if cache else ())
    start = 0  # where the next prompt or completion begins in the sequence
    for (prompt, completions), prefix in zip(entries, prefixes, strict=True):
        transcripts = [Transcript.of(completion) for completion in completions]
        segment = _make_segment(prompt, transcripts, prefix)
        segments.append(segment)

        completion_ids = chain.from_iterable(transcript.ids[:-1] for transcript in transcripts)
        ids.append(prompt.ids[prefix.length :])
        ids.append(torch.from_numpy(np.fromiter(completion_ids, dtype=np.int64)))
        positions += _position_ids(prompt, transcripts, segment)
        logits_indices.append(_logits_indices(segment) + start)

        # A shared prefix covers all of a prompt's images, so they are added only if there is none.
        if not prefix.length:
            images += prompt.images
            image_positions.append(prompt.image_positions + start)
        start += segment.prompt

        # An episode's observations can have images too.
        for transcript, input_length in zip(transcripts, segment.completions, strict=True):
            for offset, observation in transcript.image_observations:
                images += observation.images
                image_positions.append(observation.image_positions + start + offset)
            start += input_length

        if transcripts:
            samples += [(prompt, transcript) for transcript in transcripts]
        else:
            samples.append((prompt, Transcript.of(())))

    return PackedSequence(
        ids=torch.cat(ids),  # [tokens]
        positions=torch.cat(positions, dim=-1),  # [tokens] or [axes, tokens]
        segments=tuple(segments),
        images=tuple(images),
        image_positions=torch.cat(image_positions),  # [image tokens]
        logits_indices=torch.from_numpy(np.concatenate(logits_indices)),  # [predicted tokens]
        samples=tuple(samples),
        prefix_cache=cache,
    )


def dummy_sequence() -> PackedSequence:
    """Return a packed sequence of one token, for a rank that has no samples left but must join collective calls."""
    prompt = Prompt(torch.zeros(1, dtype=torch.long), images=(), placeholder_ids=())
    return pack([(prompt, ())])


def _make_segment(prompt: Prompt, completions: Sequence[Transcript], prefix: SharedPrefix) -> Segment:
    """Describe the stretch of a packed sequence that one prompt and its completions take.

    Its lengths leave out the prompt's shared prefix and each completion's last token, which are not part of the input.
    """
    return Segment(
        prompt=len(prompt) - prefix.length,
        completions=tuple(max(0, len(completion) - 1) for completion in completions),
        prefix_length=prefix.length,
        prefix_owner=prefix.owner,
        image_prefix_length=prompt.image_prefix.length,
    )


def _position_ids(prompt: Prompt, transcripts: Sequence[Transcript], segment: Segment) -> list[Tensor]:
    """Return the position ids of a segment's input: one tensor for the prompt, and then one for each completion.

    Every completion's positions restart at the prompt's end. Each tensor is `[tokens]`, or `[axes, tokens]` for a model
    whose positions have several axes.
    """
    prompt_positions = torch.arange(len(prompt)) if prompt.grid_positions is None else prompt.grid_positions
    completion_positions = [transcript.positions_after(prompt)[..., :-1] for transcript in transcripts]
    return [prompt_positions[..., segment.prefix_length :], *completion_positions]


def _logits_indices(segment: Segment) -> np.ndarray:
    """Return the index within a segment of the position that predicts each of its completions' tokens, in order.

    A completion's first token is predicted at the prompt's last position, and each later one at the token before it.
    Without completions, the result is the prompt's last position alone.
    """
    input_lengths = np.array(segment.completions or [0])  # [completions]
    completion_indices = segment.prompt + np.arange(input_lengths.sum())
    completion_starts = input_lengths.cumsum() - input_lengths  # within `completion_indices`
    return np.insert(completion_indices, completion_starts, segment.prompt - 1)
