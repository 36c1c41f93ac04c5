"""LLaVA-OneVision. A lone image is tiled ("anyres"); each of several, or a video's frame, is one tile."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.image_utils import SizeDict
from transformers.models.llava_onevision.modeling_llava_onevision import get_anyres_image_grid_shape, unpad_image

from opsd.errors import UserError
from opsd.models.families.base import Encoded, ImageOptions, Parts
from opsd.models.families.packed import PackedFamily
from opsd.types import EncodedImage, Size, VideoShape


class Tower(nn.Module):
    def __init__(self, encoder: nn.Module, layers: list[int], skipped_tokens: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = layers
        self.skipped_tokens = skipped_tokens

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        states = self.encoder(tiles, output_hidden_states=self.layers).hidden_states
        return torch.cat([states[layer][:, self.skipped_tokens :] for layer in self.layers], dim=-1)


class Projector(nn.Module):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.mlp = body.multi_modal_projector
        # ZeRO-3 makes a parameter whole only inside the forward of a module that owns it.
        self.newline = body.image_newline
        self.arrange = body.pack_image_features
        self.pool = body.apply_pooling
        self.aspect_ratio = body.config.vision_aspect_ratio

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        by_image = self.mlp(features).split([len(image.tiles) for image in images])
        return torch.cat([self._tokens(tiles, image) for tiles, image in zip(by_image, images, strict=True)])

    def _tokens(self, tiles: Tensor, image: EncodedImage) -> Tensor:
        if image.is_video:
            return torch.cat([self.pool(tiles).flatten(0, 1), self.newline[None]])
        return self.arrange([tiles], [image.size], self.newline, self.aspect_ratio)[0][0]


class LlavaOnevision(PackedFamily):
    model_types = ("llava_onevision",)
    tiles_images_singly = False
    takes = ("image", "video")

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        vision, layer = config.vision_config, config.vision_feature_layer
        self.tile = vision.image_size
        self.side = vision.image_size // vision.patch_size
        self.layers = [layer] if isinstance(layer, int) else list(layer)
        self.class_tokens = int(vision.model_type == "clip_vision_model")
        if (config.vision_feature_select_strategy == "default") != bool(self.class_tokens):
            raise UserError(
                f"its vision_feature_select_strategy, {config.vision_feature_select_strategy}, "
                f"does not fit a {vision.model_type} tower"
            )

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        return self.side**2, self.config.vision_config.hidden_size * len(self.layers)

    @property
    def tower_settings(self) -> dict[str, Any]:
        return super().tower_settings | {"layers": self.layers}

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        images, tile = self.processor.image_processor, SizeDict(height=self.tile, width=self.tile)
        return [
            (self.processor, "vision_aspect_ratio", self.config.vision_aspect_ratio),
            (self.processor, "vision_feature_select_strategy", self.config.vision_feature_select_strategy),
            (self.processor, "num_image_tokens", self.side**2 + self.class_tokens),
            (images, "image_grid_pinpoints", [list(point) for point in self.config.image_grid_pinpoints]),
            (images, "size", tile),
            (images, "crop_size", images.crop_size and tile),  # if set, it takes the place of the tile size
            (images, "do_resize", True),
            (self.processor.video_processor, "size", tile),
            (self.processor.video_processor, "do_resize", True),
        ]

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """Videos stay a list, since those of unequal length cannot be stacked."""
        encoded = self.processor(text=[text], add_special_tokens=False, **media)
        return encoded.convert_to_tensors("pt", skip_tensor_conversion=["pixel_values_videos"])

    def model_inputs(self, encoded: Encoded) -> dict[str, Tensor]:
        videos = list(encoded.get("pixel_values_videos", ()))
        if len({len(frames) for frames in videos}) > 1:
            raise UserError("on the plain path, LLaVA-OneVision needs as many frames in each of a prompt's videos")
        return super().model_inputs(encoded) | ({"pixel_values_videos": torch.stack(videos)} if videos else {})

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        if len(sizes) == 1:
            return [self.side**2 + self._grid_tokens(sizes[0])]
        return [self.side**2 + 1] * len(sizes)

    def video_length(self, shape: VideoShape) -> int:
        return self._video_tokens(shape.frames)

    def _video_tokens(self, frames: int) -> int:
        """Each frame is pooled to half its side, and one newline follows the last."""
        return frames * math.ceil(self.side / 2) ** 2 + 1

    def _grid_tokens(self, size: Size) -> int:
        """What the tiles add to the overview: their patches less the padding, shrunk to a cap, and a newline a row."""
        down, across = get_anyres_image_grid_shape(size, self.config.image_grid_pinpoints, self.tile)
        _, rows, columns = unpad_image(torch.empty(0, down * self.side, across * self.side), size).shape
        cap = int(self.config.vision_aspect_ratio.removeprefix("anyres_max_")) * self.side**2
        excess = math.sqrt(rows * columns / cap)
        if excess > 1.1:
            rows, columns = int(rows // excess), int(columns // excess)
        return rows * (columns + 1)

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        images = zip(encoded["pixel_values"], sizes, self.image_lengths(sizes, options), strict=True)
        return [EncodedImage(tiles, size, tokens) for tiles, size, tokens in images]

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        size = self.tile, self.tile
        return [
            EncodedImage(frames, size, self._video_tokens(len(frames)), is_video=True)
            for frames in encoded["pixel_values_videos"]
        ]

    def parts(self, model: Any) -> Parts:
        tower = Tower(model.model.vision_tower, self.layers, self.class_tokens)
        return Parts(tower, Projector(model.model), model.model.language_model, model.lm_head)
