"""The layouts of visual grounding data: SeeClick's `elements`, ms-swift's `objects`, and boxes given by their size."""

import re
from collections.abc import Mapping
from typing import Any

from opsd.data.chats.turns import Turn
from opsd.data.columns import Columns, parse_cell
from opsd.data.names import PROMPT_KEYS, plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole


def split_elements(raw_row: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
    """Split a SeeClick row, which lists a screenshot's `elements`, into one row for each element.

    Each new row also has the original row's other columns. The result is `None` for a row without `elements`, or with a
    prompt of its own.
    """
    keys_by_name = {plain_name(key): key for key, value in raw_row.items() if value is not None}
    if "elements" not in keys_by_name or not keys_by_name.keys().isdisjoint(PROMPT_KEYS):
        return None
    shared_columns = dict(raw_row)
    elements = parse_cell(shared_columns.pop(keys_by_name["elements"]))
    if not isinstance(elements, list) or not elements or not all(isinstance(element, dict) for element in elements):
        raise UserError("`elements` should be a list of objects, each with an `instruction`")
    return [shared_columns | element for element in elements]


def read_bbox(row: Columns) -> Any:
    """Return a row's bounding box as `[left, top, right, bottom]`, or `None` if it has none.

    A `bbox_xywh` column is validated and converted. A `bbox` column is returned as it is, for its users to validate.
    """
    if "bbox_xywh" not in row:
        return parse_cell(row.remaining.get("bbox"))
    box = parse_cell(row.consume("bbox_xywh", ColumnRole.BOX_BY_SIZE))
    if not isinstance(box, list) or len(box) != 4 or not all(type(number) in (int, float) for number in box):
        raise UserError(f"`{row.original_name('bbox_xywh')}` should be [left, top, width, height]; got {box!r:.80}")
    left, top, width, height = box
    return [left, top, left + width, top + height]


def fill_objects(row: Columns, turns: list[Turn]) -> Any:
    """Fill ms-swift's grounding placeholders in `turns`, in place, from the row's `objects` column.

    Each `<ref-object>` is replaced by the next name under `ref`. A final reply that is only `<bbox>` is emptied, and
    its box is returned. Otherwise the result is `None`.

    Raises:
        UserError: If the names do not match the placeholders in number, or `<bbox>` occurs anywhere else.
    """
    objects = parse_cell(row.remaining.get("objects"))
    if not isinstance(objects, dict):
        return None
    text_turns = [turn for turn in turns if isinstance(turn["content"], str)]
    if not any(re.search("<ref-object>|<bbox>", turn["content"]) for turn in text_turns):
        return None
    row.consume("objects", ColumnRole.OTHER)
    names = list(objects["ref"]) if isinstance(objects.get("ref"), list) else []
    boxes = objects["bbox"] if isinstance(objects.get("bbox"), list) else []

    placeholder_count = sum(turn["content"].count("<ref-object>") for turn in text_turns)
    if placeholder_count != len(names):
        raise UserError(
            f"`objects` has {len(names)} name(s) under `ref`, and there should be one for each <ref-object>"
        )
    for turn in text_turns:
        turn["content"] = re.sub("<ref-object>", lambda _: str(names.pop(0)), turn["content"])

    last_turn = turns[-1]
    is_reply_a_box = (
        len(boxes) == 1 and last_turn["role"] == "assistant" and str(last_turn["content"]).strip() == "<bbox>"
    )
    if is_reply_a_box:
        last_turn["content"] = ""
    if any("<bbox>" in turn["content"] for turn in text_turns):
        raise UserError(
            "each model writes boxes in its own way, so put those of `objects` in the text in place of <bbox>"
        )
    return boxes[0] if is_reply_a_box else None
