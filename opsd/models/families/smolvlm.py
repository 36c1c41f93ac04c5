"""SmolVLM and Idefics3. An image becomes one thumbnail tile, which follows a grid of tiles if splitting is on."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from opsd.models.families.base import Detail, Encoded, ImageOptions, Parts
from opsd.models.families.packed import PackedFamily
from opsd.types import EncodedImage, Size


class Tower(nn.Module):
    """SmolVLM's vision encoder."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Encode image tiles of [tiles, 3, height, width] as patch features of [tiles, patches, width]."""
        # The processor stretches every tile to a full square, so no patch is padding and no mask is needed.
        return self.encoder(pixel_values=tiles).last_hidden_state


class Projector(nn.Module):
    """SmolVLM's connector, which merges neighboring patches and projects them to the decoder's width."""

    def __init__(self, connector: nn.Module) -> None:
        super().__init__()
        self.connector = connector

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Project patch features of [tiles, patches, width] to token embeddings of [image tokens, hidden]."""
        return self.connector(features).flatten(0, 1)


class SmolVLM(PackedFamily):
    """The family of SmolVLM and Idefics3 models."""

    model_types = ("idefics3", "smolvlm")

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """The shape of the vision tower's output for one tile: [patches, width]."""
        vision_config = self.config.vision_config
        patches_per_side = vision_config.image_size // vision_config.patch_size
        return patches_per_side**2, vision_config.hidden_size

    @property
    def _tokens_per_tile(self) -> int:
        """The number of tokens that remain of one tile after the connector has merged its patches."""
        patches, _ = self.tower_output_shape
        return patches // self.config.scale_factor**2

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """List the (object, attribute name, value) settings that make the processor's tiles fit the model."""
        image_processor = self.processor.image_processor
        settings = [
            (self.processor, "image_seq_len", self._tokens_per_tile),
            (image_processor, "max_image_size", {"longest_edge": self.config.vision_config.image_size}),
        ]
        if image_processor.do_image_splitting:  # transformers can predict the grid only for a resized image
            settings.append((image_processor, "do_resize", True))
        return settings

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        """List the levels of detail for images, each with one tile fewer along the longest edge than the one before."""
        image_processor = self.processor.image_processor
        levels = [Detail()]
        if image_processor.do_image_splitting:
            tile_side = self.config.vision_config.image_size
            max_tiles_per_edge = math.ceil(image_processor.size.longest_edge / tile_side)
            for tiles_per_edge in range(max_tiles_per_edge - 1, 0, -1):
                levels.append(Detail(options={"size": {"longest_edge": tiles_per_edge * tile_side}}))
        return levels

    def _tile_grid(self, size: Size, options: ImageOptions) -> tuple[int, int]:
        """Predict the rows and columns of tiles that the processor cuts an image into, or (0, 0) if it is not split."""
        image_processor = self.processor.image_processor
        if image_processor.do_image_splitting:
            tile_side = self.config.vision_config.image_size
            longest_edge = options.get("size", image_processor.size)["longest_edge"]
            if longest_edge % tile_side:
                # The processor then scales both sides up to whole tiles, which transformers' prediction leaves out.
                size = get_resize_output_image_size(torch.empty(size, device="meta"), longest_edge)
                rounded_edge = math.ceil(longest_edge / tile_side) * tile_side
                options = {**options, "size": {"longest_edge": rounded_edge}}
        _, rows, columns = image_processor.get_number_of_image_patches(*size, dict(options))
        return rows, columns

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Predict how many tokens each image expands to, including the markers between its tiles."""
        lengths = []
        for size in sizes:
            rows, columns = self._tile_grid(size, options)
            expanded_text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            lengths.append(len(self.tokenizer.tokenize(expanded_text)))
        return lengths

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Split the processor's pixel values for one prompt into one `EncodedImage` for each image."""
        grids = [self._tile_grid(size, options) for size in sizes]
        tile_counts = [rows * columns + 1 for rows, columns in grids]  # with the thumbnail
        tiles_by_image = encoded["pixel_values"][0].split(tile_counts)  # each [tiles, 3, height, width]
        return [
            EncodedImage(tiles, size, tokens=len(tiles) * self._tokens_per_tile)
            for tiles, size in zip(tiles_by_image, sizes, strict=True)
        ]

    def parts(self, model: Any) -> Parts:
        """Split the model into its vision tower, projector, decoder and LM head, without copying weights."""
        body = model.model
        return Parts(Tower(body.vision_model), Projector(body.connector), body.text_model, model.lm_head)
