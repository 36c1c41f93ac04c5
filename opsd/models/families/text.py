"""Causal language models that accept only text, dense or MoE."""

from typing import Any

from opsd.models.families.base import Parts
from opsd.models.families.packed import PackedFamily


class Text(PackedFamily):
    """The family of the text-only decoders that the packed path supports, such as Llama and Qwen3."""

    model_types = PackedFamily.decoder_types
    modalities = ()

    def parts(self, model: Any) -> Parts:
        """Return the model's decoder and LM head. It has no vision tower and no projector."""
        return Parts(tower=None, projector=None, decoder=model.model, head=model.lm_head)
