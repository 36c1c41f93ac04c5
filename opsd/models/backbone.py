"""A model up to its last hidden states, reading packed sequences. Student and teacher both run through it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from opsd.batching import pack
from opsd.distributed import ALONE, SequenceGroup
from opsd.models.attention import PackedAttention
from opsd.models.families.base import Family, Parts
from opsd.models.frozen_tower import FrozenTower
from opsd.models.last_layer import narrow_last_layer
from opsd.types import Attention, EncodedImage, KVStates, PackedSequence, Prefill, Prompt


class PackedBackbone(nn.Module):
    def __init__(
        self, family: Family, parts: Parts, frozen_tower: FrozenTower | None, sequence_group: SequenceGroup = ALONE
    ) -> None:
        """Without a `frozen_tower`, the tower in `parts` is a submodule and trains."""
        super().__init__()
        self.family = family
        self.sequence_group = sequence_group
        self.frozen_tower = frozen_tower
        self.tower = parts.tower if frozen_tower is None else None
        self.projector = parts.projector
        self.decoder = parts.decoder
        self._narrows = narrow_last_layer(self.decoder)
        # Kept here because ZeRO-3 empties the parameters, and may move them.
        weight = self.decoder.get_input_embeddings().weight
        self.device: torch.device = weight.device
        self.dtype: torch.dtype = weight.dtype

    def forward(self, *, packed: PackedSequence, record: KVStates | None = None) -> Tensor:
        """The hidden states at `packed.logits_indices`. `record` receives the prompts' keys and values."""
        own, cache = self.sequence_group.shard(packed), packed.prefix_cache
        embeddings = self.decoder.get_input_embeddings()(own.ids.to(self.device))
        # In training, every rank must run the same modules and get a gradient for the same weights, images or not.
        # A reused prefill has already run the projector.
        if packed.images or (torch.is_grad_enabled() and self.projector is not None and cache is None):
            features = self._image_features(packed.images)[own.features]
            embeddings = embeddings.index_copy(0, own.image_positions.to(self.device), features)
        last_layer = self.family.text_config.num_hidden_layers - 1
        attention = PackedAttention(own.segments, last_layer, self.device, self.dtype, cache, record)
        positions, indices = own.positions.to(self.device).unsqueeze(-2), own.logits_indices.to(self.device)
        hidden = self._decode(embeddings[None], positions, self.sequence_group.across_ranks(attention), indices)[0]
        return self.sequence_group.collect(hidden, own.logits_order)

    def prefill(self, prompts: Sequence[Prompt]) -> Prefill:
        states: KVStates = {}
        hidden = self(packed=pack([(prompt, ()) for prompt in prompts]), record=states)
        return Prefill(tuple(prompts), states, hidden)

    def advance(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """One decoding step, from [samples] ids to [samples, hidden]."""
        return self._decode(self.decoder.get_input_embeddings()(ids[None]), positions[None], attention, None)[0]

    def release_images(self) -> None:
        if self.frozen_tower is not None:
            self.frozen_tower.release()

    def _decode(
        self, embeddings: Tensor, positions: Tensor, attention: Attention, logits_indices: Tensor | None
    ) -> Tensor:
        narrowing = {"opsd_logits_indices": logits_indices} if self._narrows else {}
        hidden = self.decoder(
            inputs_embeds=embeddings, position_ids=positions, use_cache=False, opsd_attention=attention, **narrowing
        ).last_hidden_state
        return hidden if self._narrows or logits_indices is None else hidden[:, logits_indices]

    def _image_features(self, images: Sequence[EncodedImage]) -> Tensor:
        """[the images' tokens, hidden]. Each module runs exactly once, as ZeRO-3 requires."""
        assert self.projector is not None
        if not images:
            blank = torch.zeros(1, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)
            return self.projector(torch.cat([blank, self._run_tower([])]), images=[self.family.blank_image()])[:0]
        distinct = {image.digest: image for image in images}
        outputs = self.sequence_group.by_tiles(self._run_tower, list(distinct.values()))
        if len(distinct) < len(images):
            by_digest = dict(zip(distinct, outputs.split([len(each.tiles) for each in distinct.values()]), strict=True))
            outputs = torch.cat([by_digest[image.digest] for image in images])
        return self.projector(outputs, images=images)

    def _run_tower(self, images: Sequence[EncodedImage]) -> Tensor:
        """[the images' tiles, patches, width]. A tower that trains runs even without images, on a blank one."""
        if self.frozen_tower is not None:
            nothing = torch.zeros(0, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)
            return torch.cat([nothing, *(self.frozen_tower(image).to(self.device) for image in images)])
        assert self.tower is not None
        shown = images or [self.family.blank_image()]
        outputs = self.tower(torch.cat([image.tiles for image in shown]).to(self.device, self.dtype), images=shown)
        return outputs if images else outputs[:0]
