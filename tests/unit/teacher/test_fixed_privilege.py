"""A teacher's own system prompt, and the settings that begin a reply."""

import pytest

from opsd.distributed import single_process_world
from opsd.errors import UserError
from opsd.evaluation.accuracy import _with_prefill_of
from opsd.holders import open_model
from opsd.models import decode_replies, demonstration_ids, encode, render_prompt
from opsd.preprocessing import open_inputs
from opsd.teacher import overridden_settings
from opsd.types import Message, Replies, View
from tests.support import checkpoints
from tests.support.files import write_rows
from tests.support.parts import make_config, trajectories_of

QUESTION = {"role": "user", "content": "Q"}
ROWS = [{"prompt": "Q", "hint": "A"}, {"prompt": "R", "hint": "B", "system": "Be brief."}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def inputs_of(model, tmp_path):
    def opened(rows, settings):
        given = {"student.model": model, "data.train": write_rows(tmp_path / "rows.jsonl", rows)} | settings
        return open_inputs(make_config(given), single_process_world(), tmp_path)

    return opened


def turns(view):
    return [(message.role, message.text) for message in view.messages]


def begun(text):
    return [QUESTION, {"role": "assistant", "content": text}]


def test_a_system_prompt_reaches_its_teacher_alone_and_keeps_the_rows_own(inputs_of):
    data = inputs_of(ROWS, {"teacher.system_prompt": "Use {{ x }}.", "loss.routing": ["distil", "kl"]}).data
    plain, instructed = data.train[0], data.train[1]

    assert turns(plain.teacher) == [("system", "Use {{ x }}."), ("user", "Q")]
    assert turns(instructed.teacher) == [("system", "Use {{ x }}.\n\nBe brief."), ("user", "R")]
    assert turns(plain.student) == turns(plain.others["teachers.reference"]) == [("user", "Q")]


def test_a_system_prompt_is_privilege_that_no_shuffle_changes(inputs_of):
    settings = {"teacher.system_prompt": "Think."}
    data = inputs_of(ROWS, settings).data
    assert data.privileged == {"teacher"} and not data.teacher_is_student and not data.lendable

    settings["teacher.shuffle_privilege"] = True
    with pytest.raises(UserError, match="shuffle_privilege needs two or more rows with a hint"):
        inputs_of(ROWS, settings)
    shuffled = inputs_of(ROWS, settings | {"teacher.prompt_template": "{{ prompt }} {{ hint }}"}).data.train[0]
    assert turns(shuffled.teacher) == [("system", "Think."), ("user", "Q B")]


def test_a_system_prompt_counts_in_the_length_and_outlasts_dropped_turns(inputs_of):
    rows = [{"prompt": [*begun("a" * 20), {"role": "user", "content": "R"}]}]
    settings = {"teacher.system_prompt": "s" * 40, "data.max_prompt_tokens": 80}
    with pytest.raises(UserError, match="the teacher's prompt has 107 tokens"):
        inputs_of(rows, settings)
    example = inputs_of(rows, settings | {"data.overlong": ["drop_turns"]}).data.train[0]
    assert turns(example.teacher) == [("system", "s" * 40), ("user", "R")]


def test_a_template_that_drops_system_turns_gets_the_text_in_the_question(model):
    template = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    family = open_model("teacher", model, {"chat_template": template}).family
    assert (
        render_prompt(family, View((Message("system", ("Think.",)), Message("user", ("Q",))), ()))
        == "[user]Think.\n\nQ"
    )


@pytest.mark.parametrize(("setting", "teachers_start"), [(None, "<d>"), ("", ""), ("So", "So")])
def test_a_teacher_reads_the_students_start_or_its_own_or_none(setting, teachers_start, inputs_of):
    rows = [{"prompt": "Q"}, {"prompt": begun("Row")}, {"prompt": "Q", "teacher_prompt": begun("Told")}]
    settings = {"data.response_prefix": "<d>", "teacher.response_prefix": setting}
    examples = list(map(inputs_of(rows, settings).data.train.__getitem__, range(3)))
    teacher = make_config(settings).teacher

    assert [example.student.prefill for example in examples] == ["<d>", "Row", "<d>"]
    after_row = "Row" if setting is None else setting
    assert [example.teacher.prefill for example in examples] == [teachers_start, after_row, "Told"]
    assert [any(overridden_settings(example, teacher)) for example in examples] == [False, False, setting is not None]


def test_graders_read_the_start_and_sft_trains_what_follows_it(inputs_of):
    rows = [{"messages": [*begun("It is 4"), QUESTION, {"role": "assistant", "content": " 5"}]}]
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    settings = {"data.response_prefix": "It is", "data.turns": "all", "loss.routing": "sft"}
    inputs = inputs_of(rows, settings | {"student.processor": {"chat_template": template}})
    family = inputs.student.family
    earlier, last = inputs.data.train[0], inputs.data.train[1]
    prompt = encode(family, earlier.student)
    sampled = trajectories_of([family.tokenizer.encode(" 7")])

    assert prompt.text.endswith("assistant It is")
    assert decode_replies(family, earlier.student, prompt, sampled).texts == ["It is 7"]
    targets = [family.tokenizer.decode(demonstration_ids(family, example)) for example in (earlier, last)]
    assert targets == [" 4<|im_end|>", " 5<|im_end|>"]


def test_retained_prompts_are_not_begun(inputs_of, tmp_path):
    retained = write_rows(tmp_path / "retained.jsonl", [{"prompt": "Other"}])
    data = inputs_of(ROWS, {"data.response_prefix": "<d>", "eval.retain": retained}).data
    assert data.retained.prompts[0].student.prefill == ""


def test_a_teachers_held_out_reply_is_graded_after_its_own_start(inputs_of):
    settings = {"data.response_prefix": "We see", "teacher.response_prefix": "I spy"}
    inputs = inputs_of([{"prompt": "Q", "answer": "cats"}], settings)
    replies = Replies(["I spy cats"], [(1,)], None)
    for side, is_right in (("teacher", True), ("student", False)):
        example = _with_prefill_of(side, inputs.data.train[0])
        assert inputs.grader.grade(example, replies, 0, check=True, rewards=False).correct == [is_right]
