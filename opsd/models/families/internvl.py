"""InternVL in transformers' native format. An image becomes a grid of tiles of about its shape, plus a thumbnail."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.image_utils import SizeDict

from opsd.models.families.base import Detail, Encoded, ImageOptions, Parts
from opsd.models.families.packed import PackedFamily
from opsd.types import EncodedImage, Size


class Tower(nn.Module):
    """InternVL's vision encoder, up to the layer whose output the projector uses."""

    def __init__(self, encoder: nn.Module, layer: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.layer = layer

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Encode image tiles of [tiles, 3, height, width] as patch features of [tiles, patches, width]."""
        uses_last_layer = self.layer == -1
        output = self.encoder(pixel_values=tiles, output_hidden_states=not uses_last_layer)
        states = output.last_hidden_state if uses_last_layer else output.hidden_states[self.layer]
        return states[:, 1:]  # without the class token


class Projector(nn.Module):
    """InternVL's pixel shuffle, which merges neighboring patches, followed by its MLP."""

    def __init__(self, body: Any, grid: Size) -> None:
        super().__init__()
        self.mlp = body.multi_modal_projector
        self.shuffle = body.pixel_shuffle
        self.ratio = body.config.downsample_ratio
        self.grid = grid

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Project patch features of [tiles, patches, width] to token embeddings of [image tokens, hidden]."""
        features = features.unflatten(1, self.grid).contiguous()  # [tiles, rows, columns, width]
        features = self.shuffle(features, self.ratio)  # [tiles, rows * ratio, columns * ratio, width / ratio**2]
        return self.mlp(features.flatten(0, 2))


class InternVL(PackedFamily):
    """The family of InternVL models."""

    model_types = ("internvl",)
    fixed_processor_settings: ClassVar[Mapping[str, str]] = {"crop_to_patches": "max_patches"}

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        height, width = config.vision_config.image_size
        patch_size = config.vision_config.patch_size
        self.tile_size = SizeDict(height=height, width=width)
        self.patch_grid = (height // patch_size[0], width // patch_size[1])  # the rows and columns in one tile
        self.tokens_per_tile = int(self.patch_grid[0] * self.patch_grid[1] * config.downsample_ratio**2)

    @classmethod
    def supports(cls, config: Any) -> bool:
        """Return whether the projector uses one layer of the vision tower without its class token, as opsd assumes."""
        return config.vision_feature_select_strategy == "default" and isinstance(config.vision_feature_layer, int)

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The ids of the image token and the video token, neither of which is ever sampled."""
        return (self.config.image_token_id, self.tokenizer.video_token_id)

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """The shape of the vision tower's output for one tile: [patches, width]."""
        rows, columns = self.patch_grid
        return rows * columns, self.config.vision_config.hidden_size

    @property
    def tower_settings(self) -> dict[str, Any]:
        """The settings that determine the vision tower's output: its config, and the layer whose output is used."""
        return super().tower_settings | {"layer": self.config.vision_feature_layer}

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """List the (object, attribute name, value) settings that make the processor's tiles fit the model."""
        image_processor = self.processor.image_processor
        return [
            (self.processor, "image_seq_length", self.tokens_per_tile),
            (image_processor, "size", self.tile_size),
            (image_processor, "do_resize", True),
        ]

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        """List the levels of detail for images, from the processor's maximum number of tiles down to one tile."""
        max_tiles = self.processor.image_processor.max_patches
        levels = [Detail()]
        for tile_count in range(max_tiles - 1, 0, -1):
            levels.append(Detail(options={"min_patches": 1, "max_patches": tile_count}))
        return levels

    def _tile_count(self, size: Size, options: ImageOptions) -> int:
        """Return the number of tiles that the processor cuts an image into, including the thumbnail."""
        return self.processor.image_processor.get_number_of_image_patches(*size, {"crop_to_patches": True, **options})

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Predict how many tokens each image expands to: those of its tiles, plus <img> and </img>."""
        return [self._tile_count(size, options) * self.tokens_per_tile + 2 for size in sizes]

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Split the processor's pixel values for one prompt into one `EncodedImage` for each image."""
        tile_counts = [self._tile_count(size, options) for size in sizes]
        tiles_by_image = encoded["pixel_values"].split(tile_counts)  # each [tiles, 3, height, width]
        return [
            EncodedImage(tiles, size, tokens=len(tiles) * self.tokens_per_tile)
            for tiles, size in zip(tiles_by_image, sizes, strict=True)
        ]

    def parts(self, model: Any) -> Parts:
        """Split the model into its vision tower, projector, decoder and LM head, without copying weights."""
        body = model.model
        tower = Tower(body.vision_tower, self.config.vision_feature_layer)
        return Parts(tower, Projector(body, self.patch_grid), body.language_model, model.lm_head)
