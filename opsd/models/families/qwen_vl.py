"""Qwen2-VL and Qwen2.5-VL. An image keeps its shape, and a token's position has three axes: time, row and column."""

import copy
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
    """A tile is here the patches that merge into one token."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        # The projector is the tower's last module. In a shallow copy, one that only groups the patches takes its place.
        self.encoder = copy.copy(visual)
        self.encoder._modules = visual._modules | {"merger": nn.Unflatten(0, (-1, visual.spatial_merge_size**2))}

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        grids = torch.tensor([image.grid for image in images])  # on the host, since every layer reads their lengths
        positions = get_vision_position_ids(grids, self.encoder.spatial_merge_size).to(tiles.device)
        return self.encoder(tiles.flatten(0, 1), grid_thw=grids, position_ids=positions).pooler_output


class Projector(nn.Module):
    def __init__(self, merger: nn.Module) -> None:
        super().__init__()
        self.merger = merger

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        return self.merger(features.flatten(0, 1))


class QwenVL(PackedFamily):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    decoder_types: ClassVar[tuple[str, ...]] = ("qwen2_vl_text", "qwen2_5_vl_text")
    takes = ("image", "video")

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.vision = config.vision_config
        self.merged = self.vision.spatial_merge_size**2

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        return self.merged, getattr(self.vision, "embed_dim", self.vision.hidden_size)

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        vision = self.vision
        needed = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
        needed |= {"merge_size": vision.spatial_merge_size, "do_resize": True}
        owners = self.processor.image_processor, self.processor.video_processor
        return [(owner, key, value) for owner in owners for key, value in needed.items()]

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        return [self.processor.image_processor.get_number_of_image_patches(*size) // self.merged for size in sizes]

    def video_length(self, shape: VideoShape) -> int:
        """From the processor's own resizing of an empty video: its count of patches ignores `cap_pixels_per_frame`."""
        videos, (frames, *size, _) = self.processor.video_processor, shape
        side, span = self.vision.patch_size * self.vision.spatial_merge_size, self.vision.temporal_patch_size
        empty = torch.empty(1, frames, 3, *size, device="meta")
        resized = videos.resize(empty, videos.size, None, side, span, videos.cap_pixels_per_frame)
        return -(-frames // span) * (resized.shape[-2] // side) * (resized.shape[-1] // side)

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        return self._split(encoded["pixel_values"], encoded["image_grid_thw"], is_video=False)

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        return self._split(encoded["pixel_values_videos"], encoded["video_grid_thw"], is_video=True)

    def _split(self, patches: Tensor, grids: Tensor, is_video: bool) -> list[EncodedImage]:
        pieces = patches.unflatten(0, (-1, self.merged)).split((grids.prod(1) // self.merged).tolist())
        side = self.vision.patch_size
        return [
            EncodedImage(tiles, (rows * side, columns * side), len(tiles), (times, rows, columns), is_video)
            for tiles, (times, rows, columns) in zip(pieces, grids.tolist(), strict=True)
        ]

    def grid_positions(self, encoded: Encoded) -> Tensor:
        names = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts")
        return self._skeleton.get_rope_index(**{name: encoded[name] for name in names if name in encoded})[0][:, 0]

    @cached_property
    def _skeleton(self) -> Any:
        """A model without weights, whose method numbers the positions. The real one would keep offsets as state."""
        with torch.device("meta"):
            return AutoModel.from_config(copy.deepcopy(self.config))

    def parts(self, model: Any) -> Parts:
        visual = model.model.visual
        return Parts(Tower(visual), Projector(visual.merger), model.model.language_model, model.lm_head)

    def blank_image(self) -> EncodedImage:
        side, patch = self.vision.spatial_merge_size, self.vision.patch_size
        tiles = torch.zeros(1, self.merged, 3 * self.vision.temporal_patch_size * patch**2)
        return EncodedImage(tiles, (side * patch, side * patch), tokens=0, grid=(1, side, side))
