"""Fallback families for any other model that transformers loads, which run on the plain path.

All that they know about a model comes from its processor and from the names of its modules.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import nn

from opsd.data import Clip
from opsd.models.families.base import Encoded, Family, ImageOptions, NamedWeights, Parts
from opsd.models.media import media_arguments
from opsd.types import EncodedImage, ImageSlot, Message, Size, Slot, VideoShape, VideoSlot

_PROJECTOR_NAME = re.compile("merger|projector|connector")  # some vision towers contain their projector
_AUDIO_NAME = re.compile("audio|speech")


class GenericText(Family):
    """The family of a causal language model for which opsd has no specific code."""

    modalities: tuple[str, ...] = ()

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.why_plain = f"opsd has no packed path for this {config.model_type} model"

    def decoder_flops(self, tokens: int) -> int:
        """Return `tokens` as the relative cost of a forward pass, since the architecture is unknown."""
        return tokens

    def parts(self, model: Any) -> Parts:
        """Return the LM head, and all other weights as the decoder."""
        head = model.get_output_embeddings()
        decoder = NamedWeights(_weights_outside_head(model, head).items())
        return Parts(tower=None, projector=None, decoder=decoder, head=head)


class GenericVision(GenericText):
    """The family of an image-text-to-text model for which opsd has no specific code."""

    modalities: tuple[str, ...] = ("image",)

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.modalities = ("image", "video") if getattr(processor, "video_processor", None) else ("image",)

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The distinct ids of the image, video and audio tokens that the config or the processor names.

        Both are consulted, since the marker that a template writes need not be the token that features replace.
        """
        ids = []
        for kind in ("image", "video", "audio"):
            for source in (self.config, self.processor):
                token_id = getattr(source, f"{kind}_token_id", None)
                if token_id is not None and token_id not in ids and 0 <= token_id < len(self.tokenizer):
                    ids.append(token_id)
        return tuple(ids)

    @property
    def feature_ids(self) -> tuple[int, ...]:
        """No ids, since transformers' own forward inserts the image features."""
        return ()

    def count_markers(self, text: str, ids: list[int]) -> int:
        """Count the image and video markers in a rendered `text`, and not its ids: a marker need not be a token."""
        markers = {getattr(self.processor, f"{kind}_token", None) for kind in self.modalities}
        return sum(text.count(str(marker)) for marker in markers if marker)

    def apply_chat_template(self, turns: list[dict[str, Any]], **options: Any) -> str:
        """Render `turns` as text, and prepend the BOS if the template leaves it for the tokenizer to add.

        A processor's own `apply_chat_template` lets the tokenizer add it, but opsd tokenizes without special tokens.
        """
        text = super().apply_chat_template(turns, **options)
        bos = self.tokenizer.bos_token
        if not bos or text.startswith(bos):
            return text
        tokenizer_adds_bos = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
        return bos + text if tokenizer_adds_bos else text

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Measure how many tokens each image expands to, by running the processor on blank images of the same size."""
        # Some processors tile a lone image differently than one of several, so one of several is measured as a pair.
        copies = min(len(sizes), 2)
        return [_measure_media_tokens(self, (size,) * copies, ()) // copies for size in sizes]

    def video_length(self, shape: VideoShape) -> int:
        """Measure how many tokens a video expands to, by running the processor on a blank video of the same shape."""
        return _measure_media_tokens(self, (), (shape,))

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Return a stub for each image that records only its size. The pixel values stay in the prompt's `inputs`."""
        return [EncodedImage(torch.zeros(1), size, tokens=0) for size in sizes]

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        """Return no entries, since the videos' pixel values stay in the prompt's `inputs`."""
        return []

    def parts(self, model: Any) -> Parts:
        """Sort a model's weights into vision tower, projector and decoder, by transformers' accessors and by name.

        The projector gets whatever belongs to neither of the others. The weights of an audio tower are left out.
        """
        head = model.get_output_embeddings()
        encoder = model.get_encoder("image")
        decoder_weights = set(model.get_decoder().parameters())
        tower_weights = set() if encoder is model else set(encoder.parameters())
        if not tower_weights or tower_weights & decoder_weights:
            # transformers does not know the tower's attribute name, so everything outside the decoder counts as it.
            tower_weights = set(model.parameters()) - decoder_weights

        tower = []
        projector = []
        decoder = []
        for name, weight in _weights_outside_head(model, head).items():
            if weight in decoder_weights:
                decoder.append((name, weight))
            elif _AUDIO_NAME.search(name):
                continue
            elif weight in tower_weights and not _PROJECTOR_NAME.search(name):
                tower.append((name, weight))
            else:
                projector.append((name, weight))
        return Parts(NamedWeights(tower), NamedWeights(projector), NamedWeights(decoder), head)


def _weights_outside_head(model: Any, head: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights of all modules except the LM head, by name. That includes embeddings that are tied to it."""
    weights = {}
    for prefix, module in model.named_modules():
        if module is not head:
            weights.update(module.named_parameters(prefix, recurse=False))
    return weights


@lru_cache(maxsize=8192)
def _measure_media_tokens(family: Family, sizes: tuple[Size, ...], shapes: tuple[VideoShape, ...]) -> int:
    """Run the processor on blank images of `sizes` and videos of `shapes`, and count the tokens that they expand to."""
    slots: list[Slot] = [ImageSlot() for _ in sizes]
    slots += [VideoSlot() for _ in shapes]
    turns = family.to_turns([Message("user", (*slots, "?"))])
    text = family.apply_chat_template(turns, **family.template_kwargs)

    pictures = [Image.new("RGB", (width, height)) for height, width in sizes]
    clips = []
    for shape in shapes:
        frame = Image.new("RGB", (shape.width, shape.height))
        clips.append(Clip([frame] * shape.frames, shape.fps))

    expanded_ids = family.process(text, media_arguments(pictures, {}, clips))["input_ids"][0]
    unexpanded_ids = family.tokenizer.encode(text, add_special_tokens=False)
    return len(expanded_ids) - len(unexpanded_ids) + len(slots)  # each marker counts as one token of its medium
