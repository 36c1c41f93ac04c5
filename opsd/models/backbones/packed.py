"""The packed path: one forward pass over many samples, which computes each prompt once. It needs a `PackedFamily`."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.distributed import NO_SEQUENCE_PARALLELISM, SequenceGroup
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
    """A backbone that calls a model's tower, projector and decoder itself, with opsd's attention over packed sequences.

    Attributes:
        has_lean_step: Whether decoding can bypass transformers' layers, with a `LeanStep`.
        merges_weights: Whether sampling uses fused copies of the weights, with LoRA merged in.
        compiler: The compiler for the layers, once `compile_layers` has set it.
        halves: The functions that replace the layers' forward, or `None` to run transformers' own layers.
    """

    family: PackedFamily

    def __init__(
        self,
        family: PackedFamily,
        parts: Parts,
        frozen_tower: FrozenTower | None,
        sequence_group: SequenceGroup = NO_SEQUENCE_PARALLELISM,
    ) -> None:
        """Wrap a model's parts, and patch its decoder in place to use opsd's attention and recurrence.

        Without a `frozen_tower`, the vision tower in `parts` becomes a submodule, and can train.
        """
        super().__init__(family, Head(parts.head.weight, parts.head.bias), sequence_group)
        self.frozen_tower = frozen_tower
        self.tower = parts.tower if frozen_tower is None else None
        self.projector = parts.projector
        self.decoder = parts.decoder

        self.decoder.config._attn_implementation = ATTENTION_NAME
        family.adapt_decoder(self.decoder)
        self._decoder_selects_positions = False  # whether its last layer drops the positions that need no logits
        if family.has_llama_layers:
            self._decoder_selects_positions = adapt_layers(self.decoder)

        self.has_lean_step = family.has_llama_layers and has_only_plain_lora(self.decoder)
        self.merges_weights = False
        self.compiler: Compiler | None = None
        self.halves: Halves | None = None

    def compile_layers(self, compiler: Compiler) -> None:
        """Switch the decoder's layers to opsd's compiled functions, if the model supports them and they pass a trial.

        Weights that are offloaded or sharded are fetched by their own modules' forward, so such a model keeps
        transformers' layers for its forward passes.
        """
        if not (self.family.has_llama_layers and has_only_plain_lora(self.decoder)):
            return
        self.compiler = compiler
        if not self.is_streamed:
            trains = any(weight.requires_grad for weight in self.parameters())
            self.halves = choose_halves(self.decoder, compiler, trains)

    def forward(self, *, packed: PackedSequence) -> Tensor:
        """Run the model on a packed sequence, and return the states at its `logits_indices`: [indices, hidden]."""
        _, _, hidden = self._run_packed(packed, record=False)
        return hidden

    def prefill(self, prompts: Sequence[Prompt]) -> Prefill:
        """Run the model on whole prompts, and return their keys, values, recurrent states and last hidden states.

        Sampling starts from the result. If gradients are enabled, training can reuse it too.
        """
        packed = pack([(prompt, ()) for prompt in prompts])
        rows = tuple(prompt_rows(packed.segments))
        kv_states, recurrent_states, hidden = self._run_packed(packed, record=True)
        return Prefill(tuple(prompts), rows, kv_states, recurrent_states, hidden)

    def extend_sequences(
        self, pieces: Sequence[Transcript], positions: Tensor, *, attention: Attention, recurrence: Recurrence
    ) -> Tensor:
        """Extend several cached sequences by a piece each, such as an observation, in one forward pass.

        Args:
            pieces: The new tokens of each sequence, with any images in them.
            positions: The position ids of all pieces, concatenated: [tokens] or [axes, tokens].
            attention: Attention that has the cached keys and values which precede each piece.
            recurrence: A recurrence that has the state which precedes each piece.

        Returns:
            The hidden state at the last token of each piece, [pieces, hidden].
        """
        bounds = list(accumulate((len(piece) for piece in pieces), initial=0))
        images: list[EncodedImage] = []
        positions_by_observation = []
        for piece_start, piece in zip(bounds, pieces, strict=False):
            for offset, observation in piece.image_observations:
                images += observation.images
                positions_by_observation.append(observation.image_positions + piece_start + offset)

        ids = torch.tensor(list(chain.from_iterable(piece.ids for piece in pieces)))  # [tokens]
        embeddings = self.decoder.get_input_embeddings()(ids.to(self.device))  # [tokens, hidden]
        decoder_arguments: dict[str, Any] = {}
        if images:
            image_positions = torch.cat(positions_by_observation).to(self.device)
            embeddings, decoder_arguments = self.family.insert_features(
                embeddings, image_positions, self._image_features(images)
            )
        if self.halves is not None:
            decoder_arguments["opsd_halves"] = self.halves

        positions = positions.to(self.device).unsqueeze(-2)  # [1, tokens] or [axes, 1, tokens]
        last_tokens = (torch.tensor(bounds[1:]) - 1).to(self.device)  # [pieces]
        hidden = self._run_decoder(embeddings[None], positions, attention, recurrence, last_tokens, **decoder_arguments)
        return hidden[0]

    @property
    def is_streamed(self) -> bool:
        """Whether some of the decoder's weights are offloaded or sharded, and so are fetched for each forward."""
        return is_streamed(self.decoder)

    @property
    def experts_sync_with_host(self) -> bool:
        """Whether the MoE layers synchronize with the host in each forward pass, which a CUDA graph cannot capture.

        Without a grouped matrix kernel, torch copies each expert's number of tokens to the host.
        """
        has_experts = bool(getattr(self.family.text_config, "num_experts_per_tok", 0))
        return has_experts and not _has_grouped_kernel(self.device, self.dtype)

    def transformers_step(
        self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence
    ) -> Tensor:
        """Run one decoding step through transformers' own layers, from `ids` of [rows] to states of [rows, hidden].

        This is the `DecodingStep` for models that cannot use the lean one. The rows pass as one sequence of tokens.
        """
        attention_layers = self.family.attention_layers

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query = query[0].transpose(0, 1)  # from [1, heads, rows, dim] to [rows, heads, dim]
            key = key[0].transpose(0, 1)
            value = value[0].transpose(0, 1)
            cache_index = attention_layers.index(layer)  # the KV cache has no entries for recurrent layers
            return attention(cache_index, query, key, value, scale)[None]

        embeddings = self.decoder.get_input_embeddings()(ids[None])  # [1, rows, hidden]
        return self._run_decoder(embeddings, positions[None], attend, recurrence, logits_indices=None)[0]

    def _run_packed(self, packed: PackedSequence, record: bool) -> tuple[KVStates, RecurrentStates, Tensor]:
        """Embed a packed sequence with its images, and run the decoder on this rank's shard of it.

        Under sequence parallelism, every rank of the group must call this.

        Returns:
            The keys and values and the recurrent states by layer, which are empty unless `record` is set, and the
            hidden states at `packed.logits_indices`, [indices, hidden].
        """
        shard = self.sequence_group.shard(packed)
        cache = packed.prefix_cache
        embeddings = self.decoder.get_input_embeddings()(shard.ids.to(self.device))  # [tokens, hidden]

        # In training, every rank must run the same modules and get gradients for the same weights, even without
        # images. A reused prefill has already run the projector.
        must_run_projector = torch.is_grad_enabled() and self.projector is not None and cache is None
        decoder_arguments: dict[str, Any] = {}
        if packed.images or must_run_projector:
            features = self._image_features(packed.images)[shard.features]  # [image tokens, hidden]
            image_positions = shard.image_positions.to(self.device)
            embeddings, decoder_arguments = self.family.insert_features(embeddings, image_positions, features)
        if self.halves is not None:
            decoder_arguments["opsd_halves"] = self.halves

        last_layer = self.family.text_config.num_hidden_layers - 1
        attention = PackedAttention(shard.segments, last_layer, cache, record)
        recurrence = PackedRecurrence(shard.segments, cache, record)
        positions = shard.positions.to(self.device).unsqueeze(-2)  # [1, tokens] or [axes, 1, tokens]
        logits_indices = shard.logits_indices.to(self.device)
        parallel_attention = self.sequence_group.wrap_attention(attention)
        hidden = self._run_decoder(
            embeddings[None], positions, parallel_attention, recurrence, logits_indices, **decoder_arguments
        )[0]
        hidden = self.sequence_group.collect(hidden, shard.logits_order)
        return attention.take_record(), recurrence.take_record(), hidden

    def _run_decoder(
        self,
        embeddings: Tensor,
        positions: Tensor,
        attention: Attention,
        recurrence: Recurrence,
        logits_indices: Tensor | None,
        **arguments: Any,
    ) -> Tensor:
        """Run transformers' decoder on `embeddings` of [1, tokens, hidden], with the given attention and recurrence.

        Returns:
            The final hidden states at `logits_indices`, [1, indices, hidden], or at all tokens if that is `None`.
        """
        arguments["opsd_attention"] = attention
        arguments["opsd_recurrence"] = recurrence
        if self._decoder_selects_positions:
            arguments["opsd_logits_indices"] = logits_indices
        output = self.decoder(inputs_embeds=embeddings, position_ids=positions, use_cache=False, **arguments)
        if self._decoder_selects_positions or logits_indices is None:
            return output.last_hidden_state
        return output.last_hidden_state[:, logits_indices]

    def _image_features(self, images: Sequence[EncodedImage]) -> Tensor:
        """Run the vision tower and the projector on `images`, and return their embeddings as [image tokens, hidden].

        A repeated image passes through the tower only once. Each trained module is called exactly once, as ZeRO-3
        requires. So without images they run on a blank one, and the result is empty but still in the autograd graph.
        """
        assert self.projector is not None
        if not images:
            blank_features = torch.zeros(1, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)
            features = torch.cat([blank_features, self._run_tower([])])  # the second is empty, and links the graph
            return self.projector(features, images=[self.family.blank_image()])[:0]

        image_by_digest = {image.digest: image for image in images}
        distinct_images = list(image_by_digest.values())
        features = self.sequence_group.run_tower_by_tiles(self._run_tower, distinct_images)  # [tiles, patches, width]
        if len(distinct_images) < len(images):
            tile_counts = [len(image.tiles) for image in distinct_images]
            features_by_digest = dict(zip(image_by_digest, features.split(tile_counts), strict=True))
            features = torch.cat([features_by_digest[image.digest] for image in images])
        return self.projector(features, images=images)

    def _run_tower(self, images: Sequence[EncodedImage]) -> Tensor:
        """Run the vision tower on the tiles of `images`, and return the features as [tiles, patches, width].

        Without images, the result is empty. A tower that trains still runs, on a blank image, to get gradients.
        """
        if self.frozen_tower is not None:
            # `torch.cat` needs at least one tensor.
            empty = torch.zeros(0, *self.family.tower_output_shape, dtype=self.dtype, device=self.device)
            cached_features = [self.frozen_tower(image).to(self.device) for image in images]
            return torch.cat([empty, *cached_features])

        assert self.tower is not None
        inputs = images or [self.family.blank_image()]
        tiles = torch.cat([image.tiles for image in inputs]).to(self.device, self.dtype)
        features = self.tower(tiles, images=inputs)
        return features if images else features[:0]


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether torch's `grouped_mm` is one kernel, as it is in bfloat16 on Hopper and data-center Blackwell.

    Anywhere else, it is a loop over the experts on the host.
    """
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16:
        return False
    major_version, _ = torch.cuda.get_device_capability(device)
    return major_version in (9, 10)
