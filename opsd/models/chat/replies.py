"""Decoding a model's completions into the replies that graders, plug-ins and logs see."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from opsd.data import THINK_MARKS, to_think_tags
from opsd.errors import UserError
from opsd.models.chat.call_formats import KNOWN_FORMATS, TAGGED_JSON, CallFormat
from opsd.models.chat.call_parsing import ReplySpan, SpanKind, split_reply
from opsd.models.chat.dialect import dialect_of
from opsd.models.chat.prompts import generation_prompt, to_model_marks
from opsd.models.chat.switch import Thinking, switch_of
from opsd.models.chat.targets import render_reply
from opsd.models.chat.template import TRIAL_VIEW, tokenize
from opsd.models.families.base import Family
from opsd.types import Call, Completion, Message, Prompt, Replies, Trajectory, View

# A tool and a call of it, with which `call_format_of` tests each format.
_TRIAL_CALL = Call("opsd_tool", '{"port": "Cork", "days": 2}')
_TRIAL_PROPERTIES = {
    "port": {"type": "string", "description": "A port."},
    "days": {"type": "integer", "description": "A count."},
}
_TRIAL_PARAMETERS = {"type": "object", "properties": _TRIAL_PROPERTIES, "required": []}
_TRIAL_FUNCTION = {"name": _TRIAL_CALL.name, "description": "A tool.", "parameters": _TRIAL_PARAMETERS}
_TRIAL_TOOLS = json.dumps([{"type": "function", "function": _TRIAL_FUNCTION}])


def decode_replies(family: Family, view: View, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Replies:
    """Decode the sampled ids of one prompt's trajectories into the texts that are graded and logged.

    Each text includes the start of the reply that the prompt contained, such as a prefill. Control tokens are removed,
    tags such as <answer> stay, and thoughts are put in <think> tags whatever marks the model uses.
    """
    reply_start = start_of_reply(family, view.prefill, generation_prompt(family, view))
    completions = [trajectory.loss_ids for trajectory in trajectories]
    texts = []
    for completion in completions:
        spans = decode_spans(family, view.tools, reply_start, completion)
        texts.append("".join(span.text for span in spans))
    image_size = prompt.images[0].size if view.images else None
    return Replies(texts, completions, image_size)


def start_of_reply(family: Family, prefill: str, prompt_text: str) -> str:
    """Return the end of a prompt that belongs to the reply: its prefill, else the opening of a thought, else ""."""
    if prefill:
        return to_model_marks(prefill, dialect_of(family).marks)
    switch = switch_of(prompt_text)
    return switch.text if switch.thinking is Thinking.OPENED else ""


def decode_spans(family: Family, tools: str, reply_start: str, completion: Completion) -> list[ReplySpan]:
    """Decode a completion, and split it into spans of thought, text and tool calls.

    `tools` is the JSON of the tools' schemas. If it is empty, nothing is treated as a call. `reply_start` is the part
    of the reply that the prompt already contained.
    """
    call_format = call_format_of(family) if tools else None
    return _decode_spans_in_format(family, call_format, tools, reply_start, completion)


@lru_cache(maxsize=16)
def call_format_of(family: Family) -> CallFormat | None:
    """Detect the format in which a model writes tool calls, or return `None` if no known format fits.

    A trial call is rendered with the chat template, and the first format that parses it back correctly is chosen. The
    tokenizer's own response template is tried first.
    """
    if not dialect_of(family).writes_calls:
        return TAGGED_JSON

    view = replace(TRIAL_VIEW, tools=_TRIAL_TOOLS)
    try:
        rendered_call = render_reply(family, view, Message("assistant", ("",), calls=(_TRIAL_CALL,)))
    except UserError:
        return None
    reply_start = start_of_reply(family, "", generation_prompt(family, view))
    ids = tuple(tokenize(family, rendered_call))

    response_template = getattr(family.tokenizer, "response_template", None) or {}
    tokenizer_format = CallFormat.of_response_template(response_template)
    candidates = (tokenizer_format, *KNOWN_FORMATS) if tokenizer_format else KNOWN_FORMATS
    for call_format in candidates:
        spans = _decode_spans_in_format(family, call_format, _TRIAL_TOOLS, reply_start, ids)
        parsed_functions = [call.function for span in spans for call in span.calls]
        if parsed_functions == [_TRIAL_CALL.function]:
            return call_format
    return None


def _decode_spans_in_format(
    family: Family, call_format: CallFormat | None, tools: str, reply_start: str, completion: Completion
) -> list[ReplySpan]:
    """Decode a completion and split it into spans, parsing its tool calls as `call_format`.

    The control tokens that delimit calls are kept until the calls have been parsed, and are then removed.
    """
    call_tokens = _call_control_tokens(family, call_format)
    reply = _decode_reply(family, reply_start, completion, call_tokens)
    schemas = json.loads(tools) if call_format else ()
    spans = split_reply(reply, call_format, schemas)
    return [_remove_call_tokens(span, call_tokens) for span in spans]


@lru_cache(maxsize=64)
def _call_control_tokens(family: Family, call_format: CallFormat | None) -> dict[int, str]:
    """Map the id of each control token that `call_format` uses as a delimiter to the token's text."""
    if call_format is None:
        return {}
    ids = sorted(family.control_tokens.ids)
    tokens = family.tokenizer.convert_ids_to_tokens(ids)
    return {token_id: token for token_id, token in zip(ids, tokens, strict=True) if token and call_format.uses(token)}


def _decode_reply(family: Family, reply_start: str, completion: Completion, call_tokens: dict[int, str]) -> str:
    """Decode a completion after `reply_start`, with <think> tags and with no control tokens but `call_tokens`."""
    control_tokens = family.control_tokens
    marks = dialect_of(family).marks
    if marks.opener == THINK_MARKS.opener:
        ids = [token_id for token_id in completion if token_id in call_tokens or token_id not in control_tokens.ids]
        return reply_start + family.tokenizer.decode(ids)

    # The model's marks may be control tokens, so they must be converted before control tokens are removed.
    reply = to_think_tags(reply_start + family.tokenizer.decode(list(completion)), marks)
    return control_tokens.removed_from(reply, call_tokens.values())


def _remove_call_tokens(span: ReplySpan, call_tokens: dict[int, str]) -> ReplySpan:
    """Remove the control tokens that delimit tool calls from a span's text.

    Calls that thereby lose their delimiters are rewritten as JSON in <tool_call> tags, so that they stay recognizable.
    """
    text = span.text
    for token in call_tokens.values():
        text = text.replace(token, "")
    if span.kind is SpanKind.CALLS and text != span.text:
        tagged_calls = []
        for call in span.calls:
            body = text if call.problem else json.dumps(call.function, ensure_ascii=False)  # a broken call is not JSON
            tagged_calls.append(f"<tool_call>{body}</tool_call>")
        text = "".join(tagged_calls)
    return replace(span, text=text)
