"""What any model must say about its prompts and its weights. Nothing outside this folder names a family."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from opsd.data import as_chat
from opsd.models.control_tokens import ControlTokens
from opsd.types import EncodedImage, ImageSlot, Message, Size, VideoShape

_SMALLEST_PIXELS = 28 * 28
_SHRINK = 0.93  # of an image's area, from one level of detail to the next
_ENDLESS_CONTEXT = 2**24  # for a model that names none, as a recurrent one need not

Encoded = Mapping[str, Tensor]  # the processor's output for one prompt
ImageOptions = Mapping[str, Any]  # for the image processor


@dataclass(frozen=True)
class Parts:
    """A model's modules by role. They share their parameters with the transformers model."""

    tower: nn.Module | None  # (tiles, images=) -> [tiles, patches, width]; None in a text model
    projector: nn.Module | None  # (features, images=) -> [the images' tokens, hidden]
    decoder: Any  # a transformers text model
    head: nn.Linear

    def as_weights(self) -> tuple[nn.Module | None, ...]:
        """The tower, the projector and the decoder."""
        return tuple(part and Weights(part.named_parameters()) for part in (self.tower, self.projector, self.decoder))


class Weights(nn.Module):
    """A part that only the model's own forward runs. It holds the weights under their whole, dotted names."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]]) -> None:
        super().__init__()
        self._parameters.update(named)


@dataclass(frozen=True)
class Detail:
    """How sharply a prompt's images are shown."""

    max_pixels: int | None = None  # larger images are scaled down before the processor sees them
    options: ImageOptions = field(default_factory=dict)


@dataclass(frozen=True)
class Capabilities:
    """What a model's backbone can do. The plain path can do none of it."""

    packs_samples: bool = False  # one forward reads many samples, and each prompt once
    keeps_prefill: bool = False  # training can go on from the prefill that sampling began with
    divides_sequences: bool = False  # the ranks of a sequence group each run a slice of the tokens
    runs_parts: bool = False  # it calls the tower, the projector and the decoder itself, and not the model's forward


class Family(ABC):
    """Needs a model's config and processor only, so that data is checked before any weights load."""

    takes: tuple[str, ...] = ("image",)  # besides text
    fixed_processor_settings: ClassVar[Mapping[str, str]] = {}  # those that the processor ignores, with what to set
    tiles_images_singly: ClassVar[bool] = True  # whether an image's tiles are the same beside other images

    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        self.text_config = config.get_text_config()
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.template_kwargs: Mapping[str, Any] = {}
        self.why_plain = ""  # for the user, and empty on the packed path. Code asks `capabilities`.
        self.cache_branches = True  # whether several samples can follow one prompt in the model's own cache
        self.cache_resumes = False  # whether a sample can leave that cache with a copy, and read several ids into it

    @classmethod
    def serves(cls, config: Any) -> bool:
        """Whether it can take apart this model of one of its types. Another is treated as an unknown one."""
        return True

    def with_template_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """A family that also gives these to the chat template."""
        if not kwargs:
            return self
        other = copy.copy(self)
        other.template_kwargs = {**self.template_kwargs, **kwargs}
        return other

    def on_plain_path(self, reason: str, cache_branches: bool = True, cache_resumes: bool = False) -> Self:
        """A family whose prompts also hold what the model's own forward reads."""
        other = copy.copy(self)
        other.why_plain = reason
        other.cache_branches = cache_branches
        other.cache_resumes = cache_resumes
        return other

    @property
    def capabilities(self) -> Capabilities:
        """Those of the backbone that this model gets. They are known before it loads, so that a plan can ask too."""
        return Capabilities()

    @property
    def model_class(self) -> Any:
        return AutoModelForImageTextToText if self.takes else AutoModelForCausalLM

    @property
    def context_length(self) -> int:
        length = getattr(self.text_config, "max_position_embeddings", None) or 0
        return length if length > 0 else _ENDLESS_CONTEXT

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The ids that stand for media, and are never sampled. The images' first."""
        return tuple(getattr(self.config, f"{kind}_token_id") for kind in self.takes)

    @property
    def feature_ids(self) -> tuple[int, ...]:
        """The placeholders that the `tokens` of an `EncodedImage` fill."""
        return self.placeholder_ids

    def count_markers(self, text: str, ids: list[int]) -> int:
        """Of media, in a rendered prompt and its ids, before the processor expands them."""
        return sum(map(ids.count, self.placeholder_ids))

    def find_control_tokens(self) -> None:
        """Once, after a subclass has set itself up."""
        question = Message("user", (ImageSlot(), "?") if self.takes else ("?",))
        self.control_tokens = ControlTokens(self.tokenizer, self.write(self.chat([question])), self.placeholder_ids)

    @abstractmethod
    def decoder_flops(self, tokens: int) -> int:
        """Of a forward over one causal sequence, without the head. Rows are divided among ranks by it."""

    def chat(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Write messages as the chat template reads them. A text model's takes plain strings."""
        turns = as_chat(messages)
        if self.takes:
            return turns
        return [turn | {"content": message.text} for message, turn in zip(messages, turns, strict=True)]

    def write(self, chat: list[dict[str, Any]], **options: Any) -> str:
        return self.processor.apply_chat_template(chat, **{**options, "tokenize": False})

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """The processor's output for one prompt."""
        return self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)

    def model_inputs(self, encoded: Encoded) -> dict[str, Tensor]:
        """What the model's own forward takes of `encoded`, besides the ids."""
        names = encoded.keys() - {"input_ids", "labels"} if self.takes else ()
        return {name: encoded[name] for name in names if isinstance(encoded[name], Tensor)}

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """(object, attribute, value) for each processor setting that the model's config decides."""
        return []

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """How many ids each image of one prompt expands to, given a `Detail`'s options."""
        raise NotImplementedError("only a family that takes images is asked")

    def video_length(self, shape: VideoShape) -> int:
        raise NotImplementedError("only a family that takes video is asked")

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        """Ever coarser. A processor that scales every image up again needs options, and not smaller images."""
        levels, pixels = [Detail()], max(height * width for height, width in sizes)
        while (pixels := int(pixels * _SHRINK)) >= _SMALLEST_PIXELS:
            levels.append(Detail(pixels))
        return levels

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """One prompt's processor output, image by image."""
        raise NotImplementedError("only a family that takes images is asked")

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        raise NotImplementedError("only a family that takes video is asked")

    def grid_positions(self, encoded: Encoded) -> Tensor | None:
        """[axes, tokens] for one prompt, or None where positions count the tokens."""
        return None

    @abstractmethod
    def parts(self, model: Any) -> Parts: ...

    def published_weights(self, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """In the layout of the makers' files, where transformers would write another."""
        return None

    def prepare_kernels(self, device: torch.device, dtype: torch.dtype) -> str:
        """Try any optional kernels of the packed path. Return a sentence for a run that must do without them."""
        return ""

    def unused_tower_weights(self, tower: nn.Module) -> list[nn.Parameter]:
        """Those of a tower that no image gives a gradient, as far as that is known."""
        return []
