"""Qwen2-VL and Qwen2.5-VL. An image keeps its shape, and a token's position has three axes: time, row and column.

In these families, a "tile" is the small square of patches that the merger turns into one token.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.vision_utils import get_vision_position_ids

from opsd.models.families.base import Encoded, ImageOptions, Parts
from opsd.models.families.packed import PackedFamily
from opsd.types import EncodedImage, Size, VideoShape


class Tower(nn.Module):
    """Qwen2-VL's vision encoder without its last module, the patch merger, which serves as the projector."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        # In a shallow copy of the encoder, the merger is replaced by a module that only groups the patches by token.
        group_patches = nn.Unflatten(0, (-1, visual.spatial_merge_size**2))
        self.encoder = copy.copy(visual)
        self.encoder._modules = visual._modules | {"merger": group_patches}

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Encode the pixels of `images`, [tiles, patches, pixel values], as features of [tiles, patches, width]."""
        # The grids stay on the host, since every layer reads sequence lengths from them.
        grids = torch.tensor([image.grid for image in images])  # [images, 3]: frames, rows and columns of patches
        positions = get_vision_position_ids(grids, self.encoder.spatial_merge_size).to(tiles.device)
        return self.encoder(tiles.flatten(0, 1), grid_thw=grids, position_ids=positions).pooler_output


class Projector(nn.Module):
    """Qwen2-VL's patch merger, which turns each square of patches into one token."""

    def __init__(self, merger: nn.Module) -> None:
        super().__init__()
        self.merger = merger

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Project patch features of [image tokens, patches, width] to token embeddings of [image tokens, hidden]."""
        return self.merger(features.flatten(0, 1))


class QwenVL(PackedFamily):
    """The family of Qwen2-VL and Qwen2.5-VL models."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    decoder_types: ClassVar[tuple[str, ...]] = ("qwen2_vl_text", "qwen2_5_vl_text")
    modalities = ("image", "video")

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.vision_config = config.vision_config
        self.patches_per_token = self.vision_config.spatial_merge_size**2

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """The shape of the vision tower's output for the patches of one token: [patches, width]."""
        width = getattr(self.vision_config, "embed_dim", self.vision_config.hidden_size)
        return self.patches_per_token, width

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """List the (object, attribute name, value) settings that make image and video patches fit the model."""
        required = {
            "patch_size": self.vision_config.patch_size,
            "temporal_patch_size": self.vision_config.temporal_patch_size,
            "merge_size": self.vision_config.spatial_merge_size,
            "do_resize": True,
        }
        processors = (self.processor.image_processor, self.processor.video_processor)
        return [(processor, key, value) for processor in processors for key, value in required.items()]

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Predict how many tokens each image expands to, from its size alone."""
        image_processor = self.processor.image_processor
        return [image_processor.get_number_of_image_patches(*size) // self.patches_per_token for size in sizes]

    def video_length(self, shape: VideoShape) -> int:
        """Predict how many tokens a video expands to, by letting the processor resize a meta tensor of its shape.

        The processor's own count of patches cannot be used, since it ignores `cap_pixels_per_frame`.
        """
        video_processor = self.processor.video_processor
        token_side = self.vision_config.patch_size * self.vision_config.spatial_merge_size  # in pixels
        frames_per_token = self.vision_config.temporal_patch_size
        video = torch.empty(1, shape.frames, 3, shape.height, shape.width, device="meta")
        resized = video_processor.resize(
            video, video_processor.size, None, token_side, frames_per_token, video_processor.cap_pixels_per_frame
        )
        height, width = resized.shape[-2:]
        return math.ceil(shape.frames / frames_per_token) * (height // token_side) * (width // token_side)

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Split the processor's pixel values for one prompt into one `EncodedImage` for each image."""
        return self._split_patches(encoded["pixel_values"], encoded["image_grid_thw"], is_video=False)

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        """Split the processor's pixel values for one prompt into one `EncodedImage` for each video."""
        return self._split_patches(encoded["pixel_values_videos"], encoded["video_grid_thw"], is_video=True)

    def _split_patches(self, patches: Tensor, grids: Tensor, is_video: bool) -> list[EncodedImage]:
        """Split concatenated patches into one `EncodedImage` for each image or video.

        Args:
            patches: The patches of all media, [patches, pixel values].
            grids: The frames, rows and columns of patches in each, [media, 3].
            is_video: Whether the media are videos.
        """
        all_tiles = patches.unflatten(0, (-1, self.patches_per_token))  # [tokens, patches per token, pixel values]
        token_counts = (grids.prod(1) // self.patches_per_token).tolist()
        patch_side = self.vision_config.patch_size

        images = []
        for tiles, (frames, rows, columns) in zip(all_tiles.split(token_counts), grids.tolist(), strict=True):
            size = (rows * patch_side, columns * patch_side)
            images.append(EncodedImage(tiles, size, len(tiles), (frames, rows, columns), is_video))
        return images

    def grid_positions(self, encoded: Encoded) -> Tensor:
        """Return one prompt's position ids as [3, tokens], on the axes time, row and column."""
        names = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts")
        arguments = {name: encoded[name] for name in names if name in encoded}
        positions, _ = self._meta_model.get_rope_index(**arguments)  # [3, 1, tokens]
        return positions[:, 0]

    @cached_property
    def _meta_model(self) -> Any:
        """A model without weights, used only for `get_rope_index`. The real model would keep the offsets as state."""
        with torch.device("meta"):
            return AutoModel.from_config(copy.deepcopy(self.config))

    def parts(self, model: Any) -> Parts:
        """Split the model into its vision tower, projector, decoder and LM head, without copying weights."""
        visual = model.model.visual
        return Parts(Tower(visual), Projector(visual.merger), model.model.language_model, model.lm_head)

    def blank_image(self) -> EncodedImage:
        """Return the smallest possible dummy image, which fills no placeholder, for a rank that has no real images."""
        merge_size = self.vision_config.spatial_merge_size
        patch_side = self.vision_config.patch_size
        values_per_patch = 3 * self.vision_config.temporal_patch_size * patch_side**2
        tiles = torch.zeros(1, self.patches_per_token, values_per_patch)
        side = merge_size * patch_side
        return EncodedImage(tiles, (side, side), tokens=0, grid=(1, merge_size, merge_size))
