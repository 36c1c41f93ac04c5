"""What a model family must say about itself. Nothing outside this folder names a family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from opsd.types import EncodedImage, Size


@dataclass(frozen=True)
class Parts:
    """A checkpoint's modules by role. They share their parameters with the transformers model."""

    tower: nn.Module  # tiles -> [tiles, patches, width]
    projector: nn.Module  # (features, images=) -> [the images' tokens, hidden]
    decoder: Any  # a transformers text model
    head: nn.Linear


class Family(ABC):
    """Needs a checkpoint's config and processor only, so that data is checked before any weights load."""

    model_types: ClassVar[tuple[str, ...]]

    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        self.processor = processor

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        return (self.config.image_token_id,)

    @abstractmethod
    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """(object, attribute, value) for each processor setting that the model's config decides."""

    @abstractmethod
    def image_lengths(self, sizes: Sequence[Size]) -> list[int]:
        """How many ids each image of one prompt expands to."""

    @abstractmethod
    def split_images(self, encoded: Mapping[str, Tensor], sizes: Sequence[Size]) -> list[EncodedImage]:
        """One prompt's processor output, image by image."""

    @abstractmethod
    def parts(self, model: Any) -> Parts: ...

    @property
    @abstractmethod
    def tower_output_shape(self) -> tuple[int, int]:
        """Patches and width, for one tile."""

    @property
    def tower_settings(self) -> dict[str, Any]:
        """All that decides the tower's output, besides its weights."""
        settings = self.config.vision_config.to_dict()
        return {key: value for key, value in settings.items() if not key.startswith("_") and key != "dtype"}

    def blank_image(self) -> EncodedImage:
        """One tile that fills no placeholder. It keeps a rank without images in step with the others."""
        side = self.config.vision_config.image_size
        return EncodedImage(torch.zeros(1, 3, side, side), (side, side), tokens=0)
