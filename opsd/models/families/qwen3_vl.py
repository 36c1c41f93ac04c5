"""Qwen3-VL, dense or a mixture of experts. It is Qwen2-VL with two additions.

Features from inside the tower are added to the image's positions after the decoder's first layers ("DeepStack"), and
a video's frames are written as separate images, each after its time in words.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.video_utils import VideoMetadata
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from opsd.distributed import borrow_weights
from opsd.models.families.base import Parts
from opsd.models.families.qwen_vl import QwenVL
from opsd.types import EncodedImage, VideoShape


class PatchEmbedding(nn.Module):
    """The tower's convolution covers one whole patch, so it is a matrix product. A CPU runs that far faster."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution
        borrow_weights(self, convolution.parameters())

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class Tower(nn.Module):
    """Gives the last block's output and DeepStack's side by side, so that they are cached as one tensor."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        # The mergers are the projector. In a shallow copy, modules that only group the patches take their places.
        groups = [nn.Unflatten(0, (-1, visual.spatial_merge_size**2)) for _ in _mergers(visual)]
        self.encoder = copy.copy(visual)
        self.encoder._modules = visual._modules | {
            "patch_embed": PatchEmbedding(visual.patch_embed.proj),
            "merger": groups[0],
            "deepstack_merger_list": nn.ModuleList(groups[1:]),
        }

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        grids = torch.tensor([image.grid for image in images])  # on the host, since every layer reads their lengths
        encoder, merge = self.encoder, self.encoder.spatial_merge_size
        indices, weights = get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=encoder.num_grid_per_side,
            mode=encoder.interpolation_mode,
            align_corners=encoder.interpolation_align_corners,
            spatial_merge_size=merge,
        )
        given = {
            "position_ids": get_vision_position_ids(grids, merge),
            "interp_indices": indices,
            "interp_weights": weights,
        }
        output = encoder(
            tiles.flatten(0, 1), grid_thw=grids, **{name: each.to(tiles.device) for name, each in given.items()}
        )
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=-1)


class Projector(nn.Module):
    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.mergers = nn.ModuleList(_mergers(visual))

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """[tokens, hidden for each merger]"""
        levels = zip(self.mergers, features.flatten(0, 1).chunk(len(self.mergers), dim=-1), strict=True)
        return torch.cat([merger(level.contiguous()) for merger, level in levels], dim=-1)


def _mergers(visual: Any) -> list[nn.Module]:
    return [visual.merger, *getattr(visual, "deepstack_merger_list", ())]


class Qwen3VL(QwenVL):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    decoder_types: ClassVar[tuple[str, ...]] = ("qwen3_vl_text", "qwen3_vl_moe_text")

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        levels = 1 + len(getattr(self.vision, "deepstack_visual_indexes", None) or ())
        return self.merged, levels * self.vision.hidden_size

    def insert_features(self, embeddings: Tensor, places: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        places, order = places.sort()  # the decoder takes them in the order of the text
        first, *deeper = features[order].split(embeddings.shape[-1], dim=-1)
        mask = embeddings.new_zeros(1, len(embeddings), dtype=torch.bool).index_fill(1, places, True)
        # What is added after the last layer reaches no token that is read.
        deepstack = {
            "visual_pos_masks": mask,
            "deepstack_visual_embeds": deeper[: self.text_config.num_hidden_layers - 1],
        }
        return embeddings.index_copy(0, places, first), deepstack if deeper else {}

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """The processor refuses a video of one frame, though it repeats the last of any other odd number."""
        span = self.vision.temporal_patch_size
        videos = [frames[[*range(len(frames)), *[-1] * (span - len(frames))]] for frames in media.get("videos", ())]
        return super().process(text, {**media, "videos": videos} if videos else media)

    def video_length(self, shape: VideoShape) -> int:
        span = self.vision.temporal_patch_size
        features = super().video_length(shape._replace(frames=max(shape.frames, span)))
        metadata = VideoMetadata(shape.frames, shape.fps, frames_indices=list(range(shape.frames)))
        grid = torch.tensor([[-(-shape.frames // span), 0, 0]])
        words = self.processor.replace_video_token({"video_grid_thw": grid, "video_metadata": [metadata]}, 0)
        # They also take the place of the start and the end that the template writes around the marker.
        return features + len(self.tokenizer.tokenize(words)) - 2

    def published_weights(self, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """transformers 5 turns the experts' matrices as it loads them, unless they are square, and never back."""
        if self.config.model_type != "qwen3_vl_moe":
            return None
        turned = {name for name, each in state.items() if ".experts." in name and each.shape[1] != each.shape[2]}
        return {name: each.mT if name in turned else each for name, each in state.items()}

    def parts(self, model: Any) -> Parts:
        visual = model.model.visual
        return Parts(Tower(visual), Projector(visual), model.model.language_model, model.lm_head)
