"""Files in the shapes of public data sets, through `opsd convert`."""

import json
from dataclasses import replace

import pytest

from opsd.commands.convert import convert
from opsd.config.loading import load_config
from opsd.errors import UserError
from opsd.rewards.grader import Grader
from opsd.teacher.privilege import add_privilege
from opsd.types import ImageSlot, Replies
from tests.support.files import FIXTURES, write_rows
from tests.support.parts import make_config, read_examples

FIELD = FIXTURES / "field"
REFUSED = {"audio-dropped", "html-video-tag", "internvl-meta"}


def converted(path, capsys):
    convert(make_config({"data.train": str(path)}).data)
    printed = capsys.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


@pytest.mark.parametrize("case", sorted(path.parent.name for path in FIELD.glob("*/expected.json")))
def test_each_case_gives_its_expected_result(case, capsys, tmp_path):
    expected = json.loads((FIELD / case / "expected.json").read_text())
    path = FIELD / case / expected["file"]
    if case in REFUSED:
        with pytest.raises(UserError):
            converted(path, capsys)
        assert expected["or_refused"] in capsys.readouterr().err
        return
    rows, named = converted(path, capsys)
    for row, wanted in zip(rows, expected["rows"], strict=True):
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            prompt = "".join(part.get("text", "") for turn in prompt for part in turn["content"])
        answers = row["answer"] if isinstance(row.get("answer"), list) else [row.get("answer")]
        assert all(prompt.count(text) == 1 or (len(text) < 6 and text in prompt) for text in wanted["prompt_contains"])
        assert not any(text in prompt for text in wanted.get("prompt_lacks", ()))
        assert wanted["answer"] in (None, *answers) and wanted.get("answer_is_not", "") not in answers
        assert len(row["images"]) == wanted["images"]
    assert expected.get("keeps", "") in json.dumps(rows)
    assert all(named.count(f"`{name}`") == 1 for name in expected.get("names", ()))
    again = read_examples(write_rows(tmp_path / "native.jsonl", rows))
    assert [(each.student, each.options) for each in again] == [
        (each.student, each.options) for each in read_examples(path)
    ]
    assert [each.answers for each in again] == [each.answers for each in read_examples(path)]


def test_markers_can_be_plain_text():
    first, second = read_examples(FIELD / "html-video-tag/rows.jsonl", media_markers=False)
    assert (first.student.messages[0].parts, second.answers) == (
        ("What is the HTML <video> element for?",),
        ("<video>",),
    )


def test_screenspots_boxes_are_left_top_width_height_unless_the_user_says_otherwise():
    path = FIELD / "screenspot-xywh/rows.json"
    assert [each.fields["bbox"] for each in read_examples(path)] == [[10, 5, 50, 35], [60, 40, 80, 50]]
    assert read_examples(path, columns={"bbox": "bbox"})[0].fields["bbox"] == [10, 5, 40, 30]


@pytest.mark.parametrize("template", ["Hint. {{ prompt }}", "Hint. {{ prompt | trim }}"])
def test_a_teachers_template_leaves_each_image_beside_its_label(template):
    (example,) = read_examples(FIELD / "template-moves-images/rows.jsonl")
    teacher = add_privilege(example, make_config({"teacher.prompt_template": template}).teacher).teacher
    assert teacher.messages[0].parts == ("Hint. Before: ", ImageSlot(), "\nAfter: ", ImageSlot(), "\nWhat changed?")


def test_a_crop_follows_the_last_image():
    (example,) = read_examples(FIELD / "template-moves-images/rows.jsonl")
    example = replace(example, fields={**example.fields, "bbox": [0, 0, 4, 4]})
    teacher = add_privilege(example, make_config({"teacher.crop": "beside"}).teacher).teacher
    assert teacher.messages[0].parts == ("Before: ", ImageSlot(), "\nAfter: ", *[ImageSlot()] * 2, "\nWhat changed?")


@pytest.mark.parametrize("case", ["openthoughts-opsd/rows.parquet", "solution-only-template/rows.jsonl"])
def test_the_maths_recipe_gives_the_solution_to_the_teacher_alone(case):

    (example,) = read_examples(FIELD / case)
    example = add_privilege(example, load_config("text_maths.yaml").teacher)
    assert [message.text for message in example.student.messages] == ["What is 6 times 7?"]
    assert "Six sevens make $\\boxed{42}$." in example.teacher.messages[0].text


def is_right(example, texts, settings):
    replies = Replies(texts, [()] * len(texts))
    return Grader(make_config(settings)).grade(example, replies, 0, check=True, rewards=False).correct


def test_screenspots_clicks():
    settings = {"data.answer_match": "click", "reward.click_scale": "pixels"}
    examples = read_examples(FIELD / "screenspot-xywh/rows.json")
    assert [is_right(each, ["(45,32)", "(70,45)"], settings) for each in examples] == [[True, False], [False, True]]


@pytest.mark.parametrize("grader", ["exact", "choice", "math"])
def test_a_choice_is_right_by_its_letter_or_its_text(grader):
    (example,) = read_examples(FIELD / "options-mmlu-index/rows.jsonl")
    replies = ["C", "8", "C. 8", "2", "B", "5"]
    assert is_right(example, replies, {"data.answer_match": grader}) == [True] * 3 + [False] * 3


def test_a_worked_solution_beside_options_is_still_a_demonstration(tmp_path):
    row = {"problem": "Q", "options": ["3", "8"], "solution": "It is even, so \\boxed{B}."}
    (example,) = read_examples(write_rows(tmp_path / "a.jsonl", [row]))
    assert is_right(example, ["\\boxed{B}", "\\boxed{A}"], {"reward.extract": "boxed"}) == [True, False]


def test_a_prefilled_reply_is_graded_with_its_start_or_without(tmp_path):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It comes to"}]
    (example,) = read_examples(write_rows(tmp_path / "a.jsonl", [{"prompt": turns, "answer": 42}]))
    assert is_right(example, ["It comes to 42", "It comes to 41"], {}) == [True, False]
