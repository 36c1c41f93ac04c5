"""Chooses which of a row's columns is its answer."""

import json
from typing import Any, NamedTuple

from opsd.data.columns import Columns, is_blank, parsed
from opsd.data.names import NAMES, REPLY_KEYS, SHORT_ANSWER_KEYS
from opsd.data.turns import Turn, is_chat, parsed_chat, read_chat, reply_text
from opsd.types import ColumnRole

# Where verl, SQuAD, TriviaQA and VQA keep the accepted texts of an answer that is a mapping.
_INNER_KEYS = ("target", "text", "aliases", "answer")


class Answer(NamedTuple):
    value: Any
    field: str  # the name that it was found under
    column: str  # as it is written
    tool_call: Turn | None = None  # the reply, if it calls a tool


def take_answer(row: Columns, reply: Turn | None, is_table: bool) -> Answer | None:
    """`reply` is the conversation's last turn. If it is not the answer, it stays as `response`."""
    answer = _choose(row, reply, is_table)
    if reply is not None and (answer is None or answer.field != "reply") and (text := reply_text(reply)):
        row.fields.setdefault("response", text)
    return answer


def _choose(row: Columns, reply: Turn | None, is_table: bool) -> Answer | None:
    if row.is_off("answer"):
        return None
    replies = row.among(REPLY_KEYS)
    if _take_rejection(row, has_reply=reply is not None or bool(replies)):
        reply, replies = None, []
    mapped = [name for name in row.among(row.mapping) if name in SHORT_ANSWER_KEYS]
    name = next(iter(mapped + row.among(SHORT_ANSWER_KEYS)), None)
    if name not in (*mapped, "final_answer", "answer") and (graded := _take_ground_truth(row)):
        return graded
    if name is None:
        spoken = _spoken(reply) if reply else None
        name = None if spoken else next(iter(replies + row.among(("label", "target", "solution"))), None)
        rival = spoken.value if spoken else _value(row.left[name], name, is_table) if name in replies else None
        # Of a reply and a solution, either may be the worked one.
        if rival is not None and row.among(["solution"]) and len(str(row.left["solution"])) < len(str(rival)):
            name = "solution"
        if name is None:
            return spoken
    value = _value(row.take(name, ColumnRole.OTHER), name, is_table)
    return Answer(value, name, row.written_as(name))


def _take_rejection(row: Columns, has_reply: bool) -> bool:
    """Whether a label marks the reply as wrong, as in KTO's data. 0 does so only beside `completion`."""
    verdicts = {"true": False, "false": True} | ({"1": False, "0": True} if "completion" in row else {})
    for name in row.among(NAMES["verdict"]) if has_reply else ():
        if (rejected := verdicts.get(str(row.left[name]).lower())) is not None:
            row.take(name, ColumnRole.REJECTION if rejected else ColumnRole.OTHER)
            return rejected
    return False


def _take_ground_truth(row: Columns) -> Answer | None:
    """verl's `reward_model.ground_truth`. If it holds no texts, it is left for a reward function to read."""
    graded = parsed(row.left.get("reward_model"))
    if not isinstance(graded, dict) or is_blank(truth := graded.get("ground_truth")):
        return None
    if isinstance(truth, dict):
        row.fields.setdefault("ground_truth", truth)
    if isinstance(value := _unwrapped(truth), dict):
        return None
    row.take("reward_model", ColumnRole.OTHER)
    return Answer(value, "answer", row.written_as("reward_model"))


def _spoken(reply: Turn) -> Answer | None:
    text, calls = reply_text(reply), reply.get("tool_calls")
    if calls:
        functions = [call.get("function", call) for call in calls]
        return Answer(text or json.dumps(functions, ensure_ascii=False, default=str), "reply", "the reply", reply)
    return Answer(text, "reply", "the reply") if text.strip() else None


def _value(given: Any, name: str, is_table: bool) -> Any:
    value = parsed_chat([given] if is_chat([given]) else given)
    if is_chat(value):
        return reply_text(read_chat(value, name).turns[-1])
    if isinstance(value, str) and value.lstrip().startswith("[") and name not in REPLY_KEYS:
        items = parsed(value)
        # A cell can hold a list only as text. `[1, 2]` may well be one answer, unless the name says otherwise.
        if isinstance(items, list) and (name == "answers" or (is_table and {*map(type, items)} in ({str}, {dict}))):
            value = items
    return _unwrapped(value)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_unwrapped(each) if isinstance(each, dict) else each for each in value]
    if isinstance(value, dict):
        return next((value[key] for key in _INNER_KEYS if isinstance(value.get(key), str | list | int | float)), value)
    return value
