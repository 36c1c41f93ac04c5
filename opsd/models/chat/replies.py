"""Decodes a model's samples as graders, plug-ins and logs see them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from opsd.data import THINK, from_marks
from opsd.errors import UserError
from opsd.models.chat.call_formats import KNOWN_FORMATS, TAGGED_JSON, CallFormat
from opsd.models.chat.call_parsing import Kind, Stretch, divide
from opsd.models.chat.dialect import dialect_of
from opsd.models.chat.prompts import in_marks, invitation
from opsd.models.chat.switch import Thinking, switch_of
from opsd.models.chat.targets import write_reply
from opsd.models.chat.template import TRIAL_VIEW, tokenize
from opsd.models.families.base import Family
from opsd.types import Call, Completion, Message, Prompt, Replies, Trajectory, View

_TRIAL_CALL = Call("opsd_tool", '{"port": "Cork", "days": 2}')
_TRIAL_PROPERTIES = {
    "port": {"type": "string", "description": "A port."},
    "days": {"type": "integer", "description": "A count."},
}
_TRIAL_PARAMETERS = {"type": "object", "properties": _TRIAL_PROPERTIES, "required": []}
_TRIAL_FUNCTION = {"name": _TRIAL_CALL.name, "description": "A tool.", "parameters": _TRIAL_PARAMETERS}
_TRIAL_TOOLS = json.dumps([{"type": "function", "function": _TRIAL_FUNCTION}])


def read_replies(family: Family, view: View, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Replies:
    """Decode samples with the start that the prompt gave them. Tags stay, and a thought gets <think> tags."""
    start = start_of_reply(family, view.prefill, invitation(family, view))
    completions = [trajectory.loss_ids for trajectory in trajectories]
    divided = [read_stretches(family, view.tools, start, completion) for completion in completions]
    texts = ["".join(stretch.text for stretch in stretches) for stretches in divided]
    return Replies(texts, completions, prompt.images[0].size if view.images else None)


def start_of_reply(family: Family, prefill: str, prompt_text: str) -> str:
    """Return the end of a prompt that belongs to the reply: its prefill, or else the opening of a thought."""
    if prefill:
        return in_marks(prefill, dialect_of(family).marks)
    switch = switch_of(prompt_text)
    return switch.text if switch.thinking is Thinking.OPENED else ""


def read_stretches(family: Family, tools: str, start: str, completion: Completion) -> list[Stretch]:
    """Decode a reply as its thoughts, words and calls. Without tools, nothing is a call."""
    return _read_in_format(family, call_format_of(family) if tools else None, tools, start, completion)


@lru_cache(maxsize=16)
def call_format_of(family: Family) -> CallFormat | None:
    """Return the first format that reads back a call as the template writes it. The tokenizer's own is tried first."""
    if not dialect_of(family).writes_calls:
        return TAGGED_JSON
    view = replace(TRIAL_VIEW, tools=_TRIAL_TOOLS)
    try:
        written = write_reply(family, view, Message("assistant", ("",), calls=(_TRIAL_CALL,)))
    except UserError:
        return None
    start = start_of_reply(family, "", invitation(family, view))
    ids = tuple(tokenize(family, written))
    own_format = CallFormat.of_response_template(getattr(family.tokenizer, "response_template", None) or {})
    for call_format in filter(None, (own_format, *KNOWN_FORMATS)):
        stretches = _read_in_format(family, call_format, _TRIAL_TOOLS, start, ids)
        calls = [call for stretch in stretches for call in stretch.calls]
        if [call.function for call in calls] == [_TRIAL_CALL.function]:
            return call_format
    return None


def _read_in_format(
    family: Family, call_format: CallFormat | None, tools: str, start: str, completion: Completion
) -> list[Stretch]:
    marks_of_calls = _control_marks(family, call_format)
    reply = _decoded(family, start, completion, marks_of_calls)
    stretches = divide(reply, call_format, json.loads(tools) if call_format else ())
    return [_legible(stretch, marks_of_calls) for stretch in stretches]


@lru_cache(maxsize=64)
def _control_marks(family: Family, call_format: CallFormat | None) -> dict[int, str]:
    """Return the control tokens that a format needs, by their ids."""
    if call_format is None:
        return {}
    ids = sorted(family.control_tokens.ids)
    tokens = dict(zip(ids, family.tokenizer.convert_ids_to_tokens(ids), strict=True))
    return {number: token for number, token in tokens.items() if token and call_format.uses(token)}


def _decoded(family: Family, start: str, completion: Completion, kept: dict[int, str]) -> str:
    """Decode a reply without its control tokens, but for those that are kept."""
    control_tokens = family.control_tokens
    marks = dialect_of(family).marks
    if marks.opener == THINK.opener:
        ids = [number for number in completion if number in kept or number not in control_tokens.ids]
        return start + family.tokenizer.decode(ids)
    # The marks may be control tokens, so those go only once the marks have been read.
    reply = from_marks(start + family.tokenizer.decode(list(completion)), marks)
    return control_tokens.removed_from(reply, kept.values())


def _legible(stretch: Stretch, control_marks: dict[int, str]) -> Stretch:
    """Drop the control tokens that were kept. A call that had any is written as JSON in <tool_call> tags instead."""
    text = stretch.text
    for mark in control_marks.values():
        text = text.replace(mark, "")
    if stretch.kind is Kind.CALLS and text != stretch.text:
        bodies = [text if call.problem else json.dumps(call.function, ensure_ascii=False) for call in stretch.calls]
        text = "".join(f"<tool_call>{body}</tool_call>" for body in bodies)
    return replace(stretch, text=text)
