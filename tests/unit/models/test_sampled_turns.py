"""Reading a sampled turn as its thought, words and calls."""

import json
from dataclasses import replace

import pytest

from opsd.errors import UserError
from opsd.models import decode_replies, decode_turn, encode
from opsd.models.chat.template import tokenize
from opsd.types import Call, FinishReason, Message, Trajectory
from tests.support.chat_templates import published_template
from tests.support.joins import VIEW, family_like_published, join_after, turn_of, user_turn

TIDE = Call("tide", '{"port": "Cork"}')
TAGGED = '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}</tool_call>'


@pytest.fixture(scope="module")
def family_for(tmp_path_factory):
    families = {}

    def opened(name):
        if name not in families:
            families[name] = family_like_published(published_template(name), tmp_path_factory.mktemp(name))
        return families[name]

    return opened


def trajectory(family, sampled):
    return Trajectory.unmasked(tuple(tokenize(family, sampled)), FinishReason.STOP_ID)


@pytest.mark.parametrize(
    ("sampled", "thought", "words", "calls"),
    [
        (f"<think>\nHm.\n</think>\n\nI look.\n{TAGGED}", "Hm.", "I look.", (TIDE,)),
        (f"<think>{TAGGED}</think>No.", TAGGED, "No.", ()),
        (f"<think>{TAGGED}", TAGGED, "", ()),
        (f"Hm. {TAGGED}\n</think>No.", f"Hm. {TAGGED}", "No.", ()),
        (TAGGED.replace("Cork", "a</think>b<think>"), None, "", (Call("tide", '{"port": "a</think>b<think>"}'),)),
        ('<tool_call>{"name": "wind"}</tool_call>', None, "", (Call("wind", "{}"),)),
    ],
)
def test_a_turn_is_divided_and_a_call_inside_a_thought_is_none(family_for, sampled, thought, words, calls):
    exchange = turn_of(family_for("qwen3"), sampled + "<|im_end|>")
    assert exchange.reply == Message("assistant", (words,), thought, calls)
    assert exchange.text == sampled


@pytest.mark.parametrize(
    ("broken", "name", "problem"),
    [
        ('<tool_call>{"name": "wind", "arguments": {"port": }}</tool_call>', "wind", "not valid JSON"),
        ('<tool_call>{"name": "wind", "arguments": "Cork"}</tool_call>', "wind", "must be an object"),
        ('<tool_call>{"name": "wind", "port": "Cork"}</tool_call>', "wind", "must be an object"),
        ('<tool_call>{"name": 7, "arguments": {}}</tool_call>', "unknown", '"name"'),
        ('<tool_call>{"name": "wind", "arguments": {"port": "\\ud83d"}}</tool_call>', "wind", "not valid JSON"),
        ('<tool_call>{"name": "wind", "arguments": {}}', "wind", "not closed"),
        ("<tool_call></tool_call>", "unknown", "not valid JSON"),
        ("<tool_call>" + "[" * 5000 + "</tool_call>", "unknown", "malformed"),
    ],
    ids=range(8),
)
def test_a_broken_call_has_a_problem_and_spoils_no_other(family_for, broken, name, problem):
    first, second, third = turn_of(family_for("smollm2"), TAGGED + broken + TAGGED).reply.calls
    assert first == third == TIDE
    assert (second.name, second.arguments) == (name, "{}")
    assert problem in second.problem


def test_without_tools_nothing_is_a_call(family_for):
    exchange = turn_of(family_for("qwen3"), TAGGED, replace(VIEW, tools=""))
    assert exchange.reply == Message("assistant", (TAGGED,))


def test_xml_arguments_get_their_types_from_the_schema_and_none_is_skipped(family_for):
    family = family_for("qwen3_5_nothink")
    code = "<parameter=code>\n  12\n\n</parameter>\n"
    days = "<parameter=days>\n12\n</parameter>\n"
    sampled = f"<tool_call>\n<function=tide>\n{code}{days}</function>\n</tool_call>"
    (call,) = turn_of(family, sampled).reply.calls
    assert json.loads(call.arguments) == {"code": "  12\n", "days": 12}
    (call,) = turn_of(family, sampled.replace("</parameter>", "", 1)).reply.calls
    assert "not in its tags" in call.problem


@pytest.mark.parametrize(
    ("name", "sampled"),
    [
        ("gemma4_v9", '<|channel>thought\nHm.<channel|><|tool_call>call:tide{port:<|"|>Cork<|"|>}<tool_call|>'),
        ("mistral_large_4", '[THINK]Hm.[/THINK][TOOL_CALLS]tide[ARGS]{"port": "Cork"}<|im_end|>'),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
            '<|constrain|>json<|message|>{"port": "Cork"}<|call|>',
        ),
    ],
    ids=["gemma", "mistral", "gptoss"],
)
def test_graders_read_a_call_whose_marks_are_control_tokens_as_json(family_for, name, sampled):
    family = family_for(name).with_template_kwargs({"enable_thinking": True})
    exchange = turn_of(family, sampled)
    assert exchange.reply == Message("assistant", ("",), "Hm.", (TIDE,))
    assert exchange.text.endswith("Hm.</think>" + TAGGED)
    assert decode_replies(family, VIEW, encode(family, VIEW), [trajectory(family, sampled)]).texts == [exchange.text]


def test_a_later_turn_has_the_opening_that_the_join_gave_it_and_not_the_prefill(family_for):
    family = family_for("qwen3_5_think")
    view = replace(VIEW, prefill="Well")
    join = join_after(family, "A<|im_end|>", user_turn("Go"), view=view)
    exchange = decode_turn(family, view, join, trajectory(family, "Hm.\n</think>\n\nSix.<|im_end|>"), is_first=False)
    assert exchange.text == "<think>\nHm.\n</think>\n\nSix."
    assert turn_of(family, ", six.", view).text == "Well, six."


def test_llama_answers_in_json_without_making_a_call(family_for):
    assert not turn_of(family_for("llama3_1"), '{"name": "Cork", "tide": 6}<|eot_id|>').reply.calls


def test_an_unknown_form_is_refused_unless_the_tokenizer_describes_it(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<|run|>{{ call.function.name }} {{ call.function.arguments | tojson }}<|done|>{% endfor %}"
        "<|im_end|>{% endfor %}"
    )
    sampled = '<|run|>tide {"port": "Cork"}<|done|><|im_end|>'
    with pytest.raises(UserError, match="response_template"):
        turn_of(family_like_published(template, tmp_path / "bare"), sampled)

    field = {"open_pattern": r"<\|run\|>(?P<name>\w+) ", "close": "<|done|>", "content": "json", "repeats": True}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    described = {"start_anchor": "<|im_end|>", "fields": {"tool_calls": field}}
    family = family_like_published(template, tmp_path / "described", response_template=described)
    assert turn_of(family, sampled).reply.calls == (TIDE,)
