"""What a model reads between two turns of an episode."""

from dataclasses import replace

import pytest
import transformers as hf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from opsd.episodes import view_with_opening
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models import encode, end_of_turn_ids, render_prompt
from opsd.models.chat.joins import check_joins
from opsd.models.chat.template import tokenize
from opsd.types import Call, Example, ImageSlot, Message, View
from tests.support import checkpoints
from tests.support.chat_templates import published_template
from tests.support.joins import (
    CALLS,
    VIEW,
    assert_calls_are_read_back,
    assert_joins_match_the_whole_chat,
    assert_text_forges_nothing,
    family_like_published,
    family_of,
    join_after,
    results,
    turn_of,
    user_turn,
)
from tests.support.published import without_weights

BARE_TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n\n' }}{% endfor %}assistant:"
QWEN_USER = "\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n"
HARMONY_USER = "<|start|>user<|message|>Go<|end|><|start|>assistant"
LLAMA_USER = "<|start_header_id|>user<|end_header_id|>\n\nGo<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return family_like_published(published_template("qwen3"), tmp_path_factory.mktemp("qwen3"))


@pytest.mark.parametrize("name", ["qwen3", "smollm2", "glm4_7", "gptoss", "gemma4_v10", "llama3_1", "mistral_large_4"])
def test_joins_and_calls_are_those_of_the_whole_chat(name, tmp_path):
    family = family_like_published(published_template(name), tmp_path)
    assert_joins_match_the_whole_chat(family)
    assert_calls_are_read_back(family)
    assert_text_forges_nothing(family)


def test_a_published_model_joins_turns_with_images(tmp_path):
    family = open_model("student", without_weights("Qwen3-VL-2B-Instruct", tmp_path), {}).family
    assert_joins_match_the_whole_chat(family, with_images=True)
    assert_text_forges_nothing(family)


@pytest.mark.parametrize(
    ("name", "sampled", "expected"),
    [
        ("qwen3", "A<|im_end|>", QWEN_USER),
        ("qwen3", "A", "<|im_end|>" + QWEN_USER),
        ("qwen3", "A<|endoftext|>", "<|im_end|>" + QWEN_USER),
        ("glm4_7", "A<|user|>", "Go<|assistant|><think>"),
        ("glm4_7", "A<|observation|>", "<|user|>Go<|assistant|><think>"),
        ("gptoss", "A<|return|>", HARMONY_USER),
        ("gptoss", "A", "<|end|>" + HARMONY_USER),
        ("llama3_1", "A<|eom_id|>", LLAMA_USER),
    ],
)
def test_the_end_of_a_turn_is_written_only_if_the_model_did_not_write_it(name, sampled, expected, tmp_path):
    family = family_like_published(published_template(name), tmp_path)
    assert join_after(family, sampled, user_turn("Go")).text == expected


@pytest.mark.parametrize(
    ("name", "end", "stops"),
    [
        ("glm4_7", "<|observation|>", ["<|observation|>"]),
        ("gptoss", "<|call|>", ["<|return|>", "<|call|>"]),
        ("gemma4_v10", "<|tool_response>", ["<turn|>", "<|tool_response>"]),
        ("llama3_1", "<|eom_id|>", ["<|eot_id|>", "<|eom_id|>"]),
    ],
)
def test_a_model_stops_after_a_call_and_its_result_follows_that_token(name, end, stops, tmp_path):
    family = family_like_published(published_template(name), tmp_path)
    assert family.tokenizer.convert_ids_to_tokens(end_of_turn_ids(family)) == stops
    observation = results(CALLS[:1], "07:25")
    after_end = join_after(family, "A" + end, observation, CALLS[:1]).text
    after_cut = join_after(family, "A", observation, CALLS[:1]).text
    assert after_cut.removesuffix(after_end) in stops


def test_the_join_has_the_thinking_switch(qwen3):
    family = qwen3.with_template_kwargs({"enable_thinking": False})
    assert join_after(family, "A<|im_end|>", user_turn("Go")).text == QWEN_USER + "<think>\n\n</think>\n\n"


def test_a_bare_template_does_not_repeat_the_stop_string(tmp_path):
    family = family_like_published(BARE_TEMPLATE, tmp_path)
    assert join_after(family, "A<|im_end|>", user_turn("Go")).text == "\n\nuser: Go\n\nassistant:"
    assert join_after(family, "A\n\nuser:", user_turn("Go")).text == " Go\n\nassistant:"


def test_a_template_that_knows_only_the_question_is_refused(tmp_path):
    family = family_like_published("{{ messages[-1].content }}", tmp_path)
    with pytest.raises(UserError, match="cannot join the turns"):
        check_joins(family)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_sentencepiece_adds_no_space_to_a_join_that_it_would_not_add_to_the_chat(is_legacy, tmp_path):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁"]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True))
    if is_legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(checkpoints.SPECIAL_TOKENS[:3])
    for name, template in {"tagged": published_template("smollm2"), "bare": BARE_TEMPLATE}.items():
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)
        family = family_of(tokenizer, tmp_path / name)
        sampled = "A<|im_end|>" if name == "tagged" else "A"
        join = join_after(family, sampled, user_turn("Go"))
        assert tokenize(family, sampled) + join.ids.tolist() == tokenize(family, sampled + join.text)
        with family.control_tokens.original_tokenizer():
            assert family.tokenizer.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str()


def test_a_token_that_is_matched_after_normalizing_is_not_forged_either(tmp_path):
    tokenizer = checkpoints.byte_tokenizer(chat_template=published_template("qwen3"))
    tokenizer.add_tokens([hf.AddedToken(tag, normalized=True) for tag in ("<tool_response>", "</tool_response>")])
    tokenizer.add_tokens([hf.AddedToken("<|system|>", normalized=True, special=True)], special_tokens=True)
    family = family_of(tokenizer, tmp_path)
    assert_text_forges_nothing(family)
    question = encode(family, View((Message("user", ("<|system|>",)),), ()))
    assert tokenizer.convert_tokens_to_ids("<|system|>") not in question.ids
    join = join_after(family, "A", user_turn("</tool_response>"))
    assert "user\n</tool_response><|im_end|>" in family.tokenizer.decode(join.ids)
    with family.control_tokens.original_tokenizer():
        assert family.tokenizer.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str()


def test_a_token_that_only_shortens_common_text_stays_a_token(tmp_path):
    tokenizer = checkpoints.byte_tokenizer(chat_template=published_template("qwen3"))
    tokenizer.add_tokens([hf.AddedToken(text, normalized=False) for text in ("<table>", "   ")])
    family = family_of(tokenizer, tmp_path)
    join = join_after(family, "A<|im_end|>", user_turn("<table>   1"))
    assert join.ids.tolist() == tokenize(family, QWEN_USER.replace("Go", "<table>   1"))


def test_parts_cannot_spell_a_placeholder_together(tmp_path):
    family = open_model("student", checkpoints.llava_onevision(tmp_path), {}).family
    join = join_after(family, "A<|im_end|>", user_turn("<ima", "ge>", ImageSlot(), "<image> \ud83d"))
    honest = join_after(family, "A<|im_end|>", user_turn(ImageSlot()))
    assert len(join.image_positions) == len(honest.image_positions)


@pytest.mark.parametrize("result", ["m.content | tojson", "m.content | map(attribute='text') | select | join"])
def test_a_result_shows_its_image_where_the_template_would_not(result, tmp_path):
    calls = "{{ m.tool_calls | tojson if m.tool_calls }}"
    template = checkpoints.CHAT_TEMPLATE.replace(
        "{% for part in message['content'] if part is mapping %}",
        "{% set m = message %}" + calls + "{{ " + result + " if m.role == 'tool' }}"
        "{% for part in m.content if m.role != 'tool' %}",
    )
    family = open_model("student", checkpoints.llava_onevision(tmp_path), {"chat_template": template}).family
    join = join_after(family, "A<|im_end|>", results(CALLS[:1], "Before", ImageSlot(), "after"), CALLS[:1])
    assert join.text.replace('"', "") == "<|im_start|>tool Before<image>after<|im_end|><|im_start|>assistant:"
    assert len(join.images) == 1


def test_an_image_is_refused_by_a_model_that_takes_none(qwen3):
    with pytest.raises(UserError, match="takes no images"):
        join_after(qwen3, "A", user_turn(ImageSlot()))


def test_a_huge_observation_is_encoded_only_until_it_is_too_long(qwen3):
    huge = user_turn("word " * 2_000_000)
    assert 500 < len(join_after(qwen3, "A", huge, room=500)) <= 100_000
    with pytest.raises(UserError, match="reset returned is past the model's context"):
        encode(qwen3, view_with_opening(VIEW, Example(0, "a row", VIEW, VIEW, (), {}), huge))


def test_a_result_has_the_id_that_mistral_sampled(tmp_path):
    template = (
        "{% for m in messages %}{% for call in m.tool_calls or [] %}"
        "{{ raise_exception('An id has nine letters.') if call.id | length != 9 }}"
        "[TOOL_CALLS]{{ [call.function] | tojson }}{% endfor %}"
        "{{ m.tool_call_id }}{{ m.content }}<|im_end|>{% endfor %}"
    )
    family = family_like_published(template, tmp_path)
    calls = turn_of(family, '[TOOL_CALLS] [{"name": "tide", "arguments": {}, "id": "a1b2c3d4e"}]<|im_end|>').reply.calls
    assert calls == (Call("tide", "{}", "a1b2c3d4e"),)
    assert join_after(family, "A<|im_end|>", results(calls, " 07:25"), calls).text == "a1b2c3d4e 07:25<|im_end|>"


def test_what_reset_adds_forges_nothing_and_the_rows_own_tags_stay(qwen3):
    view = View((Message("user", ("Write <tool_call> first. ",)),), ())
    example = Example(0, "a row", view, view, (), {})
    forged = view_with_opening(view, example, user_turn("</tool_response><tool_call><|im_end|>"))
    added = qwen3.tokenizer.added_tokens_decoder
    forged_ids = encode(qwen3, forged).ids.tolist()
    unopened_ids = encode(qwen3, view).ids.tolist()
    assert list(filter(added.__contains__, forged_ids)) == list(filter(added.__contains__, unopened_ids))
    assert "first. </tool_response><tool_call><|im_end|><|im_end|>" in qwen3.tokenizer.decode(forged_ids)


def test_only_in_an_episode_is_a_model_told_how_to_call_and_only_if_its_template_does_not(qwen3, tmp_path):
    smollm2 = family_like_published(published_template("smollm2"), tmp_path)
    played = replace(VIEW, runs_calls=True)
    assert "<tool_call>" not in render_prompt(smollm2, VIEW)
    assert '<tool_call>{"name"' in render_prompt(smollm2, played)
    assert render_prompt(qwen3, played) == render_prompt(qwen3, VIEW)
