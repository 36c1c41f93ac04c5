"""Recognition of the columns that hold a row's images and videos."""

import re
from collections.abc import Sequence
from typing import Any

from opsd.data.chats.turns import Chat
from opsd.data.columns import Columns, parse_cell
from opsd.data.locating import is_embedded
from opsd.data.names import AUDIO_SUFFIXES, COLUMN_NAMES, IMAGE_SUFFIXES, MEDIA_KEYS, VIDEO_SUFFIXES, plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole

# For each field, such as `images` or `teacher_videos`, its items. An item is a name (a path, a URL or base64) or bytes,
# and a video can also be a list of those, one for each frame.
Media = dict[str, list[Any]]


def consume_media(row: Columns) -> Media:
    """Consume a row's image and video columns, and return their items by field. A field with no column is absent."""
    media = {}
    for field, keys in MEDIA_KEYS.items():
        items = _consume_field(row, keys, field)
        if items is not None:
            media[field] = items

    if not media.get("images") and not row.is_disabled("images"):
        numbered_images = _consume_numbered_images(row)
        if numbered_images:
            media["images"] = numbered_images
    return media


def add_inline_media(media: Media, chat: Chat, prefix: str) -> None:
    """Add the images and videos that a chat's messages name to `media`, in place.

    `prefix` is `"teacher_"` for the teacher's chat, and empty for the student's. A `UserError` is raised if a column
    already lists different media for the same field.
    """
    for field, sources in ((f"{prefix}images", chat.images), (f"{prefix}videos", chat.videos)):
        if not sources:
            continue
        items = [_read_item(source, field, may_be_frames="video" in field) for source in sources]
        if media.get(field) and media[field] != items:
            raise UserError(f"the prompt names its own {field}, and `{field}` lists others")
        media[field] = items


def consume_implied_media(row: Columns) -> Media:
    """Find the media of a row that has no usual media column, from its `file_name` or its `image_id`.

    Raises:
        UserError: If another column looks like media, so that the row is not trained on as plain text unnoticed.
    """
    if row.is_disabled("images"):
        return {}
    # The metadata of a Hugging Face image or video folder has `file_name`.
    for field, suffixes in (("images", IMAGE_SUFFIXES), ("videos", VIDEO_SUFFIXES)):
        if _names_a_file(row.remaining.get("file_name"), suffixes):
            file_name = row.consume("file_name", ColumnRole(field))
            return {field: [_read_item(file_name, "file_name", may_be_frames=False)]}

    for key, value in row.remaining.items():
        if _names_a_file(value, IMAGE_SUFFIXES + VIDEO_SUFFIXES) or isinstance(_first_item(value), bytes):
            raise UserError(
                f"`{key}` looks like media, and the row has none; set data.columns to {{images: {key}}}, "
                "or to {images: null} if it is not"
            )

    if row.filled(["image_id"]):
        image_ids = _cell_items(row.consume("image_id", ColumnRole.IMAGE_ID))
        return {"images": [_read_item(image_id, "image_id", may_be_frames=False) for image_id in image_ids]}
    return {}


def reject_audio(row: Columns) -> None:
    """Raise a `UserError` if a row has audio, which opsd cannot use, unless `data.columns` turns audio off."""
    audio_columns = row.filled(COLUMN_NAMES["audio"])
    audio_columns += [key for key, value in row.remaining.items() if _names_a_file(value, AUDIO_SUFFIXES)]
    if audio_columns and not row.is_disabled("audio"):
        raise UserError(
            f"`{audio_columns[0]}` holds audio, which opsd cannot show a model; to train without it, "
            "set data.columns to {audio: null}"
        )


def _consume_field(row: Columns, keys: Sequence[str], field: str) -> list[Any] | None:
    """Consume the columns `keys`, which are synonyms for one media field, and return its items, or `None` if absent.

    If the row has several of them, one with embedded media is preferred, since the others are often just their file
    names. Otherwise they must agree. A video column that lists several image files is one video of those frames.
    """
    items_by_key = {key: _cell_items(row.consume(key, ColumnRole(field))) for key in keys if key in row}
    if not items_by_key:
        return None

    embedded_keys = [key for key, items in items_by_key.items() if any(_may_be_embedded(item) for item in items)]
    if len(items_by_key) > 1 and not embedded_keys:
        distinct_values = {repr(items) for items in items_by_key.values()}
        if len(distinct_values) > 1:
            first, second, *_ = items_by_key
            raise UserError(f"give `{first}` or `{second}`, not both; or name one in data.columns")
    key = embedded_keys[0] if embedded_keys else next(iter(items_by_key))

    is_video = "video" in key
    items = [_read_item(item, key, may_be_frames=is_video) for item in items_by_key[key]]
    are_image_files = all(isinstance(item, str) and item.lower().endswith(IMAGE_SUFFIXES) for item in items)
    if is_video and len(items) > 1 and are_image_files:
        return [items]
    return items


def _consume_numbered_images(row: Columns) -> list[Any]:
    """Consume the columns `image_1`, `image_2` and so on, as in MMMU, and return their images in numerical order."""
    numbered_keys = []
    for key in row.filled(row.remaining):
        if match := re.fullmatch(r"image_?([0-9]{1,2})", plain_name(key)):
            numbered_keys.append((int(match[1]), key))

    images = []
    for _, key in sorted(numbered_keys):
        cell = row.consume(key, ColumnRole.NUMBERED_IMAGES)
        images.append(_read_item(cell, key, may_be_frames=False))
    return images


def _cell_items(cell: Any) -> list[Any]:
    """Return a media cell as a list of items. An empty string has none, and an integer id becomes a string."""
    value = parse_cell(cell)
    if isinstance(value, list):
        return value
    if value == "":
        return []
    if type(value) is int:
        return [str(value)]
    return [value]


def _may_be_embedded(item: Any) -> bool:
    """Return whether a media item is bytes, base64 text, or a mapping such as `datasets` uses for an image."""
    return isinstance(item, dict | bytes) or (isinstance(item, str) and is_embedded(item))


def _read_item(item: Any, key: str, may_be_frames: bool) -> Any:
    """Return one image or video as a name or bytes, unwrapping a mapping such as `{"bytes": ..., "path": ...}`.

    With `may_be_frames`, it can also be a list of a video's frames. Anything else raises a `UserError` that names
    `key`.
    """
    if may_be_frames and isinstance(item, list) and item:
        return [_read_item(frame, key, may_be_frames=False) for frame in item]
    if isinstance(item, dict):
        values = [item.get(name) for name in ("bytes", "path", "image", "video", "url")]
        source = next((value for value in values if value), None)
        return _read_item(source, key, may_be_frames)
    if not isinstance(item, str | bytes) or not item.strip():
        raise UserError(f"`{key}` should be a file path or a list of them")
    return item.strip() if isinstance(item, str) else item


def _first_item(value: Any) -> Any:
    """Return a cell's first item, or the cell itself if it is no list. A mapping gives its `bytes` or its `path`."""
    item = value[0] if isinstance(value, list) and value else value
    if isinstance(item, dict):
        return item.get("bytes") or item.get("path")
    return item


def _names_a_file(value: Any, suffixes: tuple[str, ...]) -> bool:
    """Return whether a cell's first item is text that ends in one of `suffixes`, in any letter case."""
    item = _first_item(value)
    # No suffix is longer than five characters, and the text may be very long.
    return isinstance(item, str) and item[-5:].lower().endswith(suffixes)
