"""Joins prompts and completions into one sequence. This is the only place where samples' tensors meet."""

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
    """Lay out `[prompt, c1, ..., cG]` for each entry, and read one hidden state for each completion token.

    The prompt's last position predicts every completion's first token, and a completion's last token predicts
    nothing, so it is not fed. An entry without completions reads the prompt's last position.

    A prefix that several prompts share is fed once, or not at all if `cache` has it. Of a prompt that `cache` has
    whole, only the last token is fed.
    """
    ids: list[Tensor] = []
    positions: list[Tensor] = []
    segments: list[Segment] = []
    images: list[EncodedImage] = []
    image_positions = [torch.zeros(0, dtype=torch.long)]
    logits_indices: list[np.ndarray] = []
    samples: list[tuple[Prompt, Transcript]] = []
    start = 0
    prefixes = shared_prefixes([prompt for prompt, _ in entries], cache.prompts if cache else ())
    for (prompt, completions), prefix in zip(entries, prefixes, strict=True):
        transcripts = [Transcript.of(completion) for completion in completions]
        segment = _segment(prompt, transcripts, prefix)
        fed_ids = np.fromiter(chain.from_iterable(transcript.ids[:-1] for transcript in transcripts), dtype=np.int64)
        ids += [prompt.ids[prefix.length :], torch.from_numpy(fed_ids)]
        positions += _positions(prompt, transcripts, segment)
        segments.append(segment)
        if not prefix.length:  # a prefix ends after all of a prompt's images
            images += prompt.images
            image_positions.append(prompt.image_positions + start)
        logits_indices.append(_logits_indices(segment) + start)
        start += segment.prompt
        for transcript, fed_length in zip(transcripts, segment.completions, strict=True):
            for offset, observation in transcript.illustrated:
                images += observation.images
                image_positions.append(observation.image_positions + start + offset)
            start += fed_length
        samples += [(prompt, transcript) for transcript in transcripts or [Transcript.of(())]]
    return PackedSequence(
        ids=torch.cat(ids),
        positions=torch.cat(positions, dim=-1),
        segments=tuple(segments),
        images=tuple(images),
        image_positions=torch.cat(image_positions),
        logits_indices=torch.from_numpy(np.concatenate(logits_indices)),
        samples=tuple(samples),
        prefix_cache=cache,
    )


def dummy_sequence() -> PackedSequence:
    """Pack one token, for a rank that has run out of samples while others still make collective calls."""
    return pack([(Prompt(torch.zeros(1, dtype=torch.long), images=(), placeholder_ids=()), ())])


def _segment(prompt: Prompt, completions: Sequence[Transcript], prefix: SharedPrefix) -> Segment:
    return Segment(
        prompt=len(prompt) - prefix.length,
        completions=tuple(max(0, len(completion) - 1) for completion in completions),
        prefix_length=prefix.length,
        prefix_owner=prefix.owner,
        image_prefix_length=prompt.image_prefix.length,
    )


def _positions(prompt: Prompt, transcripts: Sequence[Transcript], segment: Segment) -> list[Tensor]:
    """Return the positions of the prompt's fed tokens, and those of its completions, which all start at the same."""
    numbering = torch.arange(len(prompt)) if prompt.grid_positions is None else prompt.grid_positions
    following = [transcript.positions_after(prompt)[..., :-1] for transcript in transcripts]
    return [numbering[..., segment.prefix_length :], *following]


def _logits_indices(segment: Segment) -> np.ndarray:
    """Return the places in a segment that predict its completions' tokens."""
    lengths = np.array(segment.completions or [0])
    fed_places = segment.prompt + np.arange(lengths.sum())
    return np.insert(fed_places, lengths.cumsum() - lengths, segment.prompt - 1)
