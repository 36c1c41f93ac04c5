"""Reads what tools and environments return."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from opsd.data import as_png, load_image
from opsd.errors import UserError
from opsd.types import ImageSlot, ImageSource, Message, Observation, Slot


def tool_result(value: Any) -> Observation:
    """Read any value as a tool's turn. As in TRL, all but content parts are read as their `str`."""
    return _observation("tool", value)


def user_turn(value: Any) -> Observation | None:
    """Read what `reset` or `step` has returned."""
    if value is None:
        return None
    is_chat = isinstance(value, list) and any(isinstance(item, Mapping) and "role" in item for item in value)
    if is_chat or not (isinstance(value, str | list) or _is_image(value)):
        advice = " Return the observation alone, and the reward from get_reward." if isinstance(value, tuple) else ""
        raise UserError(f"it should be text, an image, a list of content parts or None.{advice}")
    return _observation("user", value)


def reward(value: Any) -> float | None:
    """Read what `get_reward` has returned. As in TRL, None says that no reward applies."""
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise UserError("it should be a finite number, or None.")
    return number


def _observation(role: str, value: Any) -> Observation:
    parts: list[str | Slot] = []
    images = []
    for item in _content_parts(value) or [str(value)]:
        if _is_image(item):
            parts.append(ImageSlot())
            images.append(_snapshot(item))
        else:
            parts.append(_encodable(item if isinstance(item, str) else item["text"]))
    return Observation((Message(role, tuple(parts)),), tuple(images))


def _content_parts(value: Any) -> list[Any]:
    """Return a value's texts and images, or nothing if it is other data, such as the rows that a query found."""
    if _is_image(value):
        return [value]
    if not isinstance(value, list | tuple):
        return []
    if any(map(_is_image, value)):
        return [item if _is_image(item) or _is_text_part(item) else str(item) for item in value]
    return value if isinstance(value, list) and all(map(_is_text_part, value)) else []


def _is_text_part(item: Any) -> bool:
    return isinstance(item, Mapping) and item.get("type") == "text" and isinstance(item.get("text"), str)


def _is_image(item: Any) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") == "image" and ("image" in item or item.keys() == {"type", "path"})
    return isinstance(item, Image.Image)


def _snapshot(item: Any) -> ImageSource:
    """Copy an image as it is now, since the next call may draw on it or write its file again."""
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


def _encodable(text: str) -> str:
    """Replace lone surrogates, which undecodable output and file names leave in a text, and tokenizers refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
