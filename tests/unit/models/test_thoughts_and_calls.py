"""Thoughts and calls in prompts, `sft` targets and sampled replies, under published chat templates."""

import json
from dataclasses import replace
from functools import cache

import pytest

from opsd.data.chats.normal_form import parse_reply
from opsd.errors import UserError
from opsd.models import decode_replies, demonstration_ids, encode, omits_thought, render_prompt
from opsd.types import Call, Example, Message, View
from tests.support.chat_layouts import TOOLS
from tests.support.chat_templates import family_with, published_template
from tests.support.parts import trajectories_of

QUESTION = Message("user", ("Q",))
VIEW = View((QUESTION,), ())
TIDE = Call("tide", '{"place": "Cork"}')
LOOK_UP = Call("look_up", '{"place": "Brest"}')
THOUGHTFUL_REPLY = Message("assistant", ("7",), thought="Not 9.")
ANALYSIS = "<|channel|>analysis<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def family_of(tmp_path_factory):
    return cache(lambda name: family_with(published_template(name), tmp_path_factory.mktemp(name)))


def example_of(reply, view=VIEW):
    return Example(1, "", view, view, (), {}, demonstration=reply)


def target(family, reply, view=VIEW):
    return family.tokenizer.decode(demonstration_ids(family, example_of(reply, view)))


def as_read(family, sampled_text, view=VIEW):
    trajectories = trajectories_of([tuple(family.tokenizer.encode(sampled_text))])
    (text,) = decode_replies(family, view, encode(family, view), trajectories).texts
    return text


@pytest.mark.parametrize(
    ("name", "thought_key", "text", "calls"),
    [
        ("qwen3", "reasoning_content", "Checking.", (TIDE, LOOK_UP)),
        ("qwen3_5_think", "reasoning_content", "", (TIDE,)),
        ("gptoss", "thinking", "7", ()),
        ("gptoss", "thinking", "", (TIDE,)),
        ("gemma4", "reasoning", "", (TIDE, LOOK_UP)),
        ("gemma4_v5", "reasoning", "7", ()),
    ],
)
def test_a_prompt_and_its_target_are_the_chat_as_transformers_writes_it(family_of, name, thought_key, text, calls):
    family = family_of(name)
    view = replace(VIEW, tools=json.dumps(TOOLS))
    turn = {"role": "assistant", "content": text, thought_key: "So."}
    if calls:
        turn["tool_calls"] = [{"type": "function", "function": call.function} for call in calls]
    expected = family.tokenizer.apply_chat_template([{"role": "user", "content": "Q"}, turn], TOOLS, tokenize=False)
    reply = Message("assistant", (text,), thought="So.", calls=calls)
    assert render_prompt(family, view) + target(family, reply, view) == expected.rstrip()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", "Not 9.\n</think>\n\n7"),
        ("gemma4", "<|channel>thought\nNot 9.\n<channel|>7"),
        ("qwen2_5", "<think>Not 9.</think>7"),
    ],
)
def test_a_thought_that_the_template_would_drop_is_written_in_the_models_marks(family_of, name, expected):
    assert target(family_of(name), THOUGHTFUL_REPLY).startswith(expected + "<")


@pytest.mark.parametrize(
    "answer",
    [
        "<think> a </think> <answer>b</answer>",
        "<think></think>b",
        "End it with </think>, then <think>.",
        "[THINK]a[/THINK]b",
    ],
)
def test_a_model_without_a_form_for_thoughts_gets_the_answer_letter_for_letter(family_of, answer):
    assert target(family_of("qwen2_5"), parse_reply(answer)) == f"{answer}<|im_end|>"


def test_with_thinking_off_a_target_is_what_follows_the_thought(family_of):
    family = family_of("qwen3_5_nothink")
    assert target(family, THOUGHTFUL_REPLY) == "7<|im_end|>"
    assert omits_thought(family, example_of(THOUGHTFUL_REPLY))
    assert not omits_thought(family_of("qwen3"), example_of(THOUGHTFUL_REPLY))
    with pytest.raises(UserError, match="only a thought"):
        target(family, replace(THOUGHTFUL_REPLY, parts=("",)))


def test_a_template_that_knows_no_calls_gets_them_in_tags_and_their_results_from_the_user(family_of):
    calling_reply = Message("assistant", ("Checking.",), calls=(TIDE, LOOK_UP))
    results = (Message("tool", ("2 m",)), Message("tool", ("3 m",)))
    prompt = render_prompt(family_of("gemma3"), View((QUESTION, calling_reply, *results), ()))
    assert 'Checking.\n<tool_call>{"name": "tide", "arguments": {"place": "Cork"}}</tool_call>\n<tool_call>' in prompt
    assert "user\n2 m\n3 m<end_of_turn>" in prompt


def test_a_template_that_writes_no_reply_still_gives_a_target(tmp_path):
    family = family_with("Question: {{ messages[0].content }}\nAnswer:", tmp_path)
    assert target(family, parse_reply(" 7")) == " 7<|im_end|>"


def test_each_result_is_written_under_its_own_tools_name(family_of):
    calling_reply = Message("assistant", ("",), calls=(TIDE, LOOK_UP))
    results = (Message("tool", ("far",), tool_name="look_up"), Message("tool", ("2 m",)))
    prompt = render_prompt(family_of("gemma4"), View((QUESTION, calling_reply, *results), ()))
    assert 'response:look_up{value:<|"|>far' in prompt
    assert 'response:tide{value:<|"|>2 m' in prompt


def test_a_result_that_follows_no_call_is_kept(family_of):
    view = View((QUESTION, Message("assistant", ("tide(Cork)",)), Message("tool", ("2 m",))), ())
    assert "user\n2 m" in render_prompt(family_of("gemma4"), view)
    assert "<tool_response>\n2 m" in render_prompt(family_of("qwen3"), view)


def test_tools_open_the_question_where_there_is_no_system_turn(family_of):
    assert f"user\nTools:\n{json.dumps(TOOLS)}\n\nQ" in render_prompt(
        family_of("gemma"), replace(VIEW, tools=json.dumps(TOOLS))
    )


def test_a_tool_needs_no_description(family_of):
    view = replace(VIEW, tools=json.dumps([{"type": "function", "function": {"name": "tide"}}]))
    assert "type tide" in render_prompt(family_of("gptoss"), view)


@pytest.mark.parametrize(
    ("name", "sampled_text", "expected"),
    [
        ("gptoss", f"{ANALYSIS}Not 9.{NEXT_MESSAGE}{FINAL}7<|return|>", "<think>Not 9.</think>7"),
        ("gptoss", f"{FINAL}7<|return|>", "7"),
        ("gptoss", f"{ANALYSIS}Perhaps 7", "<think>Perhaps 7"),
        ("gptoss", f"{ANALYSIS}Perhaps 7{NEXT_MESSAGE}<|channel|>fin", "<think>Perhaps 7</think>"),
        (
            "gptoss",
            f'{ANALYSIS}So.{NEXT_MESSAGE}<|channel|>commentary to=functions.tide json<|message|>{{"a": 1}}<|call|>',
            '<think>So.</think><tool_call>{"name": "tide", "arguments": {"a": 1}}</tool_call>',
        ),
        ("gemma4", "<|channel>thought\nNot 9.<channel|>7<turn|>", "<think>\nNot 9.</think>7"),
        ("gemma4", "<|channel>thought\nPerhaps 7", "<think>\nPerhaps 7"),
        ("gemma4", "7<turn|>", "7"),
        ("gemma4", "Not 9.<channel|>7", "Not 9.</think>7"),
        ("gemma4", "So. <|channel>thought\nNot 9.<channel|>7", "So. <think>\nNot 9.</think>7"),
        ("gptoss", f"{ANALYSIS}Not 9.<|end|>{FINAL}7", "<think>Not 9.</think>7"),
        ("gemma4_v2", "<|channel>thought\nNot 9.<channel|>7<turn|>", "<think>\nNot 9.</think>7"),
        ("mistral_medium_3_5", "[THINK]Not 9.[/THINK]7", "<think>Not 9.</think>7"),
        ("muse_spark", " to=self<|message|>No.<|eom|><|start|>assistant to=user<|message|>7", "<think>No.</think>7"),
        ("muse_spark", " to=user<|message|>7<|eot|>", "7"),
    ],
)
def test_a_sampled_thought_is_read_in_think_tags(family_of, name, sampled_text, expected):
    assert as_read(family_of(name), sampled_text) == expected


def test_a_begun_thought_goes_on_in_the_models_channel(family_of):
    family = family_of("gptoss")
    view = replace(VIEW, prefill="<think>Not")
    rest = f" 9.{NEXT_MESSAGE}{FINAL}7<|return|>"
    assert render_prompt(family, view).endswith(f"<|start|>assistant{ANALYSIS}Not")
    assert target(family, THOUGHTFUL_REPLY, view) == rest
    assert target(family, parse_reply("7"), view) == f"{NEXT_MESSAGE}{FINAL}7<|return|>"
    assert as_read(family, rest, view) == "<think>Not 9.</think>7"


@pytest.mark.parametrize(
    ("switch", "expected_target", "expected_reading"),
    [
        (ANALYSIS, f"Not 9.{NEXT_MESSAGE}{FINAL}7<|return|>", "<think>Not 9.</think>7"),
        (FINAL, "7<|return|>", "7"),
    ],
)
def test_a_prompt_may_choose_the_channel(tmp_path, switch, expected_target, expected_reading):
    ending = "{%- if add_generation_prompt %}" + switch + "{% endif %}"
    family = family_with(published_template("gptoss") + ending, tmp_path)
    assert target(family, THOUGHTFUL_REPLY) == expected_target
    assert as_read(family, expected_target) == expected_reading


@pytest.mark.parametrize(
    ("prefill", "expected", "is_omitted"),
    [
        ("<think>\nNot", " 9.</think>It is 7", False),
        ("<think>\n\n</think>\n\n", "It is 7", True),
        ("<think>\nNot 9.\n</think>\n\nIt", " is 7", False),
        ("It is", " 7", True),
    ],
)
def test_a_target_repeats_nothing_of_a_begun_reply(family_of, prefill, expected, is_omitted):
    view = replace(VIEW, prefill=prefill)
    reply = replace(THOUGHTFUL_REPLY, parts=("It is 7",))
    assert target(family_of("qwen3"), reply, view) == f"{expected}<|im_end|>"
    assert omits_thought(family_of("qwen3"), example_of(reply, view)) == is_omitted


def test_a_thought_cannot_follow_begun_words(family_of):
    with pytest.raises(UserError, match="cannot follow"):
        target(family_of("qwen3"), THOUGHTFUL_REPLY, replace(VIEW, prefill="Answer:"))


def test_ids_that_a_template_refuses_are_replaced_on_both_call_and_result(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{% for call in m.tool_calls or [] %}"
        "{% if call.id | length != 9 %}{{ raise_exception('nine characters') }}{% endif %}"
        "{{ call.function | tojson }}{{ call.id }}{% endfor %}{% endfor %}"
    )
    calls = (replace(TIDE, id="call_a"), replace(LOOK_UP, id="call_b"))
    turns = (QUESTION, Message("assistant", ("",), calls=calls), Message("tool", ("far",), call_id="call_b"))
    assert render_prompt(family_with(template, tmp_path), View(turns, ())).endswith('"Brest"}}call00002farcall00002')
