"""What a family must provide in addition, so that its models can run on the packed path."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from opsd.errors import UserError
from opsd.models.families.base import Capabilities, Family
from opsd.types import EncodedImage


class PackedFamily(Family):
    """A family whose models can run on the packed path, where one forward pass covers many samples.

    The decoder must take its attention from transformers' `AttentionInterface`, and the LM head must be a linear layer.
    Besides what `Family` requires, a subclass sets `model_types`, and with images it implements `tower_output_shape`.
    `decoder_flops` has a default here. Override these if they apply:

    - `tower_settings`, if anything besides the vision config and the weights affects the vision tower's output.
    - `blank_image`, if a tile is not an RGB image of the vision config's `image_size`.
    - `insert_features`, if image features enter the decoder anywhere else than through the embeddings.
    - `recurrent_layers`, `recurrent_state_tokens` and `adapt_decoder`, if some layers carry a recurrent state.

    Attributes:
        model_types: The values of a config's `model_type` that the class is registered for.
        decoder_types: The text models that are known to be correct on a packed sequence. Others take the plain path.
        layer_types: The kinds of decoder layer that are known to be correct on a packed sequence.
        has_llama_layers: Whether every layer is attention or Qwen3.5's gated delta net, followed by an MLP, each after
            a norm and with a residual sum. That allows compiled layers and the lean decoding step, and lets the last
            layer skip its MLP wherever no logits are needed.
    """

    model_types: ClassVar[tuple[str, ...]]
    decoder_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    has_llama_layers: ClassVar[bool] = True

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        if self.modalities and processor.image_token_id != config.image_token_id:
            raise UserError(
                f"its tokenizer gives the image token id {processor.image_token_id}, "
                f"but its config says {config.image_token_id}"
            )
        self.why_plain = self._why_not_packed()

    def _why_not_packed(self) -> str:
        """Return why the decoder's config rules out the packed path, or an empty string if it does not.

        A trial forward pass cannot replace this check, since some of the errors would appear only in long prompts.
        """
        config = self.text_config
        if config.model_type not in self.decoder_types:
            return f"opsd has no packed path for its decoder, of type {config.model_type}"
        unsupported_types = set(getattr(config, "layer_types", None) or ()) - set(self.layer_types)
        if unsupported_types or getattr(config, "sliding_window", None):
            layer_type = min(unsupported_types, default="sliding_attention")
            return f"its decoder has {layer_type} layers"
        if config.rope_parameters.get("rope_type") == "longrope":
            return "its rotary embedding, longrope, depends on the length of the whole sequence"
        return ""

    @property
    def capabilities(self) -> Capabilities:
        """The optimizations of the packed path, or none if the model has been moved to the plain path."""
        if self.why_plain:
            return super().capabilities
        return Capabilities(
            packs_samples=True, keeps_prefill=True, divides_sequences=not self.recurrent_layers, runs_parts=True
        )

    @property
    def key_heads(self) -> int:
        """The number of key-value heads in an attention layer."""
        return getattr(self.text_config, "num_key_value_heads", None) or self.text_config.num_attention_heads

    @property
    def head_dim(self) -> int:
        """The dimension of one attention head."""
        config = self.text_config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def attention_layers(self) -> list[int]:
        """The indices of the decoder layers that use attention, in order."""
        all_layers = set(range(self.text_config.num_hidden_layers))
        return sorted(all_layers - set(self.recurrent_layers))

    @property
    def recurrent_layers(self) -> list[int]:
        """The indices of the decoder layers that use a `Recurrence` in place of attention."""
        return []

    @property
    def recurrent_state_tokens(self) -> int:
        """The memory of one sample's recurrent states, measured in tokens of KV cache."""
        return 0

    def decoder_flops(self, tokens: int) -> int:
        """Estimate the FLOPs of a forward pass over one sequence of `tokens`, without the LM head.

        For a decoder of unknown structure, the result is just proportional to the length.
        """
        config = self.text_config
        if config.model_type not in self.decoder_types:
            return tokens

        query_width = config.num_attention_heads * self.head_dim
        key_width = self.key_heads * self.head_dim
        active_experts = getattr(config, "num_experts_per_tok", 0)
        mlp_width = active_experts * config.moe_intermediate_size if active_experts else config.intermediate_size
        # Query and output, key and value, and the MLP's gate, up and down.
        weights_per_layer = config.hidden_size * (2 * query_width + 2 * key_width + 3 * mlp_width)

        linear_flops = 2 * tokens * config.num_hidden_layers * weights_per_layer
        attention_flops = 2 * tokens * tokens * query_width * len(self.attention_layers)  # halved by the causal mask
        return linear_flops + attention_flops

    def adapt_decoder(self, decoder: Any) -> None:
        """Patch in place any decoder layers that mix tokens without transformers' `AttentionInterface`.

        By default there are none. A recurrent layer must accept the decoder's keyword argument `opsd_recurrence`, and
        call it with its layer index, a `Scan` and the scan's inputs. That `Recurrence` starts each prompt and
        completion from the right state. An override must tolerate being called twice on one decoder.
        """

    def insert_features(self, embeddings: Tensor, positions: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Replace the embeddings of the image placeholders with the projector's output.

        Args:
            embeddings: The token embeddings, [tokens, hidden].
            positions: The index of each placeholder among the tokens, [image tokens].
            features: The projector's output, [image tokens, hidden].

        Returns:
            The new embeddings, [tokens, hidden], and any further keyword arguments for the decoder.
        """
        return embeddings.index_copy(0, positions, features), {}

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """The shape of the vision tower's output for one tile: [patches, width]."""
        raise NotImplementedError("only a family that takes images is asked")

    @property
    def tower_settings(self) -> dict[str, Any]:
        """Everything besides the weights that determines the vision tower's output. It is part of a cache key."""
        settings = self.config.vision_config.to_dict()
        return {key: value for key, value in settings.items() if not key.startswith("_") and key != "dtype"}

    def blank_image(self) -> EncodedImage:
        """Return a dummy image of one tile that fills no placeholder.

        A rank without images runs the vision modules on it, so that all ranks make the same collective calls.
        """
        image_size = self.config.vision_config.image_size
        size = (image_size, image_size) if isinstance(image_size, int) else (image_size[0], image_size[1])
        return EncodedImage(torch.zeros(1, 3, *size), size, tokens=0)

    def unused_tower_weights(self, tower: nn.Module) -> list[nn.Parameter]:
        """Return the vision tower's weights that get no gradient, found by a backward pass on a blank image."""
        weights = list(tower.parameters())
        image = self.blank_image()
        tiles = image.tiles.to(weights[0].device, weights[0].dtype)
        output = tower(tiles, images=[image])  # [1, patches, width]
        gradients = torch.autograd.grad(output.sum(), weights, allow_unused=True)
        return [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is None]
