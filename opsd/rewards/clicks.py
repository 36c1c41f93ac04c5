"""Where a reply clicks, and where it should."""

import re
from collections.abc import Iterator
from typing import Any

from opsd.config import RewardSettings
from opsd.data import load_image
from opsd.errors import UserError
from opsd.rewards.missing_answer import MissingAnswer
from opsd.rewards.numerals import respell
from opsd.types import Box, Example, Size

_NUMBER = r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)"
_LONE_NUMBER = re.compile(rf"(?<![A-Za-z\d_.]){_NUMBER}")
_VALUE = rf"""["']?{_NUMBER}(?:\ ?px)?["']?"""
_MORE = rf"(?:(?:\s*+,\s*+|\ ++){_VALUE})"
_PAIR = rf"[(\[]\s*+{_VALUE}\s*+,\s*+{_VALUE}\s*+[)\]]"
# What a reply calls the element can hold numbers of its own.
_LABEL = re.compile(
    r"""<ref>[^<]*+</ref> | <\|object_ref_start\|>[^<]*+<\|object_ref_end\|> | (?<=")>[^<]{0,400}+</points?>
      | \b(?:label|alt|text|text_content|description)"?\s?[:=]\s?"[^"]*+" """,
    re.VERBOSE,
)
_ACTION = re.compile(r"<tool_call>|<answer>|\bAction:")
_GROUP = re.compile(
    rf"""{_PAIR}(?:\s*+,?\s*+{_PAIR})*+ | [(\[]\s*+{_VALUE}{_MORE}++\s*+[)\]]
       | <(?:point|b?box|\|box_start\||\|point_start\|)>\s*+{_VALUE}{_MORE}++""",
    re.VERBOSE,
)
_NAMED = re.compile(
    rf"""\b(?:([xy])_?(?:\d|min|max)?|(left|right)|top|bottom)["']?\s?[:=]\s?["']?({_NUMBER})""", re.IGNORECASE
)
_UNBRACKETED = re.compile(rf"(?<![\w.]){_NUMBER}(?:\s*+,\s*+{_NUMBER})++|\A\s*+{_NUMBER}(?:\s++{_NUMBER})++\s*+\Z")


def point_in(text: str) -> tuple[float, float] | None:
    """The reply's one point, or else the centre of its one box. A reply with several has not chosen."""
    groups = _coordinates(text)
    points, boxes = ({group for group in groups if len(group) == count} for count in (2, 4))
    chosen: set[tuple[float, ...]] = points or boxes
    if len(chosen) != 1 or any(len(group) > 4 for group in groups):
        return None
    left, top, right, bottom = (chosen.pop() * 2)[:4]
    return ((left + right) / 2, (top + bottom) / 2) if left <= right and top <= bottom else None


def is_inside(point: tuple[float, float] | None, box: Box) -> bool:
    return point is not None and box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def target_of(example: Example, settings: RewardSettings, resized: Size | None, needs_image: bool) -> Box:
    """The box to click in, in the coordinates that replies use."""
    box = example.fields.get("bbox")
    if box is None:
        for answer in (*example.answers, ", ".join(example.answers)):
            for edges in (*_coordinates(answer), _numbers(answer)):
                if len(edges) == 4:
                    return edges[0], edges[1], edges[2], edges[3]
        error = UserError if example.answers else MissingAnswer
        raise error("the row needs a `bbox`, or an `answer` that is a box, to score a click")
    given, wanted = settings.bbox_scale, settings.click_scale
    has_size = example.student.images or "image_size" in example.fields
    if given is None and not has_size and not needs_image and isinstance(wanted, float):
        given = wanted
        _require_box(box, given, "reward.click_scale, as there is no image", in_fractions=wanted == 1)
    else:
        _require_box(box, given, "reward.bbox_scale", in_fractions=given is not None)
    if given is None and wanted == "pixels":
        return box[0], box[1], box[2], box[3]
    width, height = (given, given) if given else _image_size(example)
    if wanted == "resized":
        if resized is None:
            raise UserError("the row needs an image, to compare `bbox` with the pixels of the resized one")
        down, across = map(float, resized)
    else:
        across, down = (wanted, wanted) if isinstance(wanted, float) else _image_size(example)
    return box[0] * across / width, box[1] * down / height, box[2] * across / width, box[3] * down / height


def _require_box(box: Any, scale: float | None, bound: str, in_fractions: bool) -> None:
    if not isinstance(box, list) or len(box) != 4 or not all(type(edge) in (int, float) for edge in box):
        raise UserError(f"`bbox` should be [left, top, right, bottom]; got {box!r:.80}")
    if max(box) <= 1 and not in_fractions:
        raise UserError(f"`bbox` {box} looks like fractions of the image; set reward.bbox_scale to 1")
    if box[0] >= box[2] or box[1] >= box[3] or max(box) > (scale or max(box)):
        raise UserError(f"`bbox` {box} should be [left, top, right, bottom] within {bound} ({scale})")


def _image_size(example: Example) -> tuple[float, float]:
    """Width and height."""
    if example.student.images:
        return load_image(example.student.images[0]).size
    match example.fields.get("image_size"):
        case [int(width) | float(width), int(height) | float(height)] if min(width, height) > 0:
            return width, height
    raise UserError("the row needs an image, to compare pixels with scaled coordinates")


def _coordinates(text: str) -> list[tuple[float, ...]]:
    """Each run of numbers that is written as a place. An agent's action outranks the thought before it."""
    text = _LABEL.sub(" ", respell(text))
    action = _ACTION.search(text)
    for part in (text[action.start() :], text) if action else (text,):
        groups = [*map(_numbers, _GROUP.findall(part)), *_named(part)] or [*map(_numbers, _UNBRACKETED.findall(part))]
        if groups:
            return groups
    return []


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, _LONE_NUMBER.findall(text)))


def _named(text: str) -> Iterator[tuple[float, ...]]:
    """Of `x=1, y=2`, `"x1": 1, "y1": 2, ...` or `<points x1="1" y1="2">`."""
    across, down, corners = list[float](), list[float](), False
    for found in _NAMED.finditer(text):
        (across if found[1] in ("x", "X") or found[2] else down).append(float(found[3]))
        corners |= bool(re.match(r"right|x_?(?:2|max)", found[0], re.IGNORECASE))
    points = list(zip(across, down, strict=False))
    if corners and "<points" not in text:
        yield sum(points, ())
    else:
        yield from points
