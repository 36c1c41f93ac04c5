"""What a family must say besides, to take the packed path."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from opsd.errors import UserError
from opsd.models.families.base import Capabilities, Family
from opsd.types import EncodedImage


class PackedFamily(Family):
    model_types: ClassVar[tuple[str, ...]]
    # The text models that are known to be right on a packed sequence.
    decoder_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    has_llama_layers: ClassVar[bool] = True  # attention and then an MLP, each after a norm and added to its input

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        if self.takes and processor.image_token_id != config.image_token_id:
            raise UserError(
                f"its tokenizer gives the image token id {processor.image_token_id}, "
                f"but its config says {config.image_token_id}"
            )
        self.why_plain = self._obstacle()

    def _obstacle(self) -> str:
        """What would go wrong on the packed path, some of it only in prompts that are longer than a trial's."""
        text = self.text_config
        if text.model_type not in self.decoder_types:
            return f"opsd has no packed path for its decoder, of type {text.model_type}"
        layers = set(getattr(text, "layer_types", None) or ()) - set(self.layer_types)
        if layers or getattr(text, "sliding_window", None):
            return f"its decoder has {min(layers, default='sliding_attention')} layers"
        if text.rope_parameters.get("rope_type") == "longrope":
            return "its rotary embedding, longrope, depends on the length of the whole sequence"
        return ""

    @property
    def capabilities(self) -> Capabilities:
        if self.why_plain:
            return super().capabilities
        return Capabilities(
            packs_samples=True, keeps_prefill=True, divides_sequences=not self.recurrent_layers, runs_parts=True
        )

    @property
    def key_heads(self) -> int:
        return getattr(self.text_config, "num_key_value_heads", None) or self.text_config.num_attention_heads

    @property
    def head_dim(self) -> int:
        text = self.text_config
        return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads

    @property
    def attention_layers(self) -> list[int]:
        return sorted(set(range(self.text_config.num_hidden_layers)) - set(self.recurrent_layers))

    @property
    def recurrent_layers(self) -> list[int]:
        """Those that call a `Recurrence` in place of attention."""
        return []

    @property
    def recurrent_state_tokens(self) -> int:
        """How many tokens' keys and values take as much memory as one sample's recurrent states."""
        return 0

    def decoder_flops(self, tokens: int) -> int:
        """Attention grows with the square of the length."""
        text = self.text_config
        if text.model_type not in self.decoder_types:
            return tokens
        dim = self.head_dim
        queries, experts = text.num_attention_heads * dim, getattr(text, "num_experts_per_tok", 0)
        mlp = experts * text.moe_intermediate_size if experts else text.intermediate_size
        weights = text.hidden_size * (2 * queries + 2 * self.key_heads * dim + 3 * mlp)
        return 2 * tokens * (text.num_hidden_layers * weights + len(self.attention_layers) * queries * tokens)

    def adapt_decoder(self, decoder: Any) -> None:
        """Changes layers that take no attention from transformers' `AttentionInterface`. It may be called again."""

    def insert_features(self, embeddings: Tensor, places: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """[tokens, hidden] with the projector's output in its places, and any further arguments for the decoder."""
        return embeddings.index_copy(0, places, features), {}

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        """Patches and width, for one tile."""
        raise NotImplementedError("only a family that takes images is asked")

    @property
    def tower_settings(self) -> dict[str, Any]:
        """All that decides the tower's output, besides its weights."""
        settings = self.config.vision_config.to_dict()
        return {key: value for key, value in settings.items() if not key.startswith("_") and key != "dtype"}

    def blank_image(self) -> EncodedImage:
        """One tile that fills no placeholder. It keeps a rank without images in step with the others."""
        side = self.config.vision_config.image_size
        size = (side, side) if isinstance(side, int) else (side[0], side[1])
        return EncodedImage(torch.zeros(1, 3, *size), size, tokens=0)

    def unused_tower_weights(self, tower: nn.Module) -> list[nn.Parameter]:
        weights, blank = list(tower.parameters()), self.blank_image()
        output = tower(blank.tiles.to(weights[0].device, weights[0].dtype), images=[blank])
        gradients = torch.autograd.grad(output.sum(), weights, allow_unused=True)
        return [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is None]
