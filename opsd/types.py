"""The values that flow through a step: Example -> Prompt -> Group -> PackedRow."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Size = tuple[int, int]  # height, width
Box = tuple[float, float, float, float]  # left, top, right, bottom
Completion = tuple[int, ...]  # sampled ids, with the EOS if one was sampled


@dataclass(frozen=True)
class ImageSlot:
    """The place in a message where the next image goes."""


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | ImageSlot, ...]

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class ImageSource:
    """An image on disk, or a region of one."""

    path: Path
    crop: Box | None = None
    crop_scale: float | None = None  # the coordinate of the far edges; None for pixels


@dataclass(frozen=True)
class View:
    """All that one model is shown. The messages hold one slot for each image."""

    messages: tuple[Message, ...]
    images: tuple[ImageSource, ...]


@dataclass(frozen=True)
class Example:
    id: str | int
    origin: str  # the file and line, for error messages
    student: View
    teacher: View
    answers: tuple[str, ...]  # any of them is right
    fields: Mapping[str, Any]  # the row as written, for teacher templates


@dataclass(frozen=True, eq=False)
class EncodedImage:
    tiles: Tensor  # [tiles, channels, height, width]
    size: Size  # before tiling
    tokens: int  # how many features the model makes of it

    @cached_property
    def digest(self) -> bytes:
        """Equal for equal tower inputs, whichever file or processor they came from."""
        pixels = self.tiles.contiguous().view(torch.uint8).numpy()
        return hashlib.sha256(pixels.data).digest()


@dataclass(frozen=True, eq=False)
class Prompt:
    """Unpadded ids and the images that fill their placeholders."""

    ids: Tensor  # [tokens], on the CPU
    images: tuple[EncodedImage, ...]
    image_token_id: int

    def __post_init__(self) -> None:
        features = sum(image.tokens for image in self.images)
        if len(self.image_positions) != features:
            raise ValueError(f"the prompt has {len(self.image_positions)} image placeholders for {features} features")

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def image_positions(self) -> Tensor:
        return (self.ids == self.image_token_id).nonzero()[:, 0]


@dataclass(frozen=True)
class Group:
    """One example's prompts, and completions that the student sampled for it."""

    example: Example
    student: Prompt
    teacher: Prompt
    completions: tuple[Completion, ...]

    @property
    def completion_tokens(self) -> int:
        return sum(map(len, self.completions))

    @property
    def prompt_tokens(self) -> int:
        """The longer of the two prompts, since both models must fit the token budget."""
        return max(len(self.student), len(self.teacher))

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Segment:
    """One prompt's stretch of a packed row: the prompt, then the tokens fed for each completion."""

    prompt: int
    completions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class PackedRow:
    """Several prompts and their completions as one sequence without padding. The tensors are on the CPU."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: tuple[Segment, ...]
    images: tuple[EncodedImage, ...]
    image_positions: Tensor  # where the images' features go, in order
    read_at: Tensor  # the positions whose hidden states are wanted
