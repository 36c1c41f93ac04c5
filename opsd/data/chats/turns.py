"""Assembly of a chat's entries into native turns, which are dictionaries as transformers' chat templates take them."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from opsd.data.chats.entries import is_entry, read_entries, unknown_role_error
from opsd.data.chats.pieces import CallsPiece, MediaPiece, Piece, ResultPiece, TextPiece, ThoughtPiece
from opsd.data.chats.thoughts import CONTROL_TOKEN_MARKS, split_thought, with_think_tags
from opsd.data.columns import parse_cell
from opsd.errors import UserError

# A native turn has `role` and `content`. An assistant's may also have `reasoning_content` and `tool_calls`, and a
# tool's may have `tool_call_id` and `name`.
Turn = dict[str, Any]

# Qwen-VL's and SeeClick's `<img>path</img>`, with the label that their tokenizer adds, and NeMo's `<img src="path">`.
_INLINE_MEDIA = re.compile(
    r"(?:Picture \d{1,4}: ?)?<img>(?P<between>[^<>]+)</img>"
    r"""|<(?P<tag>img|video) +src=(?P<quote>["']?)(?P<source>[^<>"]+?)(?P=quote) ?/?>(?:</video>)?"""
)


@dataclass
class Chat:
    """A conversation as native turns, with what was extracted from its messages. `+` concatenates two chats.

    Attributes:
        turns: The turns, in order.
        images: The paths, URLs or bytes of the images that the messages themselves name, in order.
        videos: The same for videos.
        tools: The schemas of the tools that the messages describe.
        unread_keys: The messages' keys that opsd does not use, each with its column, as in `messages.weight`.
    """

    turns: list[Turn] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    unread_keys: list[str] = field(default_factory=list)

    def __add__(self, later: "Chat") -> "Chat":
        return Chat(
            self.turns + later.turns,
            self.images + later.images,
            self.videos + later.videos,
            self.tools + later.tools,
            self.unread_keys + later.unread_keys,
        )


class LastQuestion(list[Turn]):
    """A teacher's prompt that replaces only the student's last question, and not its whole chat, as in ms-swift."""


def is_chat(value: Any) -> bool:
    """Return whether `value` is a non-empty list whose first item looks like a chat message."""
    return isinstance(value, list) and bool(value) and is_entry(value[0])


def parse_chat_cell(value: Any) -> Any:
    """Return the chat that a table's cell holds as text. Any other value, even `"[1, 2]"`, is returned unchanged."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        messages = parse_cell(value)
        if is_chat(messages):
            return messages
    return value


def read_chat(raw_chat: Any, column: str, markers: bool = True) -> Chat:
    """Convert a chat in any known format into native turns, and collect the media and tools that it names.

    Args:
        raw_chat: A list of messages, or a string, which becomes a single user turn.
        column: The column that holds the chat, for error messages.
        markers: Whether tags such as `<img>path</img>` in the text name media, instead of being plain text.
    """
    if isinstance(raw_chat, str):
        raw_chat = [{"role": "user", "content": raw_chat}]
    if not isinstance(raw_chat, list) or not raw_chat:
        raise UserError(f"`{column}` should be a string or a list of chat messages")

    chat = Chat()
    drafts: list[_DraftTurn] = []
    for item in raw_chat:
        for entry in read_entries(item, column):
            chat.tools += entry.tools
            chat.unread_keys += [f"{column}.{key}" for key in entry.unread_keys]
            for draft in _split_into_turns(entry.role, entry.pieces):
                _append_or_merge(drafts, draft, column)
    chat.turns = [_native_turn(draft, chat, column, markers) for draft in drafts]
    return chat


def has_more_than_text(turn: Turn) -> bool:
    """Return whether an assistant's turn has a thought or tool calls under their own keys."""
    return "reasoning_content" in turn or "tool_calls" in turn


def reply_text(turn: Turn) -> str:
    """Return the text content of an assistant's turn, or raise a `UserError` if it contains an image or a video."""
    content = turn["content"]
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise UserError("the answer holds an image or a video, and only text can be scored")
    return "\n".join(part["text"] for part in content)


@dataclass
class _DraftTurn:
    """The pieces of one turn while it is assembled. Only a tool's turn has a `call_id` and a `tool_name`."""

    role: str
    pieces: list[Piece]
    call_id: str = ""
    tool_name: str = ""

    @property
    def has_text(self) -> bool:
        """Whether the turn has any text outside its thought."""
        texts = [piece.text for piece in self.pieces if isinstance(piece, TextPiece)]
        _, text = split_thought("".join(texts))
        return bool(text.strip())

    @property
    def has_calls(self) -> bool:
        """Whether the turn calls a tool."""
        return any(isinstance(piece, CallsPiece) for piece in self.pieces)


def _split_into_turns(role: str, pieces: Sequence[Piece]) -> list[_DraftTurn]:
    """Split one message's pieces into turns, so that each tool result becomes a turn with the role `tool`.

    Anthropic and Gemini put tool results among the parts of a user's message. The other pieces keep `role`.
    """
    drafts = []
    for are_results, consecutive_pieces in groupby(pieces, lambda piece: isinstance(piece, ResultPiece)):
        if not are_results:
            drafts.append(_DraftTurn(role, list(consecutive_pieces)))
            continue
        for result in consecutive_pieces:
            assert isinstance(result, ResultPiece)
            if any(isinstance(piece, ResultPiece) for piece in result.content):
                drafts += _split_into_turns("tool", result.content)
            else:
                drafts.append(_DraftTurn("tool", result.content, result.call_id, result.tool_name))
    return drafts


def _append_or_merge(drafts: list[_DraftTurn], draft: _DraftTurn, column: str) -> None:
    """Append a turn to `drafts`, or merge it into the last one if both are parts of one assistant's reply.

    Many formats give a reply's thought, text and calls a message each. Two consecutive assistant's turns stay apart
    only if both have text and neither has calls. A tool's turn before any assistant's turn raises a `UserError`.
    """
    if draft.role == "tool" and all(earlier.role != "assistant" for earlier in drafts):
        raise unknown_role_error("tool", column)
    if draft.role == "assistant" and drafts and drafts[-1].role == "assistant":
        previous = drafts[-1]
        are_two_replies = previous.has_text and draft.has_text and not (previous.has_calls or draft.has_calls)
        if not are_two_replies:
            previous.pieces += draft.pieces
            return
    drafts.append(draft)


def _native_turn(draft: _DraftTurn, chat: Chat, column: str, markers: bool) -> Turn:
    """Return a draft as the dictionary that chat templates take, and add the media that it names to `chat`."""
    thoughts = [piece.text for piece in draft.pieces if isinstance(piece, ThoughtPiece) and piece.text.strip()]
    calls = []
    for piece in draft.pieces:
        if isinstance(piece, CallsPiece):
            calls += piece.calls
    if draft.role != "assistant" and (thoughts or calls):
        misplaced = "a thought" if thoughts else "a tool call"
        raise UserError(f"a {draft.role} turn of `{column}` has {misplaced}, which only the assistant's turn can have")

    optional_keys = {
        "reasoning_content": "\n\n".join(dict.fromkeys(thoughts)),  # servers repeat a thought under several keys
        "tool_calls": calls,
        "tool_call_id": draft.call_id,
        "name": draft.tool_name,
    }
    turn = {"role": draft.role, "content": _turn_content(draft, chat, markers)}
    return turn | {key: value for key, value in optional_keys.items() if value}


def _turn_content(draft: _DraftTurn, chat: Chat, markers: bool) -> str | list[dict[str, str]]:
    """Return a turn's `content`: one string if the data gave only bare strings, and a list of typed parts otherwise.

    The media that it names are added to `chat`. With `markers`, so are those in tags in a user's or system's string.
    """
    content_pieces = [piece for piece in draft.pieces if isinstance(piece, TextPiece | MediaPiece)]
    bare_strings = [piece.text for piece in content_pieces if isinstance(piece, TextPiece) and not piece.is_typed]
    if len(bare_strings) < len(content_pieces):
        return [_typed_part(piece, chat) for piece in content_pieces]

    text = "\n".join(string for string in bare_strings if string)
    if draft.role == "assistant":
        return with_think_tags(text, CONTROL_TOKEN_MARKS)
    if markers and draft.role != "tool":
        return _extract_inline_media(text, chat)
    return text


def _typed_part(piece: TextPiece | MediaPiece, chat: Chat) -> dict[str, str]:
    """Return a piece as a typed content part. An image's or a video's source goes into `chat`, and not the part."""
    if isinstance(piece, TextPiece):
        return {"type": "text", "text": piece.text}
    if piece.source is not None:
        sources = chat.images if piece.kind == "image" else chat.videos
        sources.append(piece.source)
    return {"type": piece.kind}


def _extract_inline_media(text: str, chat: Chat) -> str:
    """Replace each tag such as `<img>path</img>` with an `<image>` or `<video>` marker, and add its path to `chat`."""

    def extract(tag: re.Match[str]) -> str:
        """Add one tag's path to the chat's images or videos, and return the marker that replaces the tag."""
        source = tag["between"] or html.unescape(tag["source"])
        if tag["tag"] == "video":
            chat.videos.append(source)
            return "<video>"
        chat.images.append(source)
        return "<image>"

    return _INLINE_MEDIA.sub(extract, text) if "<" in text else text
