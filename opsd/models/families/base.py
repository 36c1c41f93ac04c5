"""What a model family must say about itself. Nothing outside this folder names a family."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from opsd.data import as_chat
from opsd.models.control_tokens import ControlTokens
from opsd.types import EncodedImage, ImageSlot, Message, Size, VideoShape

_SMALLEST_PIXELS = 28 * 28
_SHRINK = 0.93  # of an image's area, from one level of detail to the next

Encoded = Mapping[str, Tensor]  # the processor's output for one prompt
ImageOptions = Mapping[str, Any]  # for the image processor


@dataclass(frozen=True)
class Parts:
    """A model's modules by role. They share their parameters with the transformers model."""

    tower: nn.Module | None  # (tiles, images=) -> [tiles, patches, width]; None in a text model
    projector: nn.Module | None  # (features, images=) -> [the images' tokens, hidden]
    decoder: Any  # a transformers text model
    head: nn.Linear


@dataclass(frozen=True)
class Detail:
    """How sharply a prompt's images are shown."""

    max_pixels: int | None = None  # larger images are scaled down before the processor sees them
    options: ImageOptions = field(default_factory=dict)


class Family(ABC):
    """Needs a model's config and processor only, so that data is checked before any weights load."""

    model_types: ClassVar[tuple[str, ...]]
    model_class: ClassVar[Any] = AutoModelForImageTextToText
    takes: ClassVar[tuple[str, ...]] = ("image",)  # besides text
    fixed_processor_settings: ClassVar[Mapping[str, str]] = {}  # those that the processor ignores, with what to set

    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        self.text_config = config.get_text_config()
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.template_kwargs: Mapping[str, Any] = {}

    def with_template_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """A family that also gives these to the chat template."""
        if not kwargs:
            return self
        other = copy.copy(self)
        other.template_kwargs = {**self.template_kwargs, **kwargs}
        return other

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The images' first."""
        return tuple(getattr(self.config, f"{kind}_token_id") for kind in self.takes)

    def find_control_tokens(self) -> None:
        """Once, after a subclass has set itself up."""
        question = Message("user", (ImageSlot(), "?") if self.takes else ("?",))
        frame = self.processor.apply_chat_template(self.chat([question]), tokenize=False)
        self.control_tokens = ControlTokens(self.tokenizer, frame, self.placeholder_ids)

    @property
    def key_heads(self) -> int:
        return getattr(self.text_config, "num_key_value_heads", None) or self.text_config.num_attention_heads

    def decoder_flops(self, tokens: int) -> int:
        """Of a forward over one causal sequence, without the head. Attention grows with the square of its length."""
        text = self.text_config
        dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        queries = text.num_attention_heads * dim
        weights = text.hidden_size * (2 * queries + 2 * self.key_heads * dim + 3 * text.intermediate_size)
        return 2 * text.num_hidden_layers * tokens * (weights + queries * tokens)

    def chat(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """In the form that the chat template reads."""
        return as_chat(messages)

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """The processor's output for one prompt."""
        return self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)

    @abstractmethod
    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """(object, attribute, value) for each processor setting that the model's config decides."""

    @abstractmethod
    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """How many ids each image of one prompt expands to, given a `Detail`'s options."""

    def video_length(self, shape: VideoShape) -> int:
        raise NotImplementedError("only a family that takes video is asked")

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        """Ever coarser. A processor that scales every image up again needs options, and not smaller images."""
        levels, pixels = [Detail()], max(height * width for height, width in sizes)
        while (pixels := int(pixels * _SHRINK)) >= _SMALLEST_PIXELS:
            levels.append(Detail(pixels))
        return levels

    @abstractmethod
    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """One prompt's processor output, image by image."""

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        raise NotImplementedError("only a family that takes video is asked")

    def grid_positions(self, encoded: Encoded) -> Tensor | None:
        """[axes, tokens] for one prompt, or None where positions count the tokens."""
        return None

    @abstractmethod
    def parts(self, model: Any) -> Parts: ...

    @property
    @abstractmethod
    def tower_output_shape(self) -> tuple[int, int]:
        """Patches and width, for one tile."""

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
