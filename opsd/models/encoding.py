"""Turns a view into one model's prompt, with that model's own processor and chat template."""

from collections.abc import Sequence

import jinja2
from PIL import Image

from opsd.data.images import load_image
from opsd.data.messages import as_chat
from opsd.errors import UserError, first_line, is_out_of_memory
from opsd.models.families.base import Family
from opsd.types import Message, Prompt, Size, View


def encode(family: Family, view: View) -> Prompt:
    return encode_pictures(family, view.messages, [load_image(source) for source in view.images])


def encode_pictures(family: Family, messages: Sequence[Message], pictures: list[Image.Image]) -> Prompt:
    try:
        # One prompt a call, with its images nested: a flat list would be tiled as separate samples.
        encoded = family.processor(
            text=[_render(family, messages)],
            images=[pictures] if pictures else None,
            add_special_tokens=False,
            return_tensors="pt",
        )
        sizes = [(picture.height, picture.width) for picture in pictures]
        images = family.split_images(encoded, sizes) if pictures else []
        return Prompt(encoded["input_ids"][0], tuple(images), family.config.image_token_id)
    except (ValueError, TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"the processor fails: {first_line(error)}") from None


def prompt_length(family: Family, view: View, sizes: Sequence[Size]) -> int:
    """The length of `encode`'s prompt, from the images' sizes alone."""
    ids = family.processor.tokenizer.encode(_render(family, view.messages), add_special_tokens=False)
    placeholders = sum(ids.count(placeholder) for placeholder in family.placeholder_ids)
    if placeholders != len(sizes):
        names = " or ".join(family.processor.tokenizer.convert_ids_to_tokens(list(family.placeholder_ids)))
        raise UserError(f"the rendered prompt holds {placeholders} {names} marker(s) for {len(sizes)} image(s)")
    return len(ids) - placeholders + sum(family.image_lengths(sizes))


def _render(family: Family, messages: Sequence[Message]) -> str:
    try:
        return family.processor.apply_chat_template(as_chat(messages), add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise UserError(f"the chat template refuses the prompt: {first_line(error)}") from None
