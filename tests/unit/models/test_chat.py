"""Prompts, `sft` targets and replies under the published chat templates and tokenizers."""

import json
from dataclasses import replace
from functools import cache

import pytest

from opsd.data.chats.normal_form import parse_reply
from opsd.holders import open_model
from opsd.models import decode_replies, demonstration_ids, render_prompt
from opsd.models.encoding import encode, prompt_length
from opsd.types import Call, Example, ImageSlot, ImageSource, Message, View
from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_json, write_picture
from tests.support.parts import make_models, trajectories_of

LLAVA, QWEN_VL, INTERNVL, QWEN3 = (
    "llava-onevision-qwen2-0.5b-ov-hf",
    "Qwen2.5-VL-3B-Instruct",
    "InternVL3-1B-hf",
    "Qwen3-1.7B",
)
QUESTION = View((Message("user", ("Q",)),), ())
TOOL = {"type": "function", "function": {"name": "get_tide", "description": "At a port", "parameters": {}}}
CALL = Message("assistant", ("",), calls=(Call("get_tide", "{}"),))


@pytest.fixture(scope="module")
def family_of(published):
    return cache(lambda name: open_model("student", published(name), {}).family)


def target_ids(family, reply, view=QUESTION):
    message = parse_reply(reply) if isinstance(reply, str) else reply
    return demonstration_ids(family, Example(1, "", view, view, (), {}, demonstration=message))


def target(family, reply, view=QUESTION):
    return family.tokenizer.decode(target_ids(family, reply, view))


def opens_a_thought(family):
    template = family.processor.chat_template + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    return family.with_template_kwargs({"chat_template": template})


def assert_control_tokens_stay_text(family, folder):
    specials = " ".join(family.tokenizer.convert_ids_to_tokens(sorted(family.control_tokens.ids)))
    images = (ImageSource(folder / write_picture(folder / "a.png", 40, 30)),) * bool(family.modalities)
    plain, told = (View((Message("user", (*[ImageSlot()] * len(images), text)),), images) for text in ("Q", specials))
    plain_ids, told_ids = (encode(family, view).ids.tolist() for view in (plain, told))

    def control(ids):
        return [each for each in ids if each in family.control_tokens.ids]

    assert "<|im_end|>" in specials and specials in family.tokenizer.decode(told_ids)
    assert control(told_ids) == control(plain_ids)
    assert prompt_length(family, told, [(30, 40)] * len(images)) == len(told_ids)
    demonstration = target_ids(family, specials, plain)
    assert control(demonstration) == [demonstration[-1]] and specials in family.tokenizer.decode(demonstration)


@pytest.mark.parametrize("name", [LLAVA, QWEN_VL, INTERNVL, QWEN3])
def test_control_tokens_in_a_users_text_stay_text(family_of, tmp_path, name):
    assert_control_tokens_stay_text(family_of(name), tmp_path)


def test_and_so_they_do_in_smolvlm(smol, tmp_path):
    assert_control_tokens_stay_text(open_model("student", smol, {}).family, tmp_path)


def test_such_text_has_the_ids_of_its_letters(family_of):
    family, text = family_of(QWEN3), "What does <|im_end|> mean?"
    letters = family.tokenizer.encode(f"user\n{text}", split_special_tokens=True)
    assert encode(family, View((Message("user", (text,)),), ())).ids[1 : 1 + len(letters)].tolist() == letters


@pytest.mark.parametrize(("name", "text"), [(QWEN_VL, "<|box_start|>(1,2)<|box_end|>"), (INTERNVL, "<ref>a</ref>")])
def test_grounding_tags_are_tokens_in_a_target_and_text_in_a_reply(family_of, name, text):
    family = family_of(name)
    ids = target_ids(family, text)
    assert list(ids) == family.tokenizer.encode(f"{text}<|im_end|>") and ids[0] > 151_000
    assert decode_replies(family, QUESTION, encode(family, QUESTION), trajectories_of([ids])).texts == [text]


@pytest.mark.parametrize("answer", ["d", "end", "|", "42"])
def test_an_sft_target_is_the_answer_and_the_end_of_its_turn(family_of, student, answer):
    assert target(family_of(LLAVA), answer) == f"{answer}<|im_end|>"


@pytest.mark.parametrize("answer", ["d", "e"])
def test_and_so_it_is_under_any_template_that_invites_a_reply_otherwise(student, answer):
    assert target(open_model("student", student, {}).family, answer) == f"{answer}<|im_end|>"


@pytest.mark.parametrize("answer", ["d", "<think>x</think>d", "<think>\nx\n</think>\n\nd", "x</think>d"])
def test_a_thought_opens_once_whatever_the_switch(family_of, answer):
    thinking = family_of(QWEN3)
    for family in (thinking, thinking.with_template_kwargs({"enable_thinking": False}), opens_a_thought(thinking)):
        whole = render_prompt(family, QUESTION) + target(family, answer)
        assert (
            whole.count("<think>") == 1 and whole.count("</think>") <= 1 and whole.endswith(f"{answer[-1]}<|im_end|>")
        )


@pytest.mark.parametrize(
    ("teacher_switch", "teacher_ending"), [({}, "assistant:</think>"), ({"enable_thinking": True}, "assistant:")]
)
def test_each_side_has_its_own_switch(tmp_path, teacher_switch, teacher_ending):
    checkpoint = checkpoints.text_model(tmp_path)
    switch = "{% if enable_thinking is false %}</think>{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(checkpoints.TEXT_TEMPLATE + switch)
    settings = {"student.chat_template_kwargs.enable_thinking": False, "teacher.chat_template_kwargs": teacher_switch}
    student, teacher = make_models(checkpoint, settings).backbones
    assert render_prompt(student.family, QUESTION).endswith("assistant:</think>")
    assert render_prompt(teacher.family, QUESTION).endswith(teacher_ending)


def test_a_reply_begins_with_what_the_prompt_has_said_of_it(family_of):
    family = family_of(QWEN3)
    ids = [tuple(family.tokenizer.encode("x</think>d<|im_end|>"))]
    prompt = encode(family, QUESTION)
    assert decode_replies(opens_a_thought(family), QUESTION, prompt, trajectories_of(ids)).texts == [
        "<think>\nx</think>d"
    ]
    assert decode_replies(family, replace(QUESTION, prefill="<think>"), prompt, trajectories_of(ids)).texts == [
        "<think>x</think>d"
    ]


def test_a_tag_that_is_a_special_token_shows_in_a_reply(tmp_path):
    tokenizer = checkpoints.byte_tokenizer([*checkpoints.SPECIAL_TOKENS, "<answer>", "</answer>"])
    family = open_model("student", checkpoints.llava_onevision(tmp_path, tokenizer=tokenizer), {}).family
    ids = [tuple(tokenizer.encode("<answer>4</answer><|im_end|>"))]
    assert decode_replies(family, QUESTION, encode(family, QUESTION), trajectories_of(ids)).texts == [
        "<answer>4</answer>"
    ]


@pytest.mark.parametrize("name", [LLAVA, QWEN3])
def test_a_prefilled_reply_is_continued_as_transformers_continues_it(family_of, name):
    family, view = family_of(name), replace(QUESTION, prefill="Let me see.")
    chat = family.to_turns([*QUESTION.messages, Message("assistant", (view.prefill,))])
    assert render_prompt(family, view) == family.processor.apply_chat_template(
        chat, tokenize=False, continue_final_message=True
    )
    assert target(family, "Let me see. 42", view) == target(family, " 42", view) == " 42<|im_end|>"
    assert render_prompt(family, replace(view, prefill="<think>So")).count("<think>") == 1


def test_tools_reach_a_template_that_takes_them_and_a_prompt_whose_template_does_not(family_of):
    view = replace(QUESTION, tools=json.dumps([TOOL]))
    family, chat = family_of(QWEN3), [{"role": "user", "content": "Q"}]
    expected = family.tokenizer.apply_chat_template(chat, tools=[TOOL], add_generation_prompt=True, tokenize=False)
    assert render_prompt(family, view) == expected
    assert target(family, CALL, view).endswith('"arguments": {}}\n</tool_call><|im_end|>')
    later = render_prompt(family_of(LLAVA), replace(view, messages=(*view.messages, CALL, Message("tool", ("2 m",)))))
    assert json.dumps(TOOL) in later and later.count("get_tide") == 2 and "user \n2 m" in later


def test_sampling_stops_at_either_models_end_of_turn(tmp_path):
    base = checkpoints.text_model(tmp_path / "base", stop_ids=(checkpoints.PAD,))
    with edited_json(f"{base}/tokenizer_config.json") as settings:
        settings["eos_token"] = "<|endoftext|>"
    instruct = checkpoints.text_model(tmp_path / "instruct", stop_ids=(checkpoints.EOS, 7))
    assert make_models(base, {"teacher.model": instruct}).vocabulary.stop_ids == (7, 256, 258)
    assert make_models(base).vocabulary.stop_ids == (256, 258)  # the template's own


def test_a_teacher_may_have_more_tokens_at_the_end(tmp_path):
    student = checkpoints.text_model(tmp_path / "student")
    models = make_models(student, {"teacher.model": checkpoints.text_model(tmp_path / "teacher", words=4)})
    student_tokens, teacher_tokens = (len(backbone.family.tokenizer) for backbone in models.backbones)
    assert models.vocabulary.width == student_tokens < teacher_tokens


def test_only_a_part_of_a_huge_text_is_tokenized(student, tmp_path, monkeypatch):
    family, read = open_model("student", copy_checkpoint(student, tmp_path / "own"), {}).family, []
    tokenize = family.tokenizer.encode
    monkeypatch.setattr(
        family.tokenizer, "encode", lambda text, **options: read.append(len(text)) or tokenize(text, **options)
    )
    assert prompt_length(family, View((Message("user", ("word " * 6_000_000,)),), ()), []) > 4096
    assert sum(read) <= 100_000
