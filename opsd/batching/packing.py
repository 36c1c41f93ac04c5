"""Joins prompts and completions into one row. This is the only place where samples' tensors meet."""

from collections.abc import Sequence

import torch

from opsd.types import Completion, PackedRow, Prompt, Segment


def pack(entries: Sequence[tuple[Prompt, Sequence[Completion]]]) -> PackedRow:
    """Lays out `[prompt, c1, ..., cG]` for each entry, and reads one hidden state for each completion token.

    The prompt's last position predicts every completion's first token, and a completion's last token predicts
    nothing, so it is not fed. An entry without completions reads the prompt's last position.
    """
    ids, positions, image_positions, segments = [], [], [], []
    read_at: list[int] = []
    end = 0
    for prompt, completions in entries:
        ids.append(prompt.ids)
        positions.append(torch.arange(len(prompt)) if prompt.grid_positions is None else prompt.grid_positions)
        axes = positions[-1].shape[:-1]
        image_positions.append(prompt.image_positions + end)
        end += len(prompt)
        prompt_end = end - 1
        fed = [completion[:-1] for completion in completions]
        for tokens in fed or [()]:
            ids.append(torch.tensor(tokens, dtype=torch.long))
            positions.append((prompt.next_position + torch.arange(len(tokens))).expand(*axes, -1))
            read_at += [prompt_end, *range(end, end + len(tokens))]
            end += len(tokens)
        segments.append(Segment(len(prompt), tuple(map(len, fed))))
    return PackedRow(
        ids=torch.cat(ids),
        positions=torch.cat(positions, dim=-1),
        segments=tuple(segments),
        images=tuple(image for prompt, _ in entries for image in prompt.images),
        image_positions=torch.cat(image_positions),
        read_at=torch.tensor(read_at),
    )


def filler_row() -> PackedRow:
    """One token, for a rank that has run out of samples while others still make collective calls."""
    return pack([(Prompt(torch.zeros(1, dtype=torch.long), images=(), placeholder_ids=()), ())])
