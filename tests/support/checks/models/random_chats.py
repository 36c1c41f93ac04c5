"""Writes random chats in a layout, reads them back, and looks for each of their pieces in what a model is given."""

import json
import random
import re

from opsd.data import as_native_json
from opsd.errors import UserError
from opsd.models import demonstration_ids, render_prompt
from tests.support.chat_layouts import TOOLS, Reply, openai_functions, random_chat
from tests.support.files import write_rows
from tests.support.parts import read_examples

_OWN_WORD = re.compile(r"[a-z]*\d{3}")


def read_back(layout, seeds, folder):
    """Return each reply of the random chats with the turns before it, and the example that was read for it."""
    most_calls = 1 if layout is openai_functions else 2
    chats = [random_chat(random.Random(seed), most_calls) for seed in seeds]
    examples = read_examples(write_rows(folder / "rows.jsonl", [layout(chat) for chat in chats]), turns="all")
    replies = [(chat[:index], turn) for chat in chats for index, turn in enumerate(chat) if isinstance(turn, Reply)]
    return [(*reply, example) for reply, example in zip(replies, examples, strict=True)]


def assert_read_as_written(cases, folder):
    """Check the normal form of every turn, and that `opsd convert` prints rows that read the same."""
    for earlier_turns, reply, example in cases:
        expected = [form for turn in earlier_turns for form in _expected_forms(turn)]
        assert list(map(_form, example.student.messages)) == expected
        assert _form(example.demonstration) == _expected_forms(reply)[0]
        assert json.loads(example.student.tools) == TOOLS

    examples = [example for _, _, example in cases]
    converted_rows = [json.loads(as_native_json(example)) for example in examples]
    converted = read_examples(write_rows(folder / "converted.jsonl", converted_rows))
    for example, copy in zip(examples, converted, strict=True):
        assert copy.student == example.student
        assert copy.demonstration == example.demonstration
        assert copy.answers == example.answers


def count_refusals(cases, family):
    """Check that each prompt and target has all of its pieces, or is refused for a cause that the chat has."""
    refusals = 0
    for earlier_turns, reply, example in cases:
        try:
            prompt = render_prompt(family, example.student)
            target = family.tokenizer.decode(demonstration_ids(family, example))
        except UserError as error:
            _assert_true_cause(str(error), [*earlier_turns, reply])
            refusals += 1
            continue
        _assert_target_is_whole(target, reply)
        _assert_prompt_is_whole(prompt, earlier_turns)
        assert all(tool["function"]["description"] in prompt for tool in TOOLS)
    return refusals


def _form(message):
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
    return message.role, (message.thought or "").strip(), message.text.strip(), calls


def _expected_forms(turn):
    if isinstance(turn, str):
        return [("user", "", turn, [])]
    calls = [(use.name, use.arguments) for use in turn.uses]
    results = [("tool", "", use.result, []) for use in turn.uses]
    return [("assistant", turn.thought, turn.text, calls), *results]


def _assert_target_is_whole(target, reply):
    for piece in filter(None, [reply.thought, reply.text]):
        assert target.count(piece) == 1, (piece, target)
    if reply.thought and reply.text:
        assert target.index(reply.thought) < target.index(reply.text)
    _assert_has_calls(target, reply.uses)


def _assert_prompt_is_whole(prompt, turns):
    """Old thoughts are the template's to drop, and so are the words beside an old call, which gpt-oss takes for one."""
    for turn in turns:
        if isinstance(turn, str):
            own_words = _OWN_WORD.findall(turn)
        else:
            _assert_has_calls(prompt, turn.uses)
            texts = [use.result for use in turn.uses] or [turn.text]
            own_words = _OWN_WORD.findall(" ".join(texts))
        assert all(word in prompt for word in own_words), (own_words, prompt)


def _assert_has_calls(text, uses):
    """Each template escapes values in its own way, so a value is known by its first word."""
    for use in uses:
        values = _OWN_WORD.findall(json.dumps(use.arguments, ensure_ascii=False))
        assert all(word in text for word in [use.name, *use.arguments, *values]), (use, text)


def _assert_true_cause(message, turns):
    replies = [turn for turn in turns if isinstance(turn, Reply)]
    if "a place for only one" in message:
        assert any(len(reply.uses) > 1 for reply in replies)
    else:
        assert "words beside a tool call" in message
        assert any(reply.uses and reply.text for reply in replies)
