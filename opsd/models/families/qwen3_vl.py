"""Qwen3-VL, dense or MoE. It is Qwen2-VL with two additions.

Features from inner layers of the vision tower are added to the image tokens after the decoder's first layers
("DeepStack"), and a video's frames are written as separate images, each after its timestamp in text.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.video_utils import VideoMetadata
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from opsd.distributed import declare_external_weights
from opsd.models.families.base import Parts
from opsd.models.families.qwen_vl import QwenVL
from opsd.types import EncodedImage, VideoShape


class PatchEmbedding(nn.Module):
    """The vision tower's patch convolution, computed as a matrix product, which a CPU runs far faster.

    The two are equivalent, since the kernel covers exactly one patch.
    """

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution
        declare_external_weights(self, convolution.parameters())

    def forward(self, patches: Tensor) -> Tensor:
        """Embed flattened patches of [patches, pixel values] as [patches, width]."""
        return nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class Tower(nn.Module):
    """Qwen3-VL's vision encoder without its patch mergers, which serve as the projector."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        # In a shallow copy of the encoder, each merger is replaced by a module that only groups the patches by token.
        groupers = [nn.Unflatten(0, (-1, visual.spatial_merge_size**2)) for _ in _mergers(visual)]
        self.encoder = copy.copy(visual)
        self.encoder._modules = visual._modules | {
            "patch_embed": PatchEmbedding(visual.patch_embed.proj),
            "merger": groupers[0],
            "deepstack_merger_list": nn.ModuleList(groupers[1:]),
        }

    def forward(self, tiles: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Encode the pixels of `images`, [tiles, patches, pixel values], as [tiles, patches, levels * width].

        The levels are the last block's output and the DeepStack features, concatenated to be cached as one tensor.
        """
        # The grids stay on the host, since every layer reads sequence lengths from them.
        grids = torch.tensor([image.grid for image in images])  # [images, 3]: frames, rows and columns of patches
        encoder = self.encoder
        indices, weights = get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=encoder.num_grid_per_side,
            mode=encoder.interpolation_mode,
            align_corners=encoder.interpolation_align_corners,
            spatial_merge_size=encoder.spatial_merge_size,
        )
        positions = get_vision_position_ids(grids, encoder.spatial_merge_size)
        output = encoder(
            tiles.flatten(0, 1),
            grid_thw=grids,
            position_ids=positions.to(tiles.device),
            interp_indices=indices.to(tiles.device),
            interp_weights=weights.to(tiles.device),
        )
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=-1)


class Projector(nn.Module):
    """Qwen3-VL's patch mergers: one for the vision tower's last block, and one for each DeepStack level."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.mergers = nn.ModuleList(_mergers(visual))

    def forward(self, features: Tensor, *, images: Sequence[EncodedImage]) -> Tensor:
        """Project features of [image tokens, patches, levels * width] to [image tokens, levels * hidden]."""
        levels = features.flatten(0, 1).chunk(len(self.mergers), dim=-1)  # each [image tokens * patches, width]
        merged = [merger(level.contiguous()) for merger, level in zip(self.mergers, levels, strict=True)]
        return torch.cat(merged, dim=-1)


def _mergers(visual: Any) -> list[nn.Module]:
    """Return a vision encoder's main patch merger, followed by its DeepStack mergers if it has any."""
    return [visual.merger, *getattr(visual, "deepstack_merger_list", ())]


class Qwen3VL(QwenVL):
    """The family of Qwen3-VL models."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    decoder_types: ClassVar[tuple[str, ...]] = ("qwen3_vl_text", "qwen3_vl_moe_text")

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """The shape of the vision tower's output for the patches of one token: [patches, levels * width]."""
        deepstack_layers = getattr(self.vision_config, "deepstack_visual_indexes", None) or ()
        levels = 1 + len(deepstack_layers)
        return self.patches_per_token, levels * self.vision_config.hidden_size

    def insert_features(self, embeddings: Tensor, positions: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Put the first level of image features into the embeddings, and pass the DeepStack levels to the decoder.

        Args:
            embeddings: The token embeddings, [tokens, hidden].
            positions: The index of each image placeholder among the tokens, [image tokens].
            features: The projector's output, [image tokens, levels * hidden].

        Returns:
            The new embeddings, [tokens, hidden], and the decoder's DeepStack arguments, if it has such levels.
        """
        positions, order = positions.sort()  # the decoder expects the features in the order of the text
        main_features, *deepstack_features = features[order].split(embeddings.shape[-1], dim=-1)

        decoder_arguments: dict[str, Any] = {}
        if deepstack_features:
            is_image = embeddings.new_zeros(1, len(embeddings), dtype=torch.bool).index_fill(1, positions, True)
            decoder_arguments["visual_pos_masks"] = is_image  # [1, tokens]
            # A level that is added after the last layer cannot affect any position whose logits are used.
            decoder_arguments["deepstack_visual_embeds"] = deepstack_features[: self.text_config.num_hidden_layers - 1]
        return embeddings.index_copy(0, positions, main_features), decoder_arguments

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """Run the processor on one prompt, after padding very short videos by repeating their last frame.

        The processor rejects a video of one frame, although it pads any other odd number of frames in the same way.
        """
        videos = []
        for frames in media.get("videos", ()):  # [frames, height, width, 3]
            missing_frames = max(0, self.vision_config.temporal_patch_size - len(frames))
            frame_indices = list(range(len(frames))) + [-1] * missing_frames
            videos.append(frames[frame_indices])
        if videos:
            media = {**media, "videos": videos}
        return super().process(text, media)

    def video_length(self, shape: VideoShape) -> int:
        """Predict how many tokens a video expands to: its features, and the timestamps and markers between them."""
        frames_per_token = self.vision_config.temporal_patch_size
        padded_shape = shape._replace(frames=max(shape.frames, frames_per_token))
        feature_tokens = super().video_length(padded_shape)

        # With a grid of no rows and columns, the processor writes only the timestamps and markers.
        metadata = VideoMetadata(shape.frames, shape.fps, frames_indices=list(range(shape.frames)))
        empty_grid = torch.tensor([[math.ceil(shape.frames / frames_per_token), 0, 0]])
        text = self.processor.replace_video_token({"video_grid_thw": empty_grid, "video_metadata": [metadata]}, 0)
        # That text also replaces the two tokens that the template writes around the video's marker.
        return feature_tokens + len(self.tokenizer.tokenize(text)) - 2

    def published_weights(self, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """Transpose an MoE model's expert weights back to the published layout. Return `None` for a dense model.

        transformers 5 transposes them while loading, unless they are square, and does not undo that when saving.
        """
        if self.config.model_type != "qwen3_vl_moe":
            return None
        published = {}
        for name, weight in state.items():
            was_transposed = ".experts." in name and weight.shape[1] != weight.shape[2]
            published[name] = weight.mT if was_transposed else weight
        return published

    def parts(self, model: Any) -> Parts:
        """Split the model into its vision tower, projector, decoder and LM head, without copying weights."""
        visual = model.model.visual
        return Parts(Tower(visual), Projector(visual), model.model.language_model, model.lm_head)
