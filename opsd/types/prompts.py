"""A model's tokenized input: an encoded prompt, and the transcript that follows it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from opsd.plugins import STUDENT
from opsd.types.alignments import Alignment
from opsd.types.examples import Example, Size, View

if TYPE_CHECKING:  # reading data needs no torch, which takes seconds to import
    from numpy import ndarray
    from torch import Tensor

Completion = tuple[int, ...]  # the ids that follow a prompt, including the stop token if one was sampled
Rows = TypeVar("Rows", bound=Any)  # a tensor or a `TopK`, with one row for each id

# Matches the names of the processor outputs that have one entry for each token.
PER_TOKEN_OUTPUTS = re.compile("(cross_)?attention_mask|.*token_type_ids")


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image or a video, preprocessed into the input of a vision tower.

    Attributes:
        tiles: [tiles, ...], the tower's input. The tower's output has one entry for each tile. A video's frames are
            its tiles.
        size: The image's size before tiling.
        tokens: How many features the model makes of the image, which is also its number of placeholder tokens.
        grid: The arrangement of the tiles, frames first, for a tower that processes several tiles together.
        is_video: Whether this is a video.
    """

    tiles: Tensor
    size: Size
    tokens: int
    grid: tuple[int, ...] = ()
    is_video: bool = False

    @cached_property
    def digest(self) -> bytes:
        """A cache key that is equal for equal tower inputs, whichever file or processor they came from."""
        pixel_bytes = self.tiles.contiguous().numpy().data
        return hashlib.sha256(pixel_bytes).digest() + repr(self.grid).encode()

    def cut(self, count: int) -> list[EncodedImage]:
        """Split the tiles into `count` parts that a vision tower can process separately. Some may be empty."""
        # With a grid, the tiles of one frame must stay together.
        unit_count = self.grid[0] if self.grid else len(self.tiles)
        units = self.tiles.unflatten(0, (unit_count, -1))  # [units, tiles in a unit, ...]
        parts = []
        for part_units in units.tensor_split(count):
            grid = (len(part_units), *self.grid[1:]) if self.grid else ()
            parts.append(replace(self, tiles=part_units.flatten(0, 1), grid=grid))
        return parts


class ImagePrefix(NamedTuple):
    """The length and hash of a prompt up to the end of its last image.

    Different questions about one image have equal prefixes, and so can share that part of the KV cache.
    """

    length: int
    digest: bytes


@dataclass(frozen=True, eq=False)
class Prompt:
    """A tokenized prompt without padding, and the images that fill its placeholder tokens.

    Attributes:
        ids: [tokens], on the CPU.
        images: The encoded images, followed by the videos.
        placeholder_ids: The token ids that stand for media features, with the one for images first.
        grid_positions: [axes, tokens], the position ids of a model whose positions have several axes.
        inputs: The processor's other outputs, for a model that runs through transformers' forward (the plain path).
        origin: The file and line of the prompt's row, for error messages.
        view: The view that was encoded, for a server that runs the processor itself.
        text: The chat template's output, with one marker for each image.
    """

    ids: Tensor
    images: tuple[EncodedImage, ...]
    placeholder_ids: tuple[int, ...]
    grid_positions: Tensor | None = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    origin: str = "a prompt"
    view: View | None = None
    text: str = ""

    def __post_init__(self) -> None:
        """Raise a `ValueError` unless the prompt has one placeholder token for each image feature."""
        features = sum(image.tokens for image in self.images)
        if len(self.image_positions) != features:
            raise ValueError(f"the prompt has {len(self.image_positions)} image placeholders for {features} features")

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, completion: Sequence[int] | Transcript) -> Prompt:
        """Return a longer prompt: this one, then a whole or partial completion with any images in its observations."""
        import torch

        transcript = Transcript.of(completion)
        images = list(self.images)
        for _, observation in transcript.image_observations:
            images.extend(observation.images)
        images.sort(key=lambda image: image.is_video)  # videos go last

        grid_positions = self.grid_positions
        if grid_positions is not None:
            grid_positions = torch.cat([grid_positions, transcript.positions_after(self)], dim=1)
        return replace(
            self,
            ids=torch.cat([self.ids, self.ids.new_tensor(transcript.ids)]),
            images=tuple(images),
            grid_positions=grid_positions,
            inputs=join_processor_outputs(self, transcript),
        )

    @cached_property
    def id_array(self) -> ndarray:
        """[tokens], the ids as a NumPy array that shares their memory."""
        return self.ids.numpy()

    @cached_property
    def image_positions(self) -> Tensor:
        """[features], the index in `ids` of each placeholder token.

        Images' placeholders come before videos', as in `images`, whatever their order in the text.
        """
        placeholder_ids = self.ids.new_tensor(self.placeholder_ids)
        is_placeholder = self.ids == placeholder_ids[:, None]  # [kinds of placeholder, tokens]
        return is_placeholder.nonzero()[:, 1]

    @cached_property
    def next_position(self) -> int:
        """The position id of the first token after the prompt."""
        if self.grid_positions is None:
            return len(self)
        return int(self.grid_positions.max()) + 1

    @cached_property
    def image_prefix(self) -> ImagePrefix:
        """The length and hash of the prompt up to the end of its last image. The length is 0 without images."""
        length = int(self.image_positions.max()) + 1 if len(self.image_positions) else 0
        ids_and_positions = [self.ids[:length].tolist()]
        if self.grid_positions is not None:
            ids_and_positions.append(self.grid_positions[..., :length].tolist())
        image_keys = [(image.digest, image.size, image.is_video) for image in self.images]
        description = repr((ids_and_positions, image_keys))
        return ImagePrefix(length, hashlib.sha256(description.encode()).digest())


@dataclass(frozen=True, eq=False)
class Transcript:
    """One model's input after its prompt: the sampled tokens, and any observations as that model encodes them.

    Attributes:
        ids: The token ids, in this model's vocabulary.
        loss_mask: For each id, True if it was sampled and False if it belongs to an observation.
        image_observations: The observations that contain images, each with the index in `ids` at which it starts.
            Text-only observations need nothing beyond their ids.
        alignment: Set for a teacher whose sampled tokens do not match the student's one to one.
    """

    ids: Completion
    loss_mask: tuple[bool, ...]
    image_observations: tuple[tuple[int, Prompt], ...] = ()
    alignment: Alignment | None = None

    @classmethod
    def of(cls, completion: Sequence[int] | Transcript) -> Transcript:
        """Wrap plain ids in a transcript in which every id was sampled. A transcript is returned unchanged."""
        if isinstance(completion, Transcript):
            return completion
        return cls(tuple(completion), (True,) * len(completion))

    def __len__(self) -> int:
        return len(self.ids)

    def with_turn(self, ids: Completion) -> Transcript:
        """Return a transcript that continues with a sampled turn, whose ids carry loss."""
        return Transcript(self.ids + ids, self.loss_mask + (True,) * len(ids), self.image_observations)

    def with_observation(self, observation: Prompt) -> Transcript:
        """Return a transcript that continues with an encoded observation, whose ids carry no loss."""
        image_observations = self.image_observations
        if observation.images:
            start = len(self.ids)
            image_observations = (*image_observations, (start, observation))
        ids = self.ids + tuple(observation.ids.tolist())
        loss_mask = self.loss_mask + (False,) * len(observation)
        return Transcript(ids, loss_mask, image_observations)

    @property
    def loss_positions(self) -> list[int]:
        """The index in `ids` of each id that was sampled."""
        return list(compress(range(len(self.ids)), self.loss_mask))

    def at_loss_ids(self, rows: Rows) -> Rows:
        """Select the rows of the sampled ids from a [ids, ...] tensor or `TopK`, dropping those of observations."""
        if all(self.loss_mask):
            return rows  # indexing by a list would make the host wait for the GPU
        return rows[self.loss_positions]

    def positions_after(self, prompt: Prompt) -> Tensor:
        """Return the position ids of the transcript's tokens when they follow `prompt`.

        The result is [ids], or [axes, ids] for a model whose positions have several axes.
        """
        import torch

        positions = prompt.next_position + torch.arange(len(self.ids))
        if prompt.grid_positions is None:
            return positions
        positions = positions.repeat(len(prompt.grid_positions), 1)
        for start, observation in self.image_observations:
            assert observation.grid_positions is not None
            end = start + len(observation)
            positions[:, start:end] = positions[0, start] + observation.grid_positions
            # An image takes fewer positions than it has tokens.
            positions[:, end:] -= len(observation) - observation.next_position
        return positions


def join_processor_outputs(prompt: Prompt, transcript: Transcript) -> dict[str, Tensor]:
    """Merge the `Prompt.inputs` of a prompt and of its transcript's observations into those of one sequence.

    Outputs with an entry for each token, such as the attention mask, are extended to the whole sequence. Media
    outputs are padded with zeros and concatenated in order, as a processor does for a batch.
    """
    import torch

    # Each piece comes with the index of its first token in the whole sequence.
    pieces = [(0, prompt)]
    for start, observation in transcript.image_observations:
        pieces.append((len(prompt) + start, observation))
    outputs_by_name: dict[str, list[tuple[int, Tensor]]] = {}
    for start, piece in pieces:
        for name, tensor in piece.inputs.items():
            outputs_by_name.setdefault(name, []).append((start, tensor))

    total_length = len(prompt) + len(transcript)
    joined_outputs = {}
    for name, outputs in outputs_by_name.items():
        tensors = [tensor for _, tensor in outputs]
        if PER_TOKEN_OUTPUTS.fullmatch(name):
            # Prompts and observations end in text, so the last token's value is the right one for all other text.
            token_values = tensors[0][:, [-1] * total_length]  # [1, total length, ...]
            for start, tensor in outputs:
                token_values[:, start : start + tensor.shape[1]] = tensor
            joined_outputs[name] = token_values
        elif len(tensors) == 1:
            joined_outputs[name] = tensors[0]
        else:
            joined_outputs[name] = torch.cat([_pad_to_largest(tensor, tensors) for tensor in tensors])
    return joined_outputs


def _pad_to_largest(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Pad every axis of `tensor` but the first with zeros, up to the largest size of that axis among `others`."""
    sizes = []
    for axis in range(1, tensor.ndim):
        sizes.append(max(other.shape[axis] for other in others))
    padded = tensor.new_zeros(len(tensor), *sizes)
    original_region = tuple(slice(size) for size in tensor.shape)
    padded[original_region] = tensor
    return padded


@dataclass(frozen=True)
class EncodedExample:
    """An example, with the tokenized prompt of each model that is shown it."""

    example: Example
    prompts: Mapping[str, Prompt]  # by role

    @property
    def student(self) -> Prompt:
        """The student's prompt."""
        return self.prompts[STUDENT]

    @property
    def prompt_tokens(self) -> int:
        """The length of the longest prompt, since every model's input must fit the token budget."""
        return max(len(prompt) for prompt in self.prompts.values())
