"""Causal language models that take no images, dense or mixtures of experts."""

from typing import Any

from opsd.models.families.base import Parts
from opsd.models.families.packed import PackedFamily


class Text(PackedFamily):
    model_types = PackedFamily.decoder_types
    takes = ()

    def parts(self, model: Any) -> Parts:
        return Parts(None, None, model.model, model.lm_head)
