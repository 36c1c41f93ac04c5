"""Joins prompts and completions into one sequence. This is the only place where samples' tensors meet."""

from collections.abc import Iterator, Sequence

import torch

from opsd.types import Completion, EncodedImage, ImagePrefix, PackedSequence, PrefixCache, Prompt, Segment


def pack(entries: Sequence[tuple[Prompt, Sequence[Completion]]], cache: PrefixCache | None = None) -> PackedSequence:
    """Lays out `[prompt, c1, ..., cG]` for each entry, and reads one hidden state for each completion token.

    The prompt's last position predicts every completion's first token, and a completion's last token predicts
    nothing, so it is not fed. An entry without completions reads the prompt's last position.

    An image prefix that several prompts share is fed once, or not at all if `cache` has it. Of a prompt that `cache`
    has whole, only the last token is fed.
    """
    ids, positions, image_positions, segments = [], [], [], []
    images: list[EncodedImage] = []
    logits_indices: list[int] = []
    end = 0
    prefixes = _shared_prefixes([prompt for prompt, _ in entries], cache.prompts if cache else ())
    for (prompt, completions), (prefix_length, prefix_owner) in zip(entries, prefixes, strict=True):
        numbering = torch.arange(len(prompt)) if prompt.grid_positions is None else prompt.grid_positions
        ids.append(prompt.ids[prefix_length:])
        positions.append(numbering[..., prefix_length:])
        images += () if prefix_length else prompt.images
        image_positions.append(prompt.image_positions[: 0 if prefix_length else None] + end)
        end += len(prompt) - prefix_length
        prompt_end = end - 1
        fed = [completion[:-1] for completion in completions]
        for tokens in fed or [()]:
            ids.append(torch.tensor(tokens, dtype=torch.long))
            positions.append((prompt.next_position + torch.arange(len(tokens))).expand(*numbering.shape[:-1], -1))
            logits_indices += [prompt_end, *range(end, end + len(tokens))]
            end += len(tokens)
        lengths = len(prompt) - prefix_length, tuple(map(len, fed))
        segments.append(Segment(*lengths, prefix_length, prefix_owner, prompt.image_prefix.length))
    return PackedSequence(
        ids=torch.cat(ids),
        positions=torch.cat(positions, dim=-1),
        segments=tuple(segments),
        images=tuple(images),
        image_positions=torch.cat(image_positions),
        logits_indices=torch.tensor(logits_indices),
        samples=tuple((prompt, each) for prompt, completions in entries for each in completions or [()]),
        prefix_cache=cache,
    )


def shareable_prefix(prompt: Prompt) -> ImagePrefix | None:
    return prompt.image_prefix if 0 < prompt.image_prefix.length < len(prompt) else None


def _shared_prefixes(prompts: Sequence[Prompt], cached: Sequence[Prompt]) -> Iterator[tuple[int, int]]:
    """For each prompt, its segment's `prefix_length` and `prefix_owner`."""
    whole = {prompt: index for index, prompt in enumerate(cached)}
    owners = {prompt.image_prefix: index for index, prompt in enumerate(cached)}
    for index, prompt in enumerate(prompts, start=len(cached)):
        if prompt in whole and prompt.image_prefix.length < len(prompt):
            yield len(prompt) - 1, whole[prompt]
        elif (prefix := shareable_prefix(prompt)) and owners.setdefault(prefix, index) != index:
            yield prefix.length, owners[prefix]
        else:
            yield 0, 0


def dummy_sequence() -> PackedSequence:
    """One token, for a rank that has run out of samples while others still make collective calls."""
    return pack([(Prompt(torch.zeros(1, dtype=torch.long), images=(), placeholder_ids=()), ())])
