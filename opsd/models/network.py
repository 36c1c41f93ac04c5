"""A model up to its last hidden states, reading packed rows. Student and teacher both run through it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from opsd.models.attention import Attention, PackedAttention, PromptStates
from opsd.models.families.base import Family, Parts
from opsd.models.frozen_tower import FrozenTower
from opsd.models.last_layer import narrow_last_layer
from opsd.models.sequence import ALONE, SequenceGroup
from opsd.types import EncodedImage, PackedRow, Prompt


@dataclass(frozen=True, eq=False)
class EarlierPrompts:
    """Prompts that a row can borrow from."""

    prompts: tuple[Prompt, ...]
    states: PromptStates


@dataclass(frozen=True, eq=False)
class PromptPass(EarlierPrompts):
    """What a pass over prompts leaves for their completions. Taken with gradients on, it also serves training."""

    hidden: Tensor  # [prompts, hidden], at the end of each


class Network(nn.Module):
    def __init__(
        self, family: Family, parts: Parts, frozen_tower: FrozenTower | None, sequence: SequenceGroup = ALONE
    ) -> None:
        """Without a `frozen_tower`, the tower in `parts` is a submodule and trains."""
        super().__init__()
        self.family = family
        self.sequence = sequence
        self.frozen_tower = frozen_tower
        self.tower = parts.tower if frozen_tower is None else None
        self.projector = parts.projector
        self.decoder = parts.decoder
        self._narrows = narrow_last_layer(self.decoder)
        # Kept here because ZeRO-3 empties the parameters, and may move them.
        weight = self.decoder.get_input_embeddings().weight
        self.device: torch.device = weight.device
        self.dtype: torch.dtype = weight.dtype

    def forward(
        self, *, row: PackedRow, earlier: EarlierPrompts | None = None, record: PromptStates | None = None
    ) -> Tensor:
        """The hidden states at `row.read_at`. The row must have been packed with `earlier`."""
        own = self.sequence.share_of(row)
        embeddings = self.decoder.get_input_embeddings()(own.ids.to(self.device))
        # In training every rank must run the same modules and get a gradient for the same weights, images or not.
        if row.images or (torch.is_grad_enabled() and self.projector is not None and earlier is None):
            features = self._image_features(row.images)[own.features]
            embeddings = embeddings.index_copy(0, own.image_positions.to(self.device), features)
        last_layer = self.family.text_config.num_hidden_layers - 1
        lent = {layer: each[: len(earlier.prompts)] for layer, each in earlier.states.items()} if earlier else None
        attention = PackedAttention(own.segments, last_layer, self.device, self.dtype, lent, record)
        positions, read_at = own.positions.to(self.device).unsqueeze(-2), own.read_at.to(self.device)
        hidden = self._decode(embeddings[None], positions, self.sequence.across_ranks(attention), read_at)[0]
        return self.sequence.collect(hidden, own.read_order)

    def advance(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """One sampling step, from [rows] ids to [rows, hidden]."""
        return self._decode(self.decoder.get_input_embeddings()(ids[None]), positions[None], attention, None)[0]

    def release_images(self) -> None:
        if self.frozen_tower is not None:
            self.frozen_tower.release()

    def _decode(self, embeddings: Tensor, positions: Tensor, attention: Attention, read_at: Tensor | None) -> Tensor:
        narrowing = {"opsd_read_at": read_at} if self._narrows else {}
        hidden = self.decoder(
            inputs_embeds=embeddings, position_ids=positions, use_cache=False, opsd_attention=attention, **narrowing
        ).last_hidden_state
        return hidden if self._narrows or read_at is None else hidden[:, read_at]

    def _image_features(self, images: Sequence[EncodedImage]) -> Tensor:
        """[the images' tokens, hidden]. Each module runs exactly once, as ZeRO-3 requires."""
        assert self.projector is not None
        if not images:
            blank = torch.zeros(1, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)
            return self.projector(torch.cat([blank, self._run_tower([])]), images=[self.family.blank_image()])[:0]
        distinct = {image.digest: image for image in images}
        outputs = self.sequence.by_tiles(self._run_tower, list(distinct.values()))
        if len(distinct) < len(images):
            by_digest = dict(zip(distinct, outputs.split([len(each.tiles) for each in distinct.values()]), strict=True))
            outputs = torch.cat([by_digest[image.digest] for image in images])
        return self.projector(outputs, images=images)

    def _run_tower(self, images: Sequence[EncodedImage]) -> Tensor:
        """[the images' tiles, patches, width]. A tower that trains runs even for none."""
        if self.frozen_tower is not None:
            nothing = torch.zeros(0, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)
            return torch.cat([nothing, *(self.frozen_tower(image).to(self.device) for image in images)])
        assert self.tower is not None
        shown = images or [self.family.blank_image()]
        outputs = self.tower(torch.cat([image.tiles for image in shown]).to(self.device, self.dtype), images=shown)
        return outputs if images else outputs[:0]
