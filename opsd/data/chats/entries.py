"""Reading of one entry of a chat, whatever its keys and its role are called, into a role and pieces of content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opsd.data.chats.calls import NativeCall, read_calls
from opsd.data.chats.keys import first_value, with_plain_keys
from opsd.data.chats.pieces import (
    RESULT_KEYS,
    CallsPiece,
    Piece,
    TextPiece,
    ThoughtPiece,
    is_standalone_part,
    read_content,
    read_result,
    read_thought,
)
from opsd.data.chats.schemas import read_tools
from opsd.data.chats.thoughts import split_thought
from opsd.data.columns import is_blank, parse_cell
from opsd.data.names import plain_name
from opsd.errors import UserError

# What datasets call each role.
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot"),
    "tool": (
        "tool",
        "tool_response",
        "tool_result",
        "function",
        "function_response",
        "observation",
        "ipython",
        "environment",
    ),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "refusal")
# A name in the next two tuples is either a key of an assistant's entry, or the role of an entry with nothing else.
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thinking_blocks", "tool_plan")
_CALL_KEYS = ("tool_calls", "tool_call", "function_call", "function_calls")
_TOOLS_KEYS = ("tools", "functions")
_OTHER_KEYS = ("tool_responses", "tool_call_id", "call_id", "channel", "recipient", "type", "id", "status")
_READ_KEYS = (*_ROLE_KEYS, *_THOUGHT_KEYS, *_CALL_KEYS, *_TOOLS_KEYS, *_OTHER_KEYS)


@dataclass(frozen=True)
class Entry:
    """One message of a chat as its data file has it, with a standard role and its content split into pieces."""

    role: str
    pieces: list[Piece]
    tools: list[dict[str, Any]] = field(default_factory=list)  # some datasets describe them on the system turn
    unread_keys: list[str] = field(default_factory=list)  # keys with content that opsd does not use


def is_entry(value: Any) -> bool:
    """Return whether `value` looks like a message of a chat, in any of the known formats."""
    if not isinstance(value, dict):
        return False
    entry = {plain_name(str(key)): item for key, item in value.items()}
    return any(key in entry for key in (*_ROLE_KEYS, "human", "user")) or is_standalone_part(entry)


def read_entries(item: Any, column: str) -> list[Entry]:
    """Convert one item of a chat's list into entries. `column` names the chat in error messages.

    An item is usually one message. It may also be a question with its reply, as a pair or as
    `{"user": ..., "assistant": ...}`, or a nested list of messages.
    """
    if isinstance(item, list) and item and all(is_entry(nested) for nested in item):  # BFCL nests a chat in a list
        return [entry for nested in item for entry in read_entries(nested, column)]
    if isinstance(item, list) and len(item) == 2:
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict):
        raise UserError(f"each message of `{column}` should have a `role` and a `content`")

    message = with_plain_keys(item)
    if any(key in message for key in _ROLE_KEYS):
        return [_read_entry(message, column)]
    if is_standalone_part(message):
        return [Entry("assistant", read_content([item], column))]
    if "human" not in message and "user" not in message:
        raise unknown_role_error(None, column)

    question = message.pop("human", None) or message.pop("user", "")
    entries = [_read_entry({"role": "user", "content": question}, column)]
    if "assistant" in message:
        reply = message.pop("assistant")
        entries.append(_read_entry(message | {"role": "assistant", "content": reply}, column))
    return entries


def unknown_role_error(speaker: Any, column: str) -> UserError:
    """Return the error for a message in `column` whose role, `speaker`, is missing, unknown or out of place."""
    return UserError(
        f"each message of `{column}` needs a `role` of system, user, assistant, or tool after a call; not {speaker!r}"
    )


def _read_entry(message: Mapping[str, Any], column: str) -> Entry:
    """Convert a message that names its speaker into an `Entry`. Its keys must already be in snake case.

    A speaker such as `function_call` or `thought` is the assistant, and says what kind of content the message has.
    """
    speaker = message.get("role", message.get("from"))
    speaker_name = plain_name(str(speaker))
    content = first_value(message, *_CONTENT_KEYS)
    role = _ROLES.get(speaker_name, "assistant")
    if role == "tool":
        content_pieces: list[Piece] = [read_result(message, column)]
    elif speaker_name in _CALL_KEYS:
        content_pieces = _read_call_content(content, column)
    elif speaker_name in _THOUGHT_KEYS or message.get("channel") == "analysis":
        content_pieces = [read_thought(content, column)]
    elif speaker_name in _ROLES:
        content_pieces = [] if content is None else read_content(content, column)
    else:
        raise unknown_role_error(speaker, column)

    # gpt-oss writes a call as a message whose recipient is the tool, and whose content is the arguments.
    recipient = message.get("recipient", "all")
    if role == "assistant" and "channel" in message and recipient not in ("all", "user"):
        call = {"name": str(recipient).removeprefix("functions."), "arguments": _text_of(content_pieces)}
        content_pieces = [CallsPiece(read_calls(call, column))]

    pieces = _with_keyed_pieces(message, content_pieces, column)
    if not pieces:
        raise UserError(f"each message of `{column}` needs `content`: a string or a list of typed parts")

    tools = []
    for key in _filled_keys(message, _TOOLS_KEYS):
        tools += read_tools(message[key], f"{column}.{key}")
    return Entry(role, pieces, tools, _unread_keys(message, role))


def _unread_keys(message: Mapping[str, Any], role: str) -> list[str]:
    """Return the non-blank keys of a message that opsd does not use, so that the user can be warned of them."""
    content_keys = RESULT_KEYS if role == "tool" else _CONTENT_KEYS
    content = first_value(message, *content_keys)
    if role == "tool" and content is None:  # then the whole message is the tool's result
        return []

    keys_with_content = [key for key in content_keys if message.get(key) == content]
    read_keys = [*_READ_KEYS, *keys_with_content]
    if role == "tool":
        read_keys.append("name")
    return [key for key, value in message.items() if key not in read_keys and not is_blank(value)]


def _with_keyed_pieces(message: Mapping[str, Any], content_pieces: list[Piece], column: str) -> list[Piece]:
    """Return a message's content together with the thoughts, calls and results that it has under separate keys.

    The pieces are in the order in which they happened: usually the thoughts, then the content, then the calls.
    """
    thoughts = [read_thought(message[key], column) for key in _filled_keys(message, _THOUGHT_KEYS)]
    calls = _calls_under_keys(message, column)
    if not _filled_keys(message, ["tool_responses"]):
        return [*thoughts, *content_pieces, *calls]

    # Gemma keeps a whole exchange with the tools in one message, whose content follows the results.
    responses = parse_cell(message["tool_responses"])
    if not isinstance(responses, list):
        responses = [responses]
    results = read_content([{"tool_response": response} for response in responses], column)
    final_reply = content_pieces if _text_of(content_pieces) else []
    return [*thoughts, *calls, *results, *final_reply]


def _calls_under_keys(message: Mapping[str, Any], column: str) -> list[CallsPiece]:
    """Return one piece with the calls under a message's `tool_calls` and similar keys, or no piece if it has none.

    A call that a server repeats under an older key, such as `function_call`, counts once.
    """
    calls: list[NativeCall] = []
    for key in _filled_keys(message, _CALL_KEYS):
        known_functions = [call["function"] for call in calls]
        calls += [call for call in read_calls(message[key], column) if call["function"] not in known_functions]
    return [CallsPiece(calls)] if calls else []


def _read_call_content(content: Any, column: str) -> list[Piece]:
    """Read the content of a message whose role says that it is a tool call. In LLaMA-Factory a thought may open it."""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, calls = split_thought(content)
        return [ThoughtPiece(thought or ""), CallsPiece(read_calls(calls, column))]
    return [CallsPiece(read_calls(content, column))]


def _filled_keys(message: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    """Return those of `keys` under which a message has real content, and not an empty placeholder."""
    return [key for key in keys if not _is_placeholder(parse_cell(message.get(key)))]


def _is_placeholder(value: Any) -> bool:
    """Return whether a value has no content: it is blank, a boolean, `"None"`, `"null"`, or like `{"name": ""}`."""
    if isinstance(value, dict):
        return all(is_blank(item) for item in value.values())
    return is_blank(value) or value in ("None", "null") or isinstance(value, bool)


def _text_of(pieces: list[Piece]) -> str:
    """Concatenate the text and the thoughts among `pieces`."""
    return "".join(piece.text for piece in pieces if isinstance(piece, TextPiece | ThoughtPiece))
