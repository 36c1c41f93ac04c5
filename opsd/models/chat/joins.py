"""Rendering the join between two turns of an episode: the end of one turn, the observation, and the next header.

Earlier turns are never rendered again. Instead the template renders a dummy chat: a question, a turn that stands in
for the sampled one, and the observation. The join is everything after that turn. It is located by an anchor string
inside the turn, and not by comparing prefixes, since many templates render a turn differently once it is not the last.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opsd.errors import UserError
from opsd.models.chat.dialect import Dialect, dialect_of
from opsd.models.chat.escaping import escape_message_tags, escape_tags
from opsd.models.chat.fitting import render_in_dialect
from opsd.models.chat.template import TRIAL_VIEW, tokenize
from opsd.models.control_tokens import MARKUP
from opsd.models.families.base import Family
from opsd.types import Call, Completion, Exchange, ImageSlot, Message, View

_ANCHOR = "opsd7c1f09e4b2d6"  # in ASCII, since a template may write a call's arguments with escapes
_TRIAL_TEXT = "opsd_observation"
_TRIAL_CALL = Call("opsd_tool", "{}")
_IMAGE_STAND_IN = "\ufdd4"  # a Unicode noncharacter

_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)
_CLOSES_CALL = re.compile("tool.?call|/", re.IGNORECASE)
_STRICT_CALL_ID = re.compile("[a-zA-Z0-9]{9}")  # Mistral's templates accept no other
_PRINTED_TEXT_PART = re.compile("""['"]type['"]: ?['"]text['"]""")
# A model may end a turn with any token of one set, although its template writes a fixed one for a past turn.
_LLAMA_ENDS = {"<|eot_id|>", "<|eom_id|>"}
_EQUIVALENT_ENDS = (_LLAMA_ENDS, {"<|return|>", "<|call|>", "<|end|>"})
_LONGEST_OVERLAP = 32  # how many of a turn's last ids may already spell the start of the join


@dataclass(frozen=True)
class _JoinLayout:
    """What a chat template writes between the anchor in a dummy turn and the observation that follows it.

    Attributes:
        dialect: The dialect in which to render the dummy chat.
        chat: The dummy chat, up to and including the turn that stands in for the sampled one.
        call_closing: The text from the anchor to the end of the turn's last call, which the model generates itself.
        before_observation: The text from there to the observation's content.
        end_tokens: The tokens at the start of `before_observation` that end the turn. Cohere's template writes two,
            and a plain-text template none.
    """

    dialect: Dialect
    chat: View
    call_closing: str
    before_observation: str
    end_tokens: tuple[str, ...]


def write_observation(family: Family, view: View, exchange: Exchange) -> str:
    """Render the text between a turn's sampled ids and the start of the model's next turn.

    It consists of the end of the turn, unless the model sampled that, the escaped observation, and the generation
    prompt. `view` is the chat that opened the episode.
    """
    observation = exchange.observation
    assert observation is not None
    if observation.images and "image" not in family.modalities:
        raise UserError("the observation holds an image, and the model takes no images")

    messages = [escape_message_tags(family, message) for message in observation.messages]
    calls = _dummy_calls(family, exchange.reply.calls, messages)
    layout = _join_layout(family, _dummy_question(family, view), calls)
    join = _render_join(family, layout, messages or [Message("user", ("",))])
    join = _remove_sampled_end(family, layout, join, exchange.ids)
    # The model needs at least one new token to continue from, even if the template writes nothing.
    return join or "\n"


def check_joins(family: Family, view: View = TRIAL_VIEW) -> None:
    """Raise a `UserError` if the chat template cannot render observations in an episode that opens with `view`."""
    question = _dummy_question(family, view)
    _join_layout(family, question, ())
    if view.tools and dialect_of(family).writes_calls:
        _join_layout(family, question, (_TRIAL_CALL,))


def end_of_call_ids(family: Family) -> list[int]:
    """Return the ids of the tokens that can end a turn of tool calls, or none if the template renders no calls."""
    if not dialect_of(family).writes_calls:
        return []
    try:
        layout = _join_layout(family, TRIAL_VIEW, (_TRIAL_CALL,))
    except UserError:  # only a run with episodes needs joins, and such a run has already called `check_joins`
        return []

    end_tokens = layout.end_tokens[:1]
    if _LLAMA_ENDS.intersection(end_tokens):
        end_tokens = tuple(sorted(_LLAMA_ENDS))
    added_vocab = family.tokenizer.get_added_vocab()
    return [added_vocab[token] for token in end_tokens if token in added_vocab]


def _dummy_question(family: Family, view: View) -> View:
    """Reduce a view to a trial question, keeping only what can affect how later turns are rendered.

    That is the system turn, which may turn thinking on or off, and the tools, which may select another template.
    """
    first_turn = view.messages[0]
    system_turns = []
    if first_turn.role == "system":
        system_turns.append(Message("system", (first_turn.text,)))
    tools = view.tools if dialect_of(family).takes_tools else ""
    return View((*system_turns, *TRIAL_VIEW.messages), (), tools=tools)


def _dummy_calls(family: Family, calls: Sequence[Call], messages: Sequence[Message]) -> tuple[Call, ...]:
    """Return the calls that a dummy turn must make so that the tool results in `messages` render correctly.

    They have the names and ids of the sampled `calls`, which templates copy into the results' headers, and no
    arguments. If the turn made no calls, one is invented for each result.
    """
    dialect = dialect_of(family)
    results = [message for message in messages if message.role == "tool"]
    if not (results and dialect.writes_calls):
        return ()

    if calls:
        dummy_calls = [Call(escape_tags(family, call.name), "{}", escape_tags(family, call.id)) for call in calls]
    else:
        dummy_calls = [Call(result.tool_name or _TRIAL_CALL.name, "{}") for result in results]
    if not dialect.writes_several_calls:
        return (dummy_calls[0],)
    return tuple(dummy_calls)


@lru_cache(maxsize=1024)
def _join_layout(family: Family, question: View, calls: tuple[Call, ...]) -> _JoinLayout:
    """Find what the chat template writes between an assistant turn and the next observation, by rendering a dummy chat.

    The dummy turn follows `question`. It makes `calls` and is answered by tool results, or without calls, it is a text
    that is answered by the user.

    Raises:
        UserError: If the template does not render both the turn and the observation.
    """
    dialect = dialect_of(family)
    if calls:
        anchored_call = replace(calls[-1], arguments=json.dumps({"key": _ANCHOR}))
        turn = Message("assistant", ("",), calls=(*calls[:-1], anchored_call))
        observation = [Message("tool", (_TRIAL_TEXT,))] * len(calls)
        if all(_STRICT_CALL_ID.fullmatch(call.id) for call in calls):  # any template accepts these ids as they are
            dialect = replace(dialect, takes_any_call_id=True)
    else:
        turn = Message("assistant", (_ANCHOR,))
        observation = [Message("user", (_TRIAL_TEXT,))]
    chat = replace(question, messages=(*question.messages, turn))

    with_observation = _render_after_anchor(family, dialect, chat, observation)
    if calls and _PRINTED_TEXT_PART.search(with_observation):  # the template expects a string, and printed the list
        dialect = replace(dialect, results_as_text=True)
        with_observation = _render_after_anchor(family, dialect, chat, observation)
    if _TRIAL_TEXT not in with_observation:
        missing_turn = "its results" if calls else "a turn of the user"
        raise UserError(
            f"the chat template does not write a reply and then {missing_turn}, so "
            "it cannot join the turns of an episode. Give the model another, as processor.chat_template."
        )

    # What is rendered both with and without an observation belongs to the turn itself.
    up_to_observation, _, _ = with_observation.partition(_TRIAL_TEXT)
    without_observation = _render_after_anchor(family, dialect, chat, [])
    rest_of_turn = _common_prefix_pieces(without_observation, up_to_observation)
    call_closing = _call_closing(family, question, rest_of_turn) if calls else ""
    before_observation = up_to_observation.removeprefix(call_closing)

    end_tokens = _leading_markup_tokens(family, "".join(rest_of_turn).removeprefix(call_closing))
    if not end_tokens:  # GLM's template writes no end of turn, and its model stops at the token that opens the next
        end_tokens = _leading_markup_tokens(family, before_observation)[:1]
    return _JoinLayout(dialect, chat, call_closing, before_observation, end_tokens)


def _render_after_anchor(family: Family, dialect: Dialect, chat: View, observation: Sequence[Message]) -> str:
    """Render a dummy chat followed by `observation`, and return the text after the anchor in the chat's last turn.

    The generation prompt is added unless `observation` is empty.
    """
    full_chat = replace(chat, messages=(*chat.messages, *observation))
    rendered = render_in_dialect(family, dialect, full_chat, add_generation_prompt=bool(observation))
    _, _, after_anchor = rendered.partition(_ANCHOR)
    return after_anchor


def _common_prefix_pieces(first: str, second: str) -> list[str]:
    """Return the common prefix of two texts as a list of whole tags and single characters, so that no tag is cut."""
    pieces = []
    for piece, other_piece in zip(_TAG_OR_CHARACTER.findall(first), _TAG_OR_CHARACTER.findall(second), strict=False):
        if piece != other_piece:
            break
        pieces.append(piece)
    return pieces


def _call_closing(family: Family, question: View, rest_of_turn: list[str]) -> str:
    """Return the text that closes a dummy turn's last tool call, without the token that ends the turn.

    `rest_of_turn` has the tags and characters from the anchor in that call's arguments to the end of the turn.
    """
    text_turn_layout = _join_layout(family, question, ())
    for end_token in text_turn_layout.end_tokens:
        if end_token in rest_of_turn:
            return "".join(rest_of_turn[: rest_of_turn.index(end_token)])

    # A turn of calls may end with a different token than a turn of text, as gpt-oss's does with <|call|>.
    closing = "".join(rest_of_turn).rstrip()
    last_piece = _TAG_OR_CHARACTER.findall(closing)[-1] if closing else ""
    if _leading_markup_tokens(family, last_piece) and not _CLOSES_CALL.search(last_piece):
        return closing.removesuffix(last_piece)
    return closing


def _leading_markup_tokens(family: Family, text: str) -> tuple[str, ...]:
    """Return the run of tag-like added tokens, such as <|im_end|>, that opens a text after any white space."""
    added_tokens = family.tokenizer.added_tokens_decoder
    tokens = []
    for token_id in tokenize(family, text.lstrip()):
        if token_id not in added_tokens or not MARKUP.fullmatch(added_tokens[token_id].content):
            break
        tokens.append(added_tokens[token_id].content)
    return tuple(tokens)


def _render_join(family: Family, layout: _JoinLayout, messages: Sequence[Message]) -> str:
    """Render everything after a turn's text and calls: the end of the turn, `messages`, and the generation prompt."""
    turn_has_calls = bool(layout.chat.messages[-1].calls)
    has_images = any(message.slots for message in messages)
    if turn_has_calls and has_images and not _renders_result_images(family, layout):
        # The images pass through the template as text, and get their markers afterwards.
        text_messages = [_replace_images_with_stand_ins(message) for message in messages]
        join = _render_join(family, layout, text_messages)
        return join.replace(_IMAGE_STAND_IN, _image_marker(family))

    after_anchor = _render_after_anchor(family, layout.dialect, layout.chat, messages)
    return after_anchor.removeprefix(layout.call_closing)


@lru_cache(maxsize=64)
def _renders_result_images(family: Family, layout: _JoinLayout) -> bool:
    """Return whether the chat template writes an image marker for an image in a tool result."""
    call_count = len(layout.chat.messages[-1].calls)
    results = [Message("tool", (ImageSlot(), _TRIAL_TEXT))] * call_count
    try:
        rendered = _render_after_anchor(family, layout.dialect, layout.chat, results)
    except UserError:
        return False
    return _TRIAL_TEXT in rendered and family.count_markers(rendered, tokenize(family, rendered)) == call_count


def _replace_images_with_stand_ins(message: Message) -> Message:
    """Join a message's parts into one text, with a stand-in character in the place of each image."""
    text = "".join(part if isinstance(part, str) else _IMAGE_STAND_IN for part in message.parts)
    return replace(message, parts=(text,))


@lru_cache(maxsize=16)
def _image_marker(family: Family) -> str:
    """Return the text that the chat template writes for an image, by rendering a question with one and without."""
    dialect = dialect_of(family)
    text_question = Message("user", (_ANCHOR,))
    image_question = Message("user", (ImageSlot(), _ANCHOR))
    without_image = render_in_dialect(family, dialect, View((text_question,), ()))
    with_image = render_in_dialect(family, dialect, View((image_question,), ()))
    prefix, _, suffix = without_image.partition(_ANCHOR)
    return with_image.removeprefix(prefix).removesuffix(suffix).replace(_ANCHOR, "")


def _remove_sampled_end(family: Family, layout: _JoinLayout, join: str, sampled_ids: Completion) -> str:
    """Remove the end of the turn from the start of `join` if the model has already sampled it.

    A turn that stopped in any other way, such as at the length limit, still needs the template's ending.
    """
    if layout.end_tokens:
        last_token = family.tokenizer.convert_ids_to_tokens(sampled_ids[-1])
        equivalent_tokens = next((tokens for tokens in _EQUIVALENT_ENDS if last_token in tokens), {last_token})
        for end_token in layout.end_tokens:
            if end_token in equivalent_tokens:
                return join.partition(end_token)[2]
        return join

    # Where plain text separates the turns, the stop string is often the start of that text. Drop the longest overlap.
    sampled_ending = family.tokenizer.decode(sampled_ids[-_LONGEST_OVERLAP:])
    for length in range(len(layout.before_observation), 0, -1):
        if sampled_ending.endswith(join[:length]):
            return join[length:]
    return join
