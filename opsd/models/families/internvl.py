"""InternVL in transformers' own form. An image is a grid of tiles in about its shape, and an overview."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.image_utils import SizeDict

from opsd.models.families.base import Detail, Encoded, ImageOptions, Parts
from opsd.models.families.packed import PackedFamily
from opsd.types import EncodedImage, Size


class Tower(nn.Module):
    def __init__(self, encoder: nn.Module, layer: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.layer = layer

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        output = self.encoder(pixel_values=tiles, output_hidden_states=self.layer != -1)
        states = output.last_hidden_state if self.layer == -1 else output.hidden_states[self.layer]
        return states[:, 1:]  # without the class token


class Projector(nn.Module):
    def __init__(self, body: Any, grid: Size) -> None:
        super().__init__()
        self.mlp = body.multi_modal_projector
        self.shuffle = body.pixel_shuffle
        self.ratio = body.config.downsample_ratio
        self.grid = grid

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        return self.mlp(self.shuffle(features.unflatten(1, self.grid).contiguous(), self.ratio).flatten(0, 2))


class InternVL(PackedFamily):
    model_types = ("internvl",)
    fixed_processor_settings: ClassVar[Mapping[str, str]] = {"crop_to_patches": "max_patches"}

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        (height, width), patch = config.vision_config.image_size, config.vision_config.patch_size
        self.tile = SizeDict(height=height, width=width)
        self.grid = height // patch[0], width // patch[1]
        self.tile_tokens = int(self.grid[0] * self.grid[1] * config.downsample_ratio**2)

    @classmethod
    def serves(cls, config: Any) -> bool:
        """Its projector must read one layer of the tower, without the class token."""
        return config.vision_feature_select_strategy == "default" and isinstance(config.vision_feature_layer, int)

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        return (self.config.image_token_id, self.tokenizer.video_token_id)

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        return self.grid[0] * self.grid[1], self.config.vision_config.hidden_size

    @property
    def tower_settings(self) -> dict[str, Any]:
        return super().tower_settings | {"layer": self.config.vision_feature_layer}

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        images = self.processor.image_processor
        return [
            (self.processor, "image_seq_length", self.tile_tokens),
            (images, "size", self.tile),
            (images, "do_resize", True),
        ]

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        most = self.processor.image_processor.max_patches
        return [Detail(), *(Detail(options={"min_patches": 1, "max_patches": n}) for n in range(most - 1, 0, -1))]

    def _tiles(self, size: Size, options: ImageOptions) -> int:
        return self.processor.image_processor.get_number_of_image_patches(*size, {"crop_to_patches": True, **options})

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        return [self._tiles(size, options) * self.tile_tokens + 2 for size in sizes]  # between <img> and </img>

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        images = zip(encoded["pixel_values"].split([self._tiles(size, options) for size in sizes]), sizes, strict=True)
        return [EncodedImage(tiles, size, len(tiles) * self.tile_tokens) for tiles, size in images]

    def parts(self, model: Any) -> Parts:
        body = model.model
        tower = Tower(body.vision_tower, self.config.vision_feature_layer)
        return Parts(tower, Projector(body, self.grid), body.language_model, model.lm_head)
