"""Writes what joins two turns of an episode, without writing any earlier turn again.

The template writes a dummy chat: a question, a turn that stands for the sampled one, and the observation. The join is
all that follows that turn. It is found from an anchor inside the turn, and not by comparing the chat's start, which
many templates write otherwise once a turn is no longer the last.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from opsd.errors import UserError
from opsd.models.chat.dialect import Dialect, dialect_of
from opsd.models.chat.escaping import as_letters, message_as_letters
from opsd.models.chat.fitting import write_in_dialect
from opsd.models.chat.template import TRIAL_VIEW, tokenize
from opsd.models.control_tokens import MARKUP
from opsd.models.families.base import Family
from opsd.types import Call, Completion, Exchange, ImageSlot, Message, View

_ANCHOR = "opsd7c1f09e4b2d6"  # in ASCII, since a template may write a call's arguments with escapes
_TRIAL_TEXT = "opsd_observation"
_TRIAL_CALL = Call("opsd_tool", "{}")
_IMAGE_STAND_IN = "\ufdd4"

_TAG_OR_LETTER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|.", re.DOTALL)
_CLOSES_CALL = re.compile("tool.?call|/", re.IGNORECASE)
_STRICT_CALL_ID = re.compile("[a-zA-Z0-9]{9}")  # Mistral's templates take no other
# A model ends a turn with any one of these, though its template writes a given one once the turn is in the past.
_LLAMA_ENDS = {"<|eot_id|>", "<|eom_id|>"}
_EQUAL_ENDS = (_LLAMA_ENDS, {"<|return|>", "<|call|>", "<|end|>"})
_LONGEST_OVERLAP = 32  # ids


@dataclass(frozen=True)
class _Frame:
    """What a template writes between the anchor and an observation."""

    dialect: Dialect
    chat: View  # the dummy chat, up to the turn that stands for the sampled one
    call_closing: str  # from the anchor to the end of the turn's last call, which the model writes itself
    before_observation: str  # from there on
    # The tokens at the start of that which end the turn. Cohere's template writes two, and a bare one none.
    ends: tuple[str, ...]


def write_observation(family: Family, view: View, exchange: Exchange) -> str:
    """Write the text that follows a turn's sampled ids, up to where the model goes on."""
    observation = exchange.observation
    assert observation is not None
    if observation.images and "image" not in family.takes:
        raise UserError("the observation holds an image, and the model takes no images")
    messages = [message_as_letters(family, message) for message in observation.messages]
    calls = _answered_calls(family, exchange.reply.calls, messages)
    frame = _frame(family, _dummy_question(family, view), calls)
    following = _after_turn(family, frame, messages or [Message("user", ("",))])
    # A model needs something to read before it goes on, even from a template that writes nothing of its own.
    return _without_sampled_end(family, frame, following, exchange.ids) or "\n"


def check_joins(family: Family, view: View = TRIAL_VIEW) -> None:
    """Raise a `UserError` if the model's template cannot join the turns of an episode that begins with this view."""
    question = _dummy_question(family, view)
    _frame(family, question, ())
    if view.tools and dialect_of(family).writes_calls:
        _frame(family, question, (_TRIAL_CALL,))


def end_of_call_ids(family: Family) -> list[int]:
    """Return the tokens with which a model ends a turn of calls, if its template has a place for calls."""
    if not dialect_of(family).writes_calls:
        return []
    try:
        ends = _frame(family, TRIAL_VIEW, (_TRIAL_CALL,)).ends[:1]
    except UserError:  # only a run with episodes needs the joins, and that one has checked them
        return []
    if _LLAMA_ENDS.intersection(ends):
        ends = tuple(sorted(_LLAMA_ENDS))
    added = family.tokenizer.get_added_vocab()
    return [added[end] for end in ends if end in added]


def _dummy_question(family: Family, view: View) -> View:
    """Keep of a prompt what can change a later turn: a system turn may set the thinking, and tools pick a template."""
    first = view.messages[0]
    system = (Message("system", (first.text,)),) if first.role == "system" else ()
    tools = view.tools if dialect_of(family).takes_tools else ""
    return View((*system, *TRIAL_VIEW.messages), (), tools=tools)


def _answered_calls(family: Family, calls: Sequence[Call], messages: Sequence[Message]) -> tuple[Call, ...]:
    """Return the calls that the dummy turn makes. Templates copy their names and ids into the results' headers."""
    dialect = dialect_of(family)
    results = [message for message in messages if message.role == "tool"]
    if not (results and dialect.writes_calls):
        return ()
    named = [Call(as_letters(family, call.name), "{}", as_letters(family, call.id)) for call in calls]
    named = named or [Call(result.tool_name or _TRIAL_CALL.name, "{}") for result in results]
    return tuple(named if dialect.writes_several_calls else named[:1])


@lru_cache(maxsize=1024)
def _frame(family: Family, question: View, calls: tuple[Call, ...]) -> _Frame:
    dialect = dialect_of(family)
    turn = Message("assistant", (_ANCHOR,))
    trial = Message("user", (_TRIAL_TEXT,))
    if calls:
        anchored_call = replace(calls[-1], arguments=json.dumps({"key": _ANCHOR}))
        turn = Message("assistant", ("",), calls=(*calls[:-1], anchored_call))
        trial = Message("tool", (_TRIAL_TEXT,))
        if all(_STRICT_CALL_ID.fullmatch(call.id) for call in calls):
            dialect = replace(dialect, takes_any_call_id=True)
    chat = replace(question, messages=(*question.messages, turn))
    trials = [trial] * max(len(calls), 1)

    answered = _after_anchor(family, dialect, chat, trials)
    if calls and re.search("""['"]type['"]: ?['"]text['"]""", answered):  # it has printed the list of parts itself
        dialect = replace(dialect, results_as_text=True)
        answered = _after_anchor(family, dialect, chat, trials)
    if _TRIAL_TEXT not in answered:
        raise UserError(
            f"the chat template does not write a reply and then {'its results' if calls else 'a turn of the user'}, so "
            "it cannot join the turns of an episode. Give the model another, as processor.chat_template."
        )
    answered = answered.partition(_TRIAL_TEXT)[0]
    shared = _shared_pieces(_after_anchor(family, dialect, chat, []), answered)
    call_closing = _call_closing(family, question, shared) if calls else ""
    before_observation = answered.removeprefix(call_closing)
    # GLM's template writes no end. Its model stops at the token that opens the next turn.
    ends = _leading_tokens(family, "".join(shared).removeprefix(call_closing))
    ends = ends or _leading_tokens(family, before_observation)[:1]
    return _Frame(dialect, chat, call_closing, before_observation, ends)


def _after_anchor(family: Family, dialect: Dialect, chat: View, observed: Sequence[Message]) -> str:
    """Write the dummy chat with these messages, if any, and return what follows the anchor."""
    whole = replace(chat, messages=(*chat.messages, *observed))
    return write_in_dialect(family, dialect, whole, add_generation_prompt=bool(observed)).partition(_ANCHOR)[2]


def _shared_pieces(first: str, second: str) -> list[str]:
    """Return the tags and letters with which two texts begin."""
    pairs = zip(_TAG_OR_LETTER.findall(first), _TAG_OR_LETTER.findall(second), strict=False)
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _call_closing(family: Family, question: View, shared: list[str]) -> str:
    """Return what closes the last call: what a chat has with and without the results, up to the end of the turn."""
    for end in _frame(family, question, ()).ends:
        if end in shared:
            return "".join(shared[: shared.index(end)])
    closing = "".join(shared).rstrip()
    last_piece = _TAG_OR_LETTER.findall(closing)[-1] if closing else ""
    if _leading_tokens(family, last_piece) and not _CLOSES_CALL.search(last_piece):  # as gpt-oss's <|call|>
        return closing.removesuffix(last_piece)
    return closing


def _leading_tokens(family: Family, text: str) -> tuple[str, ...]:
    """Return the added tokens with which a text begins, after any white space."""
    added = family.tokenizer.added_tokens_decoder
    tokens = (added[number].content for number in takewhile(added.__contains__, tokenize(family, text.lstrip())))
    return tuple(takewhile(MARKUP.fullmatch, tokens))


def _after_turn(family: Family, frame: _Frame, messages: Sequence[Message]) -> str:
    """Write all that follows the words and calls of the turn."""
    if (
        frame.chat.messages[-1].calls
        and any(message.slots for message in messages)
        and not _shows_images(family, frame)
    ):
        written = _after_turn(family, frame, [_with_stand_ins(message) for message in messages])
        return written.replace(_IMAGE_STAND_IN, _image_marker(family))
    return _after_anchor(family, frame.dialect, frame.chat, messages).removeprefix(frame.call_closing)


@lru_cache(maxsize=64)
def _shows_images(family: Family, frame: _Frame) -> bool:
    """Return whether the template writes the image of a result."""
    results = [Message("tool", (ImageSlot(), _TRIAL_TEXT))] * len(frame.chat.messages[-1].calls)
    try:
        written = _after_anchor(family, frame.dialect, frame.chat, results)
    except UserError:
        return False
    return _TRIAL_TEXT in written and family.count_markers(written, tokenize(family, written)) == len(results)


def _with_stand_ins(message: Message) -> Message:
    text = "".join(part if isinstance(part, str) else _IMAGE_STAND_IN for part in message.parts)
    return replace(message, parts=(text,))


@lru_cache(maxsize=16)
def _image_marker(family: Family) -> str:
    """Return what the template writes for an image in a question."""
    dialect = dialect_of(family)
    plain = write_in_dialect(family, dialect, View((Message("user", (_ANCHOR,)),), ()))
    illustrated = write_in_dialect(family, dialect, View((Message("user", (ImageSlot(), _ANCHOR)),), ()))
    before, _, after = plain.partition(_ANCHOR)
    return illustrated.removeprefix(before).removesuffix(after).replace(_ANCHOR, "")


def _without_sampled_end(family: Family, frame: _Frame, following: str, sampled: Completion) -> str:
    """Drop the end of the turn if the model has written it. A turn that stopped in any other way still needs it."""
    if frame.ends:
        last_token = family.tokenizer.convert_ids_to_tokens(sampled[-1])
        equals = next((ends for ends in _EQUAL_ENDS if last_token in ends), {last_token})
        return next((following.partition(end)[2] for end in frame.ends if end in equals), following)
    # Where turns are set apart by plain text, a stop string is often the start of that text.
    ending = family.tokenizer.decode(sampled[-_LONGEST_OVERLAP:])
    lengths = range(len(frame.before_observation), -1, -1)
    return following[next(length for length in lengths if ending.endswith(following[:length])) :]
