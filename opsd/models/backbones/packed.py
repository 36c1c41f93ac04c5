"""The packed path: one forward over many samples, which reads each prompt once. It needs a family of ours."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.distributed import ALONE, SequenceGroup
from opsd.models.backbones.base import Backbone
from opsd.models.backbones.frozen_tower import FrozenTower
from opsd.models.families.base import Parts
from opsd.models.families.packed import PackedFamily
from opsd.models.halves.passes import Halves
from opsd.models.halves.reading import has_only_plain_lora
from opsd.models.halves.trials import choose_halves
from opsd.models.layers.attention import ATTENTION_NAME, PackedAttention
from opsd.models.layers.attention_plan import prompt_rows
from opsd.models.layers.compiling import Compiler
from opsd.models.layers.head import Head
from opsd.models.layers.layer_forward import adapt_layers
from opsd.models.layers.recurrence import PackedRecurrence
from opsd.models.streaming import is_streamed
from opsd.types import (
    Attention,
    EncodedImage,
    KVStates,
    PackedSequence,
    Prefill,
    Prompt,
    Recurrence,
    RecurrentStates,
    Transcript,
)


class PackedBackbone(Backbone):
    family: PackedFamily

    def __init__(
        self,
        family: PackedFamily,
        parts: Parts,
        frozen_tower: FrozenTower | None,
        sequence_group: SequenceGroup = ALONE,
    ) -> None:
        """Without a `frozen_tower`, the tower in `parts` is a submodule and trains."""
        super().__init__(family, Head(parts.head.weight, parts.head.bias), sequence_group)
        self.frozen_tower = frozen_tower
        self.tower = parts.tower if frozen_tower is None else None
        self.projector = parts.projector
        self.decoder = parts.decoder
        self.decoder.config._attn_implementation = ATTENTION_NAME
        family.adapt_decoder(self.decoder)
        self._narrows = family.has_llama_layers and adapt_layers(self.decoder)
        self.has_lean_step = family.has_llama_layers and has_only_plain_lora(self.decoder)
        self.merges_weights = False  # in sampling
        self.compiler: Compiler | None = None
        self.halves: Halves | None = None  # None runs transformers' own layers

    def compile_layers(self, compiler: Compiler) -> None:
        """Run the layers by compiled halves from here on, as far as those pass a trial.

        Weights that are streamed or partitioned are fetched by their own modules' forward, so passes keep to that.
        """
        if not (self.family.has_llama_layers and has_only_plain_lora(self.decoder)):
            return
        self.compiler = compiler
        if not self.is_streamed:
            trains = any(weight.requires_grad for weight in self.parameters())
            self.halves = choose_halves(self.decoder, compiler, trains)

    def forward(self, *, packed: PackedSequence) -> Tensor:
        return self._read(packed, record=False)[-1]

    def prefill(self, prompts: Sequence[Prompt]) -> Prefill:
        packed = pack([(prompt, ()) for prompt in prompts])
        return Prefill(tuple(prompts), tuple(prompt_rows(packed.segments)), *self._read(packed, record=True))

    def read_on(
        self, pieces: Sequence[Transcript], positions: Tensor, *, attention: Attention, recurrence: Recurrence
    ) -> Tensor:
        """Read pieces of several sequences end to end, and return the hidden state at the end of each.

        `attention` and `recurrence` know what precedes each piece.
        """
        bounds = list(accumulate(map(len, pieces), initial=0))
        images: list[EncodedImage] = []
        image_positions = []
        for start, piece in zip(bounds, pieces, strict=False):
            for offset, observation in piece.illustrated:
                images += observation.images
                image_positions.append(observation.image_positions + start + offset)

        ids = torch.tensor(list(chain.from_iterable(piece.ids for piece in pieces)))
        embeddings = self.decoder.get_input_embeddings()(ids.to(self.device))
        arguments: dict[str, Any] = {}
        if images:
            places = torch.cat(image_positions).to(self.device)
            embeddings, arguments = self.family.insert_features(embeddings, places, self._image_features(images))
        if self.halves is not None:
            arguments["opsd_halves"] = self.halves
        positions = positions.to(self.device).unsqueeze(-2)
        last_tokens = (torch.tensor(bounds[1:]) - 1).to(self.device)
        return self._decode(embeddings[None], positions, attention, recurrence, last_tokens, **arguments)[0]

    @property
    def is_streamed(self) -> bool:
        return is_streamed(self.decoder)

    @property
    def experts_wait_for_host(self) -> bool:
        """Whether each step reads its experts' loads back to the host, which a CUDA graph cannot record."""
        has_experts = bool(getattr(self.family.text_config, "num_experts_per_tok", 0))
        return has_experts and not _has_grouped_kernel(self.device, self.dtype)

    def stock_step(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        """A `DecodingStep` through transformers' own layers."""
        layers = self.family.attention_layers

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
            return attention(layers.index(layer), query, key, value, scale)[None]

        embeddings = self.decoder.get_input_embeddings()(ids[None])
        return self._decode(embeddings, positions[None], attend, recurrence, None)[0]

    def _read(self, packed: PackedSequence, record: bool) -> tuple[KVStates, RecurrentStates, Tensor]:
        shard = self.sequence_group.shard(packed)
        cache = packed.prefix_cache
        arguments: dict[str, Any] = {}
        embeddings = self.decoder.get_input_embeddings()(shard.ids.to(self.device))
        # In training, every rank must run the same modules and get a gradient for the same weights, images or not.
        # A reused prefill has already run the projector.
        if packed.images or (torch.is_grad_enabled() and self.projector is not None and cache is None):
            features = self._image_features(packed.images)[shard.features]
            places = shard.image_positions.to(self.device)
            embeddings, arguments = self.family.insert_features(embeddings, places, features)
        if self.halves is not None:
            arguments["opsd_halves"] = self.halves

        last_layer = self.family.text_config.num_hidden_layers - 1
        attention = PackedAttention(shard.segments, last_layer, cache, record)
        recurrence = PackedRecurrence(shard.segments, cache, record)
        positions = shard.positions.to(self.device).unsqueeze(-2)
        indices = shard.logits_indices.to(self.device)
        attend = self.sequence_group.across_ranks(attention)
        hidden = self._decode(embeddings[None], positions, attend, recurrence, indices, **arguments)[0]
        hidden = self.sequence_group.collect(hidden, shard.logits_order)
        return attention.take_record(), recurrence.take_record(), hidden

    def _decode(
        self,
        embeddings: Tensor,
        positions: Tensor,
        attention: Attention,
        recurrence: Recurrence,
        logits_indices: Tensor | None,
        **arguments: Any,
    ) -> Tensor:
        arguments |= {"opsd_attention": attention, "opsd_recurrence": recurrence}
        arguments |= {"opsd_logits_indices": logits_indices} if self._narrows else {}
        output = self.decoder(inputs_embeds=embeddings, position_ids=positions, use_cache=False, **arguments)
        hidden = output.last_hidden_state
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


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether torch's `grouped_mm` is one kernel, as it is in bfloat16 on Hopper and data-centre Blackwell.

    Anywhere else it is a loop over the experts on the host.
    """
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)
