"""Causal language models that take no images. Each type here has a plain linear head, and no sliding window."""

from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from opsd.models.families.base import Encoded, Family, ImageOptions, Parts
from opsd.types import EncodedImage, Message, Size


class Text(Family):
    model_types = ("llama", "mistral", "qwen2", "qwen3")
    model_class = AutoModelForCausalLM
    takes = ()

    @property
    def tower_output_shape(self) -> tuple[int, int]:
        return 0, 0

    def chat(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return [turn | {"content": each.text} for each, turn in zip(messages, super().chat(messages), strict=True)]

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        return []

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        return []

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        return []

    def parts(self, model: Any) -> Parts:
        return Parts(None, None, model.model, model.lm_head)
