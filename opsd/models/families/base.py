"""The interface through which opsd handles any model's prompts and weights.

No code outside this package names a specific family.
"""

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

_SMALLEST_PIXELS = 28 * 28  # the area below which an image is not scaled
_AREA_RATIO = 0.93  # of an image at one level of detail to the level before
_UNLIMITED_CONTEXT = 2**24  # for a model whose config has no limit, such as a recurrent one

Encoded = Mapping[str, Tensor]  # the processor's output for one prompt
ImageOptions = Mapping[str, Any]  # keyword arguments for the image processor


@dataclass(frozen=True)
class Parts:
    """A model's modules, by their function. They share their parameters with the transformers model.

    Attributes:
        tower: The vision tower, or `None` in a text model. `tower(tiles, images=...)` returns [tiles, patches, width].
        projector: The module between tower and decoder, or `None` in a text model. `projector(features, images=...)`
            maps the tower's output to [image tokens, hidden].
        decoder: The transformers text model.
        head: The LM head.
    """

    tower: nn.Module | None
    projector: nn.Module | None
    decoder: Any
    head: nn.Linear

    def as_weights(self) -> tuple[nn.Module | None, ...]:
        """Return the tower, projector and decoder as flat containers of their weights, or `None` where absent."""
        parts = (self.tower, self.projector, self.decoder)
        return tuple(NamedWeights(part.named_parameters()) if part else part for part in parts)


class NamedWeights(nn.Module):
    """A module that only holds parameters, under their full dotted names, and is never called.

    It stands for a part of a model that is run by transformers' own forward.
    """

    def __init__(self, named_parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        super().__init__()
        self._parameters.update(named_parameters)  # `register_parameter` rejects a name with a dot


@dataclass(frozen=True)
class Detail:
    """A level of resolution for a prompt's images. The default is full resolution."""

    max_pixels: int | None = None  # larger images are scaled down before the processor gets them
    options: ImageOptions = field(default_factory=dict)


@dataclass(frozen=True)
class Capabilities:
    """The optimizations that a model's backbone supports. The plain path supports none of them.

    Attributes:
        packs_samples: One forward pass covers many samples, and computes each prompt once.
        keeps_prefill: Training can reuse the prefill from which sampling started.
        divides_sequences: Under sequence parallelism, each rank runs a slice of the tokens.
        runs_parts: The backbone calls the tower, the projector and the decoder itself, and not the model's forward.
    """

    packs_samples: bool = False
    keeps_prefill: bool = False
    divides_sequences: bool = False
    runs_parts: bool = False


class Family(ABC):
    """The architecture-specific knowledge about one model: how it encodes prompts, and what its parts are.

    A family needs only the model's config and processor, so that data can be validated before any weights load.

    A subclass must implement `parts` and `decoder_flops`. For images it also needs `image_lengths` and `split_images`,
    and for video `video_length` and `split_videos`. The other methods have defaults. Override these if they apply:

    - `supports`, if the class handles only some variants of its model types.
    - `required_processor_settings`, if the model's config dictates settings of the processor.
    - `details`, if a smaller image does not mean fewer tokens.
    - `grid_positions`, if position ids do not simply count the tokens.
    - `published_weights`, if transformers would save the weights in another layout than the published one.

    Attributes:
        modalities: The kinds of media that the model accepts besides text: "image", "video", or none.
        fixed_processor_settings: Each setting that the processor ignores, with the one to use instead.
        tiles_images_singly: Whether an image is tiled the same way alone as beside other images.
        template_kwargs: The user's keyword arguments for the chat template.
        why_plain: Why the model runs on the plain path, or "" on the packed path. It is only for messages, and code
            asks `capabilities`.
        cache_branches: Whether several samples can continue one prompt in transformers' KV cache.
        cache_resumes: Whether one sample can be copied out of that cache, and then be fed several ids at once.
    """

    modalities: tuple[str, ...] = ("image",)
    fixed_processor_settings: ClassVar[Mapping[str, str]] = {}
    tiles_images_singly: ClassVar[bool] = True

    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        self.text_config = config.get_text_config()
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.template_kwargs: Mapping[str, Any] = {}
        self.why_plain = ""
        self.cache_branches = True
        self.cache_resumes = False

    @classmethod
    def supports(cls, config: Any) -> bool:
        """Return whether this class handles a given variant of its `model_types`. If not, a generic family is used."""
        return True

    def with_template_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """Return a copy of this family that also passes `kwargs` to the chat template, or itself if there are none."""
        if not kwargs:
            return self
        family = copy.copy(self)
        family.template_kwargs = {**self.template_kwargs, **kwargs}
        return family

    def on_plain_path(self, reason: str, cache_branches: bool = True, cache_resumes: bool = False) -> Self:
        """Return a copy of this family for the plain path, which calls transformers' forward on one sample at a time.

        Prompts that the copy encodes also contain the processor's outputs, which that forward needs. `reason` is shown
        to the user. The other arguments set the attributes of the same names.
        """
        family = copy.copy(self)
        family.why_plain = reason
        family.cache_branches = cache_branches
        family.cache_resumes = cache_resumes
        return family

    @property
    def capabilities(self) -> Capabilities:
        """The optimizations that this model's backbone will support. The planner can ask before any weights load."""
        return Capabilities()

    @property
    def model_class(self) -> Any:
        """The transformers auto class that loads this model."""
        return AutoModelForImageTextToText if self.modalities else AutoModelForCausalLM

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in one sequence, or a very large number if the config sets no limit."""
        length = getattr(self.text_config, "max_position_embeddings", None) or 0
        return length if length > 0 else _UNLIMITED_CONTEXT

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The ids of the tokens that stand for media, with the image token first. They are never sampled."""
        return tuple(getattr(self.config, f"{kind}_token_id") for kind in self.modalities)

    @property
    def feature_ids(self) -> tuple[int, ...]:
        """The placeholder ids whose embeddings opsd replaces with the features of a prompt's `EncodedImage`s."""
        return self.placeholder_ids

    def count_markers(self, text: str, ids: list[int]) -> int:
        """Count the image and video markers in a rendered `text` and its `ids`, before they are expanded."""
        return sum(ids.count(placeholder_id) for placeholder_id in self.placeholder_ids)

    def find_control_tokens(self) -> None:
        """Set `self.control_tokens`. Call this once, after the subclass's `__init__` has finished."""
        parts = (ImageSlot(), "?") if self.modalities else ("?",)
        rendered_question = self.apply_chat_template(self.to_turns([Message("user", parts)]))
        self.control_tokens = ControlTokens(self.tokenizer, rendered_question, self.placeholder_ids)

    @abstractmethod
    def decoder_flops(self, tokens: int) -> int:
        """Estimate the FLOPs of a forward pass over one sequence, without the LM head, to balance rows among ranks."""

    def to_turns(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Convert messages to the dictionaries that a chat template expects.

        The content is a list of typed parts for a multimodal model, and a plain string for a text model.
        """
        turns = as_chat(messages)
        if self.modalities:
            return turns
        return [turn | {"content": message.text} for message, turn in zip(messages, turns, strict=True)]

    def apply_chat_template(self, turns: list[dict[str, Any]], **options: Any) -> str:
        """Render `turns` as text with the processor's chat template, to which `options` are passed."""
        return self.processor.apply_chat_template(turns, **{**options, "tokenize": False})

    def process(self, text: str, media: Mapping[str, Any]) -> Mapping[str, Any]:
        """Run the processor on one rendered prompt, with the `media` from `media_arguments`, and return its tensors."""
        return self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)

    def model_inputs(self, encoded: Encoded) -> dict[str, Tensor]:
        """Select the processor's outputs that transformers' forward needs besides the ids. A text model needs none."""
        if not self.modalities:
            return {}
        names = encoded.keys() - {"input_ids", "labels"}
        return {name: encoded[name] for name in names if isinstance(encoded[name], Tensor)}

    def required_processor_settings(self) -> list[tuple[Any, str, Any]]:
        """List an (object, attribute name, value) for each processor setting that the model's config dictates."""
        return []

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Predict how many tokens each image of one prompt expands to, from its size and the processor's `options`."""
        raise NotImplementedError("only a family that takes images is asked")

    def video_length(self, shape: VideoShape) -> int:
        """Predict how many tokens a video expands to, from its shape alone."""
        raise NotImplementedError("only a family that takes video is asked")

    def details(self, sizes: Sequence[Size]) -> list[Detail]:
        """List the levels of detail at which images of these sizes can be shown, from full resolution to the coarsest.

        By default, each level shrinks the images a little more. A family whose processor would scale them up again
        must return processor options instead.
        """
        levels = [Detail()]
        largest_area = max(height * width for height, width in sizes)
        max_pixels = int(largest_area * _AREA_RATIO)
        while max_pixels >= _SMALLEST_PIXELS:
            levels.append(Detail(max_pixels))
            max_pixels = int(max_pixels * _AREA_RATIO)
        return levels

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Split the pixel values in the processor's output for one prompt into one `EncodedImage` for each image.

        Set `EncodedImage.grid` only if the vision tower encodes several tiles together. Its first axis must count the
        parts that the tower encodes independently, such as frames, since sequence parallelism divides an image there.
        """
        raise NotImplementedError("only a family that takes images is asked")

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        """Split the pixel values in the processor's output for one prompt into one `EncodedImage` for each video.

        `EncodedImage.grid` follows the same rule as in `split_images`.
        """
        raise NotImplementedError("only a family that takes video is asked")

    def grid_positions(self, encoded: Encoded) -> Tensor | None:
        """Return one prompt's multi-axis position ids as [axes, tokens], or `None` if they simply count tokens."""
        return None

    @abstractmethod
    def parts(self, model: Any) -> Parts:
        """Split a transformers model into its vision tower, projector, decoder and LM head, without copying weights."""

    def published_weights(self, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """Convert a state dict to the layout of the published model, or return `None` if transformers does that."""
        return None

    def prepare_kernels(self, device: torch.device, dtype: torch.dtype) -> str:
        """Test the packed path's optional kernels, and return a warning if they are unusable, or else ""."""
        return ""

    def unused_tower_weights(self, tower: nn.Module) -> list[nn.Parameter]:
        """Return the vision tower's weights that are known never to get a gradient."""
        return []
