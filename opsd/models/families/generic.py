"""Any other model that transformers loads. All that is known of it comes from its processor and its modules' names."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import nn

from opsd.data import Clip
from opsd.models.families.base import Encoded, Family, ImageOptions, Parts, Weights
from opsd.models.media import media_arguments
from opsd.types import EncodedImage, ImageSlot, Message, Size, Slot, VideoShape, VideoSlot

_PROJECTOR = re.compile("merger|projector|connector")  # some towers end in theirs
_OTHER_MEDIA = re.compile("audio|speech")


class GenericText(Family):
    takes: tuple[str, ...] = ()

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.why_plain = f"opsd has no packed path for this {config.model_type} model"

    def decoder_flops(self, tokens: int) -> int:
        return tokens

    def parts(self, model: Any) -> Parts:
        head = model.get_output_embeddings()
        return Parts(None, None, Weights(_without(model, head).items()), head)


class GenericVision(GenericText):
    takes: tuple[str, ...] = ("image",)

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.takes = ("image", "video") if getattr(processor, "video_processor", None) else ("image",)

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The marker that a template writes need not be the id that the features replace."""
        names = [f"{kind}_token_id" for kind in ("image", "video", "audio")]
        named = (getattr(each, name, None) for name in names for each in (self.config, self.processor))
        return tuple(each for each in dict.fromkeys(named) if each is not None and 0 <= each < len(self.tokenizer))

    @property
    def feature_ids(self) -> tuple[int, ...]:
        return ()

    def count_markers(self, text: str, ids: list[int]) -> int:
        """In the text, since a marker need not be a token."""
        markers = {getattr(self.processor, f"{kind}_token", None) for kind in self.takes}
        return sum(text.count(str(marker)) for marker in markers if marker)

    def write(self, chat: list[dict[str, Any]], **options: Any) -> str:
        """A processor's `apply_chat_template` lets the tokenizer add a BOS that the template leaves out."""
        text, bos = super().write(chat, **options), self.tokenizer.bos_token
        lacks_bos = bos and not text.startswith(bos) and self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
        return bos + text if lacks_bos else text

    def image_lengths(self, sizes: Sequence[Size], options: ImageOptions) -> list[int]:
        """Some processors tile a lone image otherwise than one of several."""
        count = min(len(sizes), 2)
        return [_media_length(self, (size,) * count, ()) // count for size in sizes]

    def video_length(self, shape: VideoShape) -> int:
        return _media_length(self, (), (shape,))

    def split_images(self, encoded: Encoded, sizes: Sequence[Size], options: ImageOptions) -> list[EncodedImage]:
        """Only their sizes. The pixels stay in the prompt's `inputs`."""
        return [EncodedImage(torch.zeros(1), size, tokens=0) for size in sizes]

    def split_videos(self, encoded: Encoded) -> list[EncodedImage]:
        return []

    def parts(self, model: Any) -> Parts:
        """The projector is all that lies between the tower and the decoder."""
        head, encoder, decoder = model.get_output_embeddings(), model.get_encoder("image"), model.get_decoder()
        in_decoder = set(decoder.parameters())
        in_tower = set() if encoder is model else set(encoder.parameters())
        if not in_tower or in_tower & in_decoder:
            # Under a name that transformers does not list. What is not the language model then counts as the tower.
            in_tower = set(model.parameters()) - in_decoder
        named: dict[str, dict[str, nn.Parameter]] = {"tower": {}, "projector": {}, "decoder": {}}
        for name, weight in _without(model, head).items():
            if weight in in_decoder:
                named["decoder"][name] = weight
            elif not _OTHER_MEDIA.search(name):
                named["tower" if weight in in_tower and not _PROJECTOR.search(name) else "projector"][name] = weight
        return Parts(
            Weights(named["tower"].items()),
            Weights(named["projector"].items()),
            Weights(named["decoder"].items()),
            head,
        )


def _without(model: Any, head: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of all other modules, by name. A tied head's is among them."""
    modules = [(prefix, module) for prefix, module in model.named_modules() if module is not head]
    return {name: weight for prefix, module in modules for name, weight in module.named_parameters(prefix, False)}


@lru_cache(maxsize=8192)
def _media_length(family: Family, sizes: tuple[Size, ...], shapes: tuple[VideoShape, ...]) -> int:
    """The ids that the processor writes for blank media, in place of their markers."""
    slots: list[Slot] = [*[ImageSlot()] * len(sizes), *[VideoSlot()] * len(shapes)]
    text = family.write(family.chat([Message("user", (*slots, "?"))]), **family.template_kwargs)
    pictures = [Image.new("RGB", size[::-1]) for size in sizes]
    clips = [Clip([Image.new("RGB", (each.width, each.height))] * each.frames, each.fps) for each in shapes]
    ids = family.process(text, media_arguments(pictures, {}, clips))["input_ids"][0]
    return len(ids) - len(family.tokenizer.encode(text, add_special_tokens=False)) + len(slots)
