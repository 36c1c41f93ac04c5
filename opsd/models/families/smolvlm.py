"""SmolVLM and Idefics3. An image is an overview tile, after a grid of tiles if splitting is on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from opsd.models.families.base import Detail, Encoded, ImageOptions, Parts
from opsd.models.families.packed import PackedFamily
from opsd.types import EncodedImage, Size


class Tower(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        # The processor stretches every tile to a full square, so no patch is padding.
        return self.encoder(pixel_values=tiles).last_hidden_state


class Projector(nn.Module):
    def __init__(self, connector: nn.Module) -> None:
        super().__init__()
        self.connector = connector

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        return self.connector(features).flatten(0, 1)


class SmolVLM(PackedFamily):
    model_types = ("idefics3", "smolvlm")

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        vision = self.config.vision_config
        return (vision.image_size // vision.patch_size) ** 2, vision.hidden_size

    @property
    def _tile_tokens(self) -> int:
        return self.tower_output_shape[0] // self.config.scale_factor**2

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        images = self.processor.image_processor
        settings = [
            (self.processor, "image_seq_len", self._tile_tokens),
            (images, "max_image_size", {"longest_edge": self.config.vision_config.image_size}),
        ]
        # transformers predicts a grid from the resized image only.
        return [*settings, (images, "do_resize", True)] if images.do_image_splitting else settings

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        images, tile = self.processor.image_processor, self.config.vision_config.image_size
        sides = range(-(-images.size.longest_edge // tile) - 1, 0, -1) if images.do_image_splitting else ()
        return [Detail(), *(Detail(options={"size": {"longest_edge": side * tile}}) for side in sides)]

    def _grid(self, size: Size, options: ImageOptions) -> tuple[int, int]:
        """Rows and columns of tiles; both 0 for an image that is not split."""
        images, tile = self.processor.image_processor, self.config.vision_config.image_size
        edge = options.get("size", images.size)["longest_edge"] if images.do_image_splitting else 0
        if edge % tile:
            # The processor then scales both sides up to whole tiles, and transformers' prediction leaves that out.
            size = get_resize_output_image_size(torch.empty(size, device="meta"), edge)
            options = {**options, "size": {"longest_edge": -(-edge // tile) * tile}}
        return images.get_number_of_image_patches(*size, dict(options))[1:]

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        grids = [
            {"rows": [[rows]], "cols": [[columns]]} for rows, columns in (self._grid(size, options) for size in sizes)
        ]
        return [len(self.tokenizer.tokenize(self.processor.replace_image_token(grid, 0))) for grid in grids]

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        counts = [rows * columns + 1 for rows, columns in (self._grid(size, options) for size in sizes)]
        images = zip(encoded["pixel_values"][0].split(counts), sizes, strict=True)
        return [EncodedImage(tiles, size, len(tiles) * self._tile_tokens) for tiles, size in images]

    def parts(self, model: Any) -> Parts:
        body = model.model
        return Parts(Tower(body.vision_model), Projector(body.connector), body.text_model, model.lm_head)
