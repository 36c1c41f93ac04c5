"""A model up to its last hidden states, reading packed rows. Student and teacher both run through it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from opsd.models.attention import Attention, PackedAttention
from opsd.models.families.base import Family, Parts
from opsd.models.frozen_tower import FrozenTower
from opsd.types import EncodedImage, PackedRow


class Network(nn.Module):
    def __init__(self, family: Family, parts: Parts, frozen_tower: FrozenTower | None) -> None:
        """Without a `frozen_tower`, the tower in `parts` is a submodule and trains."""
        super().__init__()
        self.family = family
        self.frozen_tower = frozen_tower
        self.tower = parts.tower if frozen_tower is None else None
        self.projector = parts.projector
        self.decoder = parts.decoder
        # Kept here because ZeRO-3 empties the parameters, and may move them.
        weight = self.decoder.get_input_embeddings().weight
        self.device: torch.device = weight.device
        self.dtype: torch.dtype = weight.dtype

    def forward(self, *, row: PackedRow, attention: Attention | None = None) -> Tensor:
        """The hidden states at `row.read_at`."""
        embeddings = self.decoder.get_input_embeddings()(row.ids.to(self.device))
        # In training every rank must run the same modules and get a gradient for the same weights, images or not.
        if row.images or (torch.is_grad_enabled() and self.projector is not None):
            features = self._image_features(row.images)
            embeddings = embeddings.index_copy(0, row.image_positions.to(self.device), features)
        read_at = row.read_at.to(self.device)
        attention = attention or PackedAttention(row.segments, self.device, self.dtype)
        return self._decode(embeddings[None], row.positions.to(self.device).unsqueeze(-2), attention)[0, read_at]

    def advance(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """One sampling step: [prompts, samples] ids to [prompts, samples, hidden]."""
        return self._decode(self.decoder.get_input_embeddings()(ids), positions, attention)

    def release_images(self) -> None:
        if self.frozen_tower is not None:
            self.frozen_tower.release()

    def _decode(self, embeddings: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        output = self.decoder(
            inputs_embeds=embeddings, position_ids=positions, use_cache=False, opsd_attention=attention
        )
        return output.last_hidden_state

    def _image_features(self, images: Sequence[EncodedImage]) -> Tensor:
        """[the images' tokens, hidden]. Each module runs exactly once, as ZeRO-3 requires."""
        assert self.projector is not None
        shown = images or [self.family.blank_image()]
        if self.frozen_tower is None:
            patches = self._run_trained_tower(shown)
        elif images:
            patches = [self.frozen_tower(image).to(self.device) for image in images]
        else:
            patches = [torch.zeros(1, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)]
        features = self.projector(torch.cat(patches), images=shown)
        return features if images else features[:0]

    def _run_trained_tower(self, images: Sequence[EncodedImage]) -> list[Tensor]:
        assert self.tower is not None
        distinct = {image.digest: image for image in images}
        tiles = [image.tiles for image in distinct.values()]
        joined = self.tower(torch.cat(tiles).to(self.device, self.dtype), images=list(distinct.values()))
        outputs = joined.split([len(stack) for stack in tiles])
        by_digest = dict(zip(distinct, outputs, strict=True))
        return [by_digest[image.digest] for image in images]
