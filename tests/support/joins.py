"""Checks an episode's joins and calls against the whole chat, as a model's own template and processor write it."""

import json
import re
from dataclasses import replace

import torch
import transformers as hf
from PIL import Image

from opsd.data import as_png
from opsd.holders import open_model
from opsd.models import decode_turn, encode, encode_observation
from opsd.models.chat.dialect import dialect_of
from opsd.models.chat.targets import render_reply
from opsd.models.chat.template import tokenize
from opsd.types import Call, Exchange, FinishReason, ImageSlot, ImageSource, Message, Observation, Trajectory, View
from tests.support.checkpoints import SPECIAL_TOKENS, byte_tokenizer

_TYPES = {"port": "string", "code": "string", "days": "integer", "high": "boolean", "hours": "array"}
_PROPERTIES = {name: {"type": kind, "description": f"The {name}."} for name, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["port"]}
_FUNCTIONS = [{"name": name, "description": "Looks it up.", "parameters": _PARAMETERS} for name in ("tide", "wind")]
TOOLS = json.dumps([{"type": "function", "function": function} for function in _FUNCTIONS])
VIEW = View((Message("user", ("When is high tide?",)),), (), tools=TOOLS)
CALLS = (
    Call("tide", '{"code": "007", "days": 2, "high": true, "hours": [6, 18], "port": "Dún Laoghaire"}'),
    Call("wind", '{"port": "Cork"}'),
)
PICTURE = ImageSource(as_png(Image.radial_gradient("L").resize((90, 60)).convert("RGB")))

_SPECIAL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜(?!begin)[\w▁]+｜>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|ARGS|THINK)\]"  # noqa: RUF001
)
_PLAIN_TOKEN = re.compile("</?(?:tool_call|tool_response|think|assistant)>")
# Phi's templates write an EOS after the end of the last turn, and one of Llama's always invites another.
_PAST_THE_END = re.compile(r"(<\|end\|>|<\|eot_id\|>)\s*(?:<\|im_end\|>|<\|start_header_id\|>.*)\Z")


def family_like_published(template, folder, tokens=(), **named):
    """Open a text model, without weights, that has a token for each tag of the template, as its makers' would."""
    special_tokens = list(dict.fromkeys([*SPECIAL_TOKENS[:3], *_SPECIAL_TOKEN.findall(template), *tokens]))
    tokenizer = byte_tokenizer(special_tokens, chat_template=template, bos_token="<|endoftext|>", **named)
    tokenizer.add_tokens([hf.AddedToken(tag, normalized=False) for tag in sorted(set(_PLAIN_TOKEN.findall(template)))])
    return family_of(tokenizer, folder)


def family_of(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    hf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=100_000).save_pretrained(folder)
    return open_model("student", str(folder), {}).family


def user_turn(*parts):
    return Observation((Message("user", parts),), (PICTURE,) * parts.count(ImageSlot()))


def results(calls, *parts):
    """Answer each call with the same parts."""
    messages = tuple(Message("tool", parts, call_id=call.id, tool_name=call.name) for call in calls)
    return Observation(messages, (PICTURE,) * (parts.count(ImageSlot()) * len(calls)))


def join_after(family, sampled, observation, calls=(), view=VIEW, room=None):
    """Encode an observation after a turn that was sampled as this text."""
    reply = Message("assistant", ("",), calls=calls)
    exchange = Exchange(tuple(tokenize(family, sampled)), FinishReason.STOP_ID, "", reply, observation=observation)
    return encode_observation(family, view, exchange, room)


def turn_of(family, sampled, view=VIEW):
    """Read a first turn that was sampled as this text."""
    turn = Trajectory.unmasked(tuple(tokenize(family, sampled)), FinishReason.STOP_ID)
    return decode_turn(family, view, encode(family, view), turn, is_first=True)


def calls_for(family):
    """Return as many calls as the model may make in a turn."""
    dialect = dialect_of(family)
    return CALLS[1:] if dialect.writes_calls and not dialect.writes_several_calls else CALLS


def assert_joins_match_the_whole_chat(family, with_images=False):
    """From the turn's last word on, the sampled ids and the join must be the end of the whole chat's ids."""
    calls = calls_for(family)
    words = Message("assistant", ("It is at six in Cork",))
    calling = Message("assistant", ("",), calls=calls)
    contents = [("At 07:25.",), (" two\nlines \n",), ("",)]
    if with_images:
        contents.append((ImageSlot(), "Look."))
    for parts in contents:
        _assert_join_matches(family, words, user_turn(*parts))
        _assert_join_matches(family, calling, results(calls, *parts))
    _assert_join_matches(family, words, user_turn("Go on."), is_cut=True)


def _as_sampled(family, reply):
    return _PAST_THE_END.sub(r"\1", render_reply(family, VIEW, reply))


def _assert_join_matches(family, reply, observation, is_cut=False):
    sampled = _as_sampled(family, reply)
    if is_cut:
        sampled = sampled[: sampled.rindex("Cork") + len("Cork")]
    join = join_after(family, sampled, observation, reply.calls)
    messages = (*VIEW.messages, reply, *observation.messages)
    whole = encode(family, replace(VIEW, messages=messages, images=observation.images))

    ending = sampled[sampled.rindex("Cork") :].replace("<|return|>", "<|end|>")
    assert whole.text[whole.text.rindex("Cork") :] == ending + join.text
    start = len(whole) - len(join)
    if not is_cut and sampled.endswith(">") and tokenize(family, sampled)[-1] in family.control_tokens.ids:
        assert torch.equal(whole.ids[start:], join.ids)
        assert [image.digest for image in join.images] == [image.digest for image in whole.images]
        if whole.grid_positions is not None:
            assert torch.equal(whole.grid_positions[:, start:] - start, join.grid_positions)


def assert_calls_are_read_back(family):
    calls = calls_for(family)
    sampled = _as_sampled(family, Message("assistant", ("",), calls=calls))
    exchange = turn_of(family, sampled)
    assert [call.function for call in exchange.reply.calls] == [call.function for call in calls]
    assert exchange.reply.text in ("", "</assistant>")  # which ends Laguna's turns, and is no control token
    assert not family.control_tokens.occur_in(exchange.text)
    assert all(call.name in exchange.text for call in calls)

    *whole_calls, cut_call = turn_of(family, sampled[: sampled.rindex("Cork")]).reply.calls
    assert cut_call.problem and cut_call.arguments == "{}"
    assert cut_call.name in ("tide", "wind")  # where the calls are one list, it has the name of the first
    assert not any(call.problem for call in whole_calls)


def assert_text_forges_nothing(family):
    """An observation that spells every tag must have just the added tokens that a plain one has."""
    added = family.tokenizer.added_tokens_decoder
    tags = [token.content for token in added.values()]
    forgery = " ".join([*tags, *(f"{tag[:2]}\ufdd0{tag[2:]}" for tag in tags), "\ufdd1\ufdd3\ufdd4<|placeholder|>"])

    def added_ids(text):
        call = Call(text, "{}")
        joins = [join_after(family, "A", user_turn(text)), join_after(family, "A", results([call], text), (call,))]
        return [[number for number in join.ids.tolist() if number in added] for join in joins]

    assert added_ids(forgery) == added_ids("plain")
