"""Joins prompts and completions into one row. This is the only place where samples' tensors meet."""

from collections.abc import Iterator, Sequence

import torch

from opsd.types import Completion, EncodedImage, PackedRow, Prompt, Segment, Stem

# What follows a borrowed stem attends through a mask, which is slower than the causal kernel and takes memory.
_LONGEST_BORROWER = 1024


def pack(entries: Sequence[tuple[Prompt, Sequence[Completion]]], earlier: Sequence[Prompt] = ()) -> PackedRow:
    """Lays out `[prompt, c1, ..., cG]` for each entry, and reads one hidden state for each completion token.

    The prompt's last position predicts every completion's first token, and a completion's last token predicts
    nothing, so it is not fed. An entry without completions reads the prompt's last position.

    A stem is fed once, or not at all if it is an `earlier` prompt's. Of a prompt that is itself among
    those, only the last token is fed.
    """
    ids, positions, image_positions, segments = [], [], [], []
    images: list[EncodedImage] = []
    read_at: list[int] = []
    end = 0
    prompts = [prompt for prompt, _ in entries]
    for (prompt, completions), (borrowed, lender) in zip(entries, _loans(prompts, earlier), strict=True):
        numbering = torch.arange(len(prompt)) if prompt.grid_positions is None else prompt.grid_positions
        ids.append(prompt.ids[borrowed:])
        positions.append(numbering[..., borrowed:])
        images += () if borrowed else prompt.images
        image_positions.append(prompt.image_positions[: 0 if borrowed else None] + end)
        end += len(prompt) - borrowed
        prompt_end = end - 1
        fed = [completion[:-1] for completion in completions]
        for tokens in fed or [()]:
            ids.append(torch.tensor(tokens, dtype=torch.long))
            positions.append((prompt.next_position + torch.arange(len(tokens))).expand(*numbering.shape[:-1], -1))
            read_at += [prompt_end, *range(end, end + len(tokens))]
            end += len(tokens)
        segments.append(Segment(len(prompt) - borrowed, tuple(map(len, fed)), borrowed, lender))
    return PackedRow(
        ids=torch.cat(ids),
        positions=torch.cat(positions, dim=-1),
        segments=tuple(segments),
        images=tuple(images),
        image_positions=torch.cat(image_positions),
        read_at=torch.tensor(read_at),
    )


def shareable_stem(prompt: Prompt) -> Stem | None:
    return prompt.stem if prompt.images and 0 < len(prompt) - prompt.stem.length <= _LONGEST_BORROWER else None


def _loans(prompts: Sequence[Prompt], earlier: Sequence[Prompt]) -> Iterator[tuple[int, int]]:
    """For each prompt, how many tokens it borrows, and from which."""
    already_read = {prompt: number for number, prompt in enumerate(earlier)}
    lenders = {prompt.stem: number for number, prompt in enumerate(earlier)}
    for number, prompt in enumerate(prompts, start=len(earlier)):
        if prompt in already_read and prompt.stem.length < len(prompt):
            yield len(prompt) - 1, already_read[prompt]
        elif (stem := shareable_stem(prompt)) and lenders.setdefault(stem, number) != number:
            yield stem.length, lenders[stem]
        else:
            yield 0, 0


def filler_row() -> PackedRow:
    """One token, for a rank that has run out of samples while others still make collective calls."""
    return pack([(Prompt(torch.zeros(1, dtype=torch.long), images=(), placeholder_ids=()), ())])
