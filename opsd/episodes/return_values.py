"""The validation of what tools and environments return, and its conversion to observations and rewards.

A content part is a dict in transformers' chat format, such as `{"type": "text", "text": ...}`.
"""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from opsd.data import as_png, load_image
from opsd.errors import UserError
from opsd.types import ImageSlot, ImageSource, Message, Observation, Slot


def parse_tool_result(value: Any) -> Observation:
    """Convert any value that a tool returned to a tool message.

    As in TRL, a value that is neither an image nor a list of content parts becomes its `str`.
    """
    return _to_observation("tool", value)


def parse_opening(value: Any) -> Observation | None:
    """Convert what an environment's `reset` returned to a user message, or to None if it is None or empty."""
    if isinstance(value, str | list) and not value:
        return None
    return parse_user_turn(value)


def parse_user_turn(value: Any) -> Observation | None:
    """Convert what an environment's `reset` or `step` returned to a user message. None stays None.

    Raises a `UserError` unless it is text, an image or a list. A list of chat messages is rejected too.
    """
    if value is None:
        return None
    is_chat = isinstance(value, list) and any(isinstance(item, Mapping) and "role" in item for item in value)
    if is_chat or not (isinstance(value, str | list) or _is_image(value)):
        # A tuple is probably Gym's (observation, reward, ...).
        advice = " Return the observation alone, and the reward from get_reward." if isinstance(value, tuple) else ""
        raise UserError(f"it should be text, an image, a list of content parts or None.{advice}")
    return _to_observation("user", value)


def parse_reward(value: Any) -> float | None:
    """Convert what an environment's `get_reward` returned to a float. As in TRL, None means that no reward applies.

    Raises a `UserError` for anything else that is not a finite number, including a numeric string.
    """
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise UserError("it should be a finite number, or None.")
    return number


def _to_observation(role: str, value: Any) -> Observation:
    """Wrap a value's texts and images as one message from `role`. Any other value becomes its `str`."""
    items = _content_parts(value)
    if not items:
        items = [str(value)]

    parts: list[str | Slot] = []
    images = []
    for item in items:
        if _is_image(item):
            parts.append(ImageSlot())
            images.append(_snapshot_image(item))
        else:
            text = item if isinstance(item, str) else item["text"]
            parts.append(_replace_lone_surrogates(text))
    return Observation((Message(role, tuple(parts)),), tuple(images))


def _content_parts(value: Any) -> list[Any]:
    """Return the texts and images that a value consists of, or an empty list if it is other data, such as query rows.

    In a list or tuple that has an image, every item that is neither an image nor a text part becomes its `str`.
    """
    if _is_image(value):
        return [value]
    if not isinstance(value, list | tuple):
        return []
    if any(_is_image(item) for item in value):
        parts = []
        for item in value:
            is_content_part = _is_image(item) or _is_text_part(item)
            parts.append(item if is_content_part else str(item))
        return parts
    if isinstance(value, list) and all(_is_text_part(item) for item in value):
        return value
    return []


def _is_text_part(item: Any) -> bool:
    """Return whether an item is a content part of the form `{"type": "text", "text": "..."}`."""
    return isinstance(item, Mapping) and item.get("type") == "text" and isinstance(item.get("text"), str)


def _is_image(item: Any) -> bool:
    """Return whether an item is a PIL image, or a content part of the type "image" with an image or just a path."""
    if isinstance(item, Mapping):
        return item.get("type") == "image" and ("image" in item or item.keys() == {"type", "path"})
    return isinstance(item, Image.Image)


def _snapshot_image(item: Any) -> ImageSource:
    """Copy a returned image to PNG bytes, since a later call may draw on it or overwrite its file.

    `item` is a PIL image, or a content part with a PIL image, a path or a file's bytes. Anything else, or an image
    without pixels, raises a `UserError`.
    """
    image = item.get("image", item.get("path")) if isinstance(item, Mapping) else item
    if isinstance(image, str | PathLike):
        image = load_image(ImageSource(Path(image)))
    elif isinstance(image, bytes):
        image = load_image(ImageSource(image))
    if not isinstance(image, Image.Image):
        raise UserError(f"an image should be a PIL image, a path or a file's bytes, and is a {type(image).__name__}")
    if not image.width or not image.height:
        raise UserError("an image has no pixels")
    return ImageSource(as_png(image))


def _replace_lone_surrogates(text: str) -> str:
    """Replace lone surrogates, which come from undecodable output and file names, since tokenizers reject them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
