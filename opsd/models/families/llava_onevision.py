"""LLaVA-OneVision. A lone image is cut into tiles ("anyres"). Each of several images, or a video frame, is one tile."""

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
    """LLaVA-OneVision's vision encoder, with the selection of the layers whose outputs the projector uses."""

    def __init__(self, encoder: nn.Module, layers: list[int], skipped_tokens: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = layers
        self.skipped_tokens = skipped_tokens  # 1 to drop CLIP's class token, else 0

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Encode image tiles of [tiles, 3, height, width] as patch features of [tiles, patches, layers * width]."""
        states = self.encoder(tiles, output_hidden_states=self.layers).hidden_states
        selected = [states[layer][:, self.skipped_tokens :] for layer in self.layers]
        return torch.cat(selected, dim=-1)


class Projector(nn.Module):
    """LLaVA-OneVision's MLP, followed by the arrangement of each image's patches with newline embeddings."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.mlp = body.multi_modal_projector
        # It is registered here because ZeRO-3 gathers a parameter only during the forward of a module that owns it.
        self.newline = body.image_newline
        self.arrange = body.pack_image_features
        self.pool = body.apply_pooling
        self.aspect_ratio = body.config.vision_aspect_ratio

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Project patch features of [tiles, patches, width] to token embeddings of [image tokens, hidden]."""
        tile_counts = [len(image.tiles) for image in images]
        tiles_by_image = self.mlp(features).split(tile_counts)  # each [tiles, patches, hidden]
        embeddings = [self._arrange_tokens(tiles, image) for tiles, image in zip(tiles_by_image, images, strict=True)]
        return torch.cat(embeddings)

    def _arrange_tokens(self, tiles: Tensor, image: EncodedImage) -> Tensor:
        """Lay out one image's or video's projected tiles, [tiles, patches, hidden], as its [tokens, hidden].

        A video's frames are pooled, and end in one newline. An image's tiles are unpadded, with a newline for each row.
        """
        if image.is_video:
            return torch.cat([self.pool(tiles).flatten(0, 1), self.newline[None]])
        embeddings, _ = self.arrange([tiles], [image.size], self.newline, self.aspect_ratio)
        return embeddings[0]


class LlavaOnevision(PackedFamily):
    """The family of LLaVA-OneVision models."""

    model_types = ("llava_onevision",)
    tiles_images_singly = False
    modalities = ("image", "video")

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        vision_config = config.vision_config
        self.tile_side = vision_config.image_size  # in pixels
        self.patches_per_side = vision_config.image_size // vision_config.patch_size
        feature_layer = config.vision_feature_layer
        self.feature_layers = [feature_layer] if isinstance(feature_layer, int) else list(feature_layer)

        has_class_token = vision_config.model_type == "clip_vision_model"
        drops_first_token = config.vision_feature_select_strategy == "default"
        self.class_tokens = int(has_class_token)
        if drops_first_token != has_class_token:
            raise UserError(
                f"its vision_feature_select_strategy, {config.vision_feature_select_strategy}, "
                f"does not fit a {vision_config.model_type} tower"
            )

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """The shape of the vision tower's output for one tile: [patches, layers * width]."""
        return self.patches_per_side**2, self.config.vision_config.hidden_size * len(self.feature_layers)

    @property
    def tower_settings(self) -> dict[str, Any]:
        """The settings that determine the vision tower's output: its config, and the layers whose outputs are used."""
        return super().tower_settings | {"layers": self.feature_layers}

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """List the (object, attribute name, value) settings that make the processor's tiles fit the model."""
        image_processor = self.processor.image_processor
        video_processor = self.processor.video_processor
        tile_size = SizeDict(height=self.tile_side, width=self.tile_side)
        # A crop size may be unset. If it is set, it overrides the tile size, so the two must be equal.
        crop_size = tile_size if image_processor.crop_size else image_processor.crop_size
        return [
            (self.processor, "vision_aspect_ratio", self.config.vision_aspect_ratio),
            (self.processor, "vision_feature_select_strategy", self.config.vision_feature_select_strategy),
            (self.processor, "num_image_tokens", self.patches_per_side**2 + self.class_tokens),
            (image_processor, "image_grid_pinpoints", [list(point) for point in self.config.image_grid_pinpoints]),
            (image_processor, "size", tile_size),
            (image_processor, "crop_size", crop_size),
            (image_processor, "do_resize", True),
            (video_processor, "size", tile_size),
            (video_processor, "do_resize", True),
        ]

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """Run the processor on one prompt. Its videos stay a list, since those of unequal length cannot be stacked."""
        encoded = self.processor(text=[text], add_special_tokens=False, **media)
        return encoded.convert_to_tensors("pt", skip_tensor_conversion=["pixel_values_videos"])

    def model_inputs(self, encoded: Encoded) -> dict[str, Tensor]:
        """Select the processor's outputs that transformers' forward needs, with the videos stacked into one tensor."""
        videos = list(encoded.get("pixel_values_videos", ()))
        frame_counts = {len(frames) for frames in videos}
        if len(frame_counts) > 1:
            raise UserError("on the plain path, LLaVA-OneVision needs as many frames in each of a prompt's videos")
        inputs = super().model_inputs(encoded)
        if videos:
            inputs["pixel_values_videos"] = torch.stack(videos)  # [videos, frames, 3, height, width]
        return inputs

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Predict how many tokens each image of one prompt expands to.

        A lone image becomes a thumbnail and a grid of tiles. Each of several becomes a thumbnail and a newline.
        """
        thumbnail_tokens = self.patches_per_side**2
        if len(sizes) == 1:
            return [thumbnail_tokens + self._grid_tokens(sizes[0])]
        return [thumbnail_tokens + 1] * len(sizes)

    def video_length(self, shape: VideoShape) -> int:
        """Predict how many tokens a video expands to, which depends only on its number of frames."""
        return self._video_tokens(shape.frames)

    def _video_tokens(self, frames: int) -> int:
        """Count the tokens of a video: each frame's patches pooled to half the side, and one newline at the end."""
        pooled_side = math.ceil(self.patches_per_side / 2)
        return frames * pooled_side**2 + 1

    def _grid_tokens(self, size: Size) -> int:
        """Count the tokens that a lone image's grid of tiles adds to its thumbnail, as transformers computes them.

        They are the grid's patches without padding, scaled down to the model's maximum, plus a newline for each row.
        """
        side = self.patches_per_side
        tile_rows, tile_columns = get_anyres_image_grid_shape(size, self.config.image_grid_pinpoints, self.tile_side)
        padded_grid = torch.empty(0, tile_rows * side, tile_columns * side)
        _, rows, columns = unpad_image(padded_grid, size).shape

        max_tiles = int(self.config.vision_aspect_ratio.removeprefix("anyres_max_"))
        excess_ratio = math.sqrt(rows * columns / (max_tiles * side**2))
        if excess_ratio > 1.1:
            rows = int(rows // excess_ratio)
            columns = int(columns // excess_ratio)
        return rows * (columns + 1)

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Split the processor's [images, tiles, 3, height, width] into one `EncodedImage` for each image."""
        lengths = self.image_lengths(sizes, options)
        return [
            EncodedImage(tiles, size, tokens)
            for tiles, size, tokens in zip(encoded["pixel_values"], sizes, lengths, strict=True)
        ]

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        """Wrap each video in the processor's output as an `EncodedImage` whose tiles are its frames."""
        size = (self.tile_side, self.tile_side)
        return [
            EncodedImage(frames, size, self._video_tokens(len(frames)), is_video=True)
            for frames in encoded["pixel_values_videos"]
        ]

    def parts(self, model: Any) -> Parts:
        """Split the model into its vision tower, projector, decoder and LM head, without copying weights."""
        tower = Tower(model.model.vision_tower, self.feature_layers, self.class_tokens)
        return Parts(tower, Projector(model.model), model.model.language_model, model.lm_head)
