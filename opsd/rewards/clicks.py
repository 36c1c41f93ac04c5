"""The `click` check, which finds the point that a reply clicks on and the box that it should fall in."""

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
# A number that is not part of a name, so not the 1 of `x1`.
_LONE_NUMBER = re.compile(rf"(?<![A-Za-z\d_.]){_NUMBER}")
# One coordinate, such as `12`, `"12"` or `12px`. `_MORE` is a further one, and `_PAIR` is two in brackets.
_VALUE = rf"""["']?{_NUMBER}(?:\ ?px)?["']?"""
_MORE = rf"(?:(?:\s*+,\s*+|\ ++){_VALUE})"
_PAIR = rf"[(\[]\s*+{_VALUE}\s*+,\s*+{_VALUE}\s*+[)\]]"
# The name that a reply gives the element, such as `<ref>Page 2</ref>` or `"label": "Page 2"`. It is removed first,
# since its numbers are not coordinates.
_LABEL = re.compile(
    r"""<ref>[^<]*+</ref> | <\|object_ref_start\|>[^<]*+<\|object_ref_end\|> | (?<=")>[^<]{0,400}+</points?>
      | \b(?:label|alt|text|text_content|description)"?\s?[:=]\s?"[^"]*+" """,
    re.VERBOSE,
)
_ACTION = re.compile(r"<tool_call>|<answer>|\bAction:")
# Coordinates in brackets or after a tag: `(1, 2)`, `(1, 2), (3, 4)`, `[1, 2, 3, 4]` or `<point>1 2`.
_GROUP = re.compile(
    rf"""{_PAIR}(?:\s*+,?\s*+{_PAIR})*+ | [(\[]\s*+{_VALUE}{_MORE}++\s*+[)\]]
       | <(?:point|b?box|\|box_start\||\|point_start\|)>\s*+{_VALUE}{_MORE}++""",
    re.VERBOSE,
)
# A named coordinate, such as `x=1`, `"y_max": 2` or `left: 3`. The groups are `x` or `y`, `left` or `right`, and the
# number.
_NAMED = re.compile(
    rf"""\b(?:([xy])_?(?:\d|min|max)?|(left|right)|top|bottom)["']?\s?[:=]\s?["']?({_NUMBER})""", re.IGNORECASE
)
# Numbers with commas between them, such as `10, 20`, or a whole text such as `10 20`.
_UNBRACKETED = re.compile(rf"(?<![\w.]){_NUMBER}(?:\s*+,\s*+{_NUMBER})++|\A\s*+{_NUMBER}(?:\s++{_NUMBER})++\s*+\Z")


def find_click(text: str) -> tuple[float, float] | None:
    """Return the (x, y) that a reply clicks on: its one point, or else the centre of its one box.

    Return None if the reply has no coordinates, has several different ones, or has a box that is inside out.
    """
    groups = _coordinate_groups(text)
    points = {group for group in groups if len(group) == 2}
    boxes = {group for group in groups if len(group) == 4}
    candidates = points or boxes
    if len(candidates) != 1 or any(len(group) > 4 for group in groups):
        return None

    edges = candidates.pop()
    if len(edges) == 2:
        edges = (*edges, *edges)  # a point is a box of no size
    left, top, right, bottom = edges
    if left <= right and top <= bottom:
        return (left + right) / 2, (top + bottom) / 2
    return None


def is_inside(point: tuple[float, float] | None, box: Box) -> bool:
    """Return whether an (x, y) point lies in a box or on its edge. A missing point does not."""
    if point is None:
        return False
    x, y = point
    left, top, right, bottom = box
    return left <= x <= right and top <= y <= bottom


def target_box(example: Example, settings: RewardSettings, resized: Size | None, needs_image: bool) -> Box:
    """Return the box that a correct click falls in, as (left, top, right, bottom) in the coordinates of replies.

    A `bbox` column is converted from `reward.bbox_scale` to `reward.click_scale`. A box in the gold answer is used as
    it is.

    Args:
        example: The row.
        settings: The `reward` section of the config.
        resized: The height and width of the image as the model sees it, or None if there is no image.
        needs_image: If false, a `bbox` with no image and no scale of its own is taken to be on the replies' scale.

    Raises:
        UserError: If the row has no valid box, or lacks the image that the conversion needs.
    """
    box = example.fields.get("bbox")
    if box is None:
        return _box_in_answers(example)

    box_scale = settings.bbox_scale  # None means pixels
    click_scale = settings.click_scale
    has_size = example.student.images or "image_size" in example.fields
    if box_scale is None and not has_size and not needs_image and isinstance(click_scale, float):
        box_scale = click_scale
        _validate_box(box, box_scale, "reward.click_scale, as there is no image", allows_fractions=click_scale == 1)
    else:
        _validate_box(box, box_scale, "reward.bbox_scale", allows_fractions=box_scale is not None)
    left, top, right, bottom = box
    if box_scale is None and click_scale == "pixels":
        return left, top, right, bottom

    from_width, from_height = (box_scale, box_scale) if box_scale else _image_size(example)
    to_width, to_height = _click_extent(example, settings, resized)
    return (
        left * to_width / from_width,
        top * to_height / from_height,
        right * to_width / from_width,
        bottom * to_height / from_height,
    )


def _box_in_answers(example: Example) -> Box:
    """Return the first box that a row's gold answers spell out, alone or together, or raise a `UserError`."""
    for answer in (*example.answers, ", ".join(example.answers)):
        for edges in (*_coordinate_groups(answer), _numbers(answer)):
            if len(edges) == 4:
                return edges[0], edges[1], edges[2], edges[3]
    error_class = UserError if example.answers else MissingAnswer
    raise error_class("the row needs a `bbox`, or an `answer` that is a box, to score a click")


def _click_extent(example: Example, settings: RewardSettings, resized: Size | None) -> tuple[float, float]:
    """Return the width and height of the whole image in the coordinates that `reward.click_scale` gives replies."""
    scale = settings.click_scale
    if scale == "resized":
        if resized is None:
            raise UserError("the row needs an image, to compare `bbox` with the pixels of the resized one")
        height, width = resized
        return float(width), float(height)
    if isinstance(scale, float):
        return scale, scale
    return _image_size(example)


def _validate_box(box: Any, scale: float | None, scale_name: str, allows_fractions: bool) -> None:
    """Raise a `UserError` unless `box` is [left, top, right, bottom] with no edge beyond `scale`, if there is one.

    `scale_name` names the scale in the message. Without `allows_fractions`, a box whose edges are all 1 or less is
    rejected, since its scale is probably set wrongly.
    """
    if not isinstance(box, list) or len(box) != 4 or not all(type(edge) in (int, float) for edge in box):
        raise UserError(f"`bbox` should be [left, top, right, bottom]; got {box!r:.80}")
    if max(box) <= 1 and not allows_fractions:
        raise UserError(f"`bbox` {box} looks like fractions of the image; set reward.bbox_scale to 1")
    left, top, right, bottom = box
    exceeds_scale = scale and max(box) > scale
    if left >= right or top >= bottom or exceeds_scale:
        raise UserError(f"`bbox` {box} should be [left, top, right, bottom] within {scale_name} ({scale})")


def _image_size(example: Example) -> tuple[float, float]:
    """Return the width and height of a row's first image, or else its `image_size` column."""
    if example.student.images:
        return load_image(example.student.images[0]).size
    match example.fields.get("image_size"):
        case [int(width) | float(width), int(height) | float(height)] if min(width, height) > 0:
            return width, height
    raise UserError("the row needs an image, to compare pixels with scaled coordinates")


def _coordinate_groups(text: str) -> list[tuple[float, ...]]:
    """Return each run of numbers that a text writes as coordinates, such as a point's two or a box's four.

    If an agent's reply has an action with coordinates, those in the reasoning before the action are ignored.
    """
    text = _LABEL.sub(" ", respell(text))
    action = _ACTION.search(text)
    search_areas = (text[action.start() :], text) if action else (text,)
    for area in search_areas:
        groups = [_numbers(group) for group in _GROUP.findall(area)]
        groups.extend(_named_coordinates(area))
        if not groups:
            groups = [_numbers(group) for group in _UNBRACKETED.findall(area)]
        if groups:
            return groups
    return []


def _numbers(text: str) -> tuple[float, ...]:
    """Return the numbers in a text, skipping digits that belong to a name such as `x1`."""
    return tuple(map(float, _LONE_NUMBER.findall(text)))


def _named_coordinates(text: str) -> Iterator[tuple[float, ...]]:
    """Yield the points, or the one box, that a text gives by name, as in `x=1, y=2` or `"x1": 1, "y1": 2, ...`."""
    x_values = []
    y_values = []
    has_second_corner = False
    for coordinate in _NAMED.finditer(text):
        axis, left_or_right, number = coordinate.groups()
        if axis in ("x", "X") or left_or_right:
            x_values.append(float(number))
        else:
            y_values.append(float(number))
        if re.match(r"right|x_?(?:2|max)", coordinate[0], re.IGNORECASE):
            has_second_corner = True

    points = list(zip(x_values, y_values, strict=False))
    # In `<points x1="1" y1="2" x2="3" y2="4">`, the numbered pairs are separate points and not corners.
    if has_second_corner and "<points" not in text:
        yield tuple(edge for corner in points for edge in corner)
    else:
        yield from points
