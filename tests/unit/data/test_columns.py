"""Each column goes into the prompt, the answer or a medium, or is named; and templates read them all."""

import json
import re

import pytest

from opsd.data.columns import unread_columns
from opsd.data.names import COLUMN_NAMES, PUBLIC_SETS
from opsd.errors import UserError
from opsd.teacher.privilege import add_privilege
from opsd.teacher.shuffling import with_privilege_of
from opsd.types import ImageSlot
from tests.support.files import REPOSITORY, write_rows
from tests.support.parts import make_config, read_examples

SLOT = ImageSlot()
COLOURS = ["blue", "red", "green"]
LISTED = "Q\nA. blue\nB. red\nC. green"


@pytest.fixture
def read(tmp_path):
    for name in ("a.png", "b.png", "c.png", "COCO_val2014_000000000042.jpg"):
        (tmp_path / name).touch()
    return lambda *rows, **settings: read_examples(write_rows(tmp_path / "rows.jsonl", rows), **settings)


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def texts(view):
    return [message.text for message in view.messages]


@pytest.mark.parametrize(
    "columns",
    [
        *({"choices": COLOURS, "answer": answer} for answer in ("B", "b", "(B)", "B. red", 1, 1.0, "1", "red", "Red.")),
        {"options": ["A. blue", "B. red", "C. green"], "answer": "B"},
        {"options": ["A)blue", "B)red", "C)green"], "rationale": "So.", "correct": "B"},
        {"options": "['blue' 'red' 'green']", "label": 1},
        {"options": "a ) blue , b ) red , c ) green", "answer": "b"},
        {"options": {"A": "blue", "B": "red", "C": "green"}, "answer": "red", "answer_idx": "B"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "choices": [{"label": letter, "text": text} for letter, text in zip("ABC", COLOURS, strict=True)],
            "answer": "B",
        },
        {"choices": COLOURS, "correct_choice_idx": 1},
        {"choices": COLOURS, "output": "B"},
        {"A": "blue", "B": "red", "C": "green", "D": "", "answer": "B"},
        {"Option A": "blue", "Option B": "red", "Option C": "green", "Answer": "red"},
        {"choice_0": "blue", "choice_1": "red", "choice_2": "green", "answer": 1},
        {"opa": "blue", "opb": "red", "opc": "green", "cop": 1},
    ],
    ids=str,
)
def test_options_are_lettered_and_the_answer_is_the_letter_and_the_text(read, columns):
    (example,) = read({"question": "Q", **columns})
    assert (texts(example.student), example.answers, example.fields["answer"]) == ([LISTED], ("B", "red"), "B")
    assert example.teacher == example.student


def test_options_that_the_question_lists_are_not_listed_again(read):
    listed, mentioned = "Q (A) blue (B) red (C) green", "Is it blue, red or green?"
    first, second = read(*({"question": each, "options": COLOURS} for each in (listed, mentioned)))
    assert (texts(first.student), texts(second.student)) == ([listed], [LISTED.replace("Q", mentioned)])


def test_options_reach_a_rows_own_teacher_prompt_and_come_before_the_instruction(read):
    row = {"prompt": "Q\n<image>", "image": "a.png", "teacher_prompt": "So Q", "options": COLOURS}
    (example,) = read(row, instruction="Be brief.")
    assert example.student.messages[0].parts == (SLOT, f"{LISTED}\nBe brief.")
    assert texts(example.teacher) == [f"So {LISTED}\nBe brief."]


def test_where_a_number_could_be_an_index_or_a_text_the_file_decides(read):
    either = {"question": "Q", "choices": ["1", "2", "3", "4"], "answer": "2"}
    index, text = (either | {"choices": ["7", "8", "9"], "answer": answer} for answer in ("0", "9"))
    assert read(either, index)[0].answers == ("C", "3")
    assert read(either, text)[0].answers == ("B", "2")
    assert read(either | {"answer": 2}, text | {"answer": 9})[0].answers == ("B", "2")
    with pytest.raises(UserError, match=r"line 3.*numbers are their options' texts, and `answer` is 0"):
        read(text, text, index)
    assert read(either | {"answer": 2})[0].answers == ("C", "3")
    with pytest.raises(UserError, match=r"\{answer_index: answer\} or \{answer_text: answer\}"):
        read(either)
    chosen = [read(either, columns={field: "answer"})[0].answers[0] for field in ("answer_index", "answer_text")]
    assert chosen == ["C", "B"]


def test_a_file_that_counts_from_one_is_refused_whole(read):
    rows = [{"question": "Q", "choices": COLOURS, "answer": answer} for answer in (1, 3)]
    with pytest.raises(UserError, match=r"line 1.*count from 1.*\{answer_index_from_1: answer\}"):
        read(*rows)
    assert [each.answers[0] for each in read(*rows, columns={"answer_index_from_1": "answer"})] == ["A", "C"]
    (example,) = read({"sentence": "_ is warm.", "option1": "blue", "option2": "red", "answer": "2"})
    assert example.answers == ("B", "red")


def test_an_option_that_is_another_options_letter_is_no_answer(read):
    assert read({"question": "Q", "choices": ["B", "C", "A"], "answer": 1})[0].answers == ("B",)


@pytest.mark.parametrize(
    ("columns", "answers"),
    [
        ({"answer": "Six sevens make 42.", "final_answer": "42"}, ("42",)),
        ({"solution": "Six sevens make 42.", "expected_answer": 42}, ("42",)),
        ({"solution": "Six sevens make 42.", "response": "42"}, ("42",)),
        ({"solution": "42", "output": "Six sevens make 42."}, ("42",)),
        ({"answer": "", "solution": "42"}, ("42",)),
        ({"answers": {"text": ["a", "b"], "answer_start": [0, 5]}}, ("a", "b")),
        ({"answers": [{"answer": "a", "answer_id": 1}, {"answer": "a", "answer_id": 2}]}, ("a", "a")),
        ({"answers": "[1, 2]"}, ("1", "2")),
        ({"answer": "['a', 'b']"}, ("['a', 'b']",)),
        ({"chosen": chat("Q", "42"), "rejected": chat("Q", "41")}, ("42",)),
        ({"completion": "42", "label": True}, ("42",)),
        *(({"completion": "41", "label": label}, ()) for label in (False, "FALSE", 0)),
        ({"response": "41", "kto_tag": False, "answer": "42"}, ("42",)),
        ({"label": False}, ("False",)),
        ({"choices": COLOURS, "label": -1}, ()),
        ({"reward_model": {"ground_truth": {"tests": [1]}}}, ()),
    ],
    ids=str,
)
def test_the_answer(read, columns, answers):
    (example,) = read({"question": "Q", **columns})
    assert example.answers == answers
    assert all(example.fields[key] == value for key, value in columns.items() if key != "answer")


def test_a_cell_may_hold_a_list_of_answers(tmp_path):
    cells = ['"[""a"", ""b""]"', "\"['a', 'b']\"", "['a' 'b']", '"[1, 2]"', '"[Chad, Mali]"']
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"Q,{cell}\n" for cell in cells))
    answers = [each.answers for each in read_examples(tmp_path / "a.csv")]
    assert answers == [("a", "b")] * 3 + [("[1, 2]",), ("[Chad, Mali]",)]


def test_only_a_column_called_prompt_is_continued(read):
    continued, answered = read({"prompt": chat("Q", "Well,"), "completion": "42"}, {"messages": chat("Q", "Well,")})
    assert (continued.student.prefill, continued.teacher.prefill, continued.answers) == ("Well,", "Well,", ("42",))
    assert (answered.student.prefill, answered.answers) == ("", ("Well,",))
    assert read({"dialog": chat("Q", "A")}, columns={"prompt": "dialog"})[0].answers == ("A",)


def test_a_system_prompt_reaches_both_sides_once(read):
    opened = [{"role": "system", "content": "S"}, *chat("Q")]
    rows = {"prompt": "Q", "teacher_prompt": "Q", "System Prompt": "S"}, {"messages": opened, "system": "S"}
    assert [(texts(each.student), texts(each.teacher)) for each in read(*rows)] == [(["S", "Q"], ["S", "Q"])] * 2
    assert texts(read(rows[0], columns={"system": None})[0].student) == ["Q"]


def test_each_trainers_tool_calls_read_alike(read):
    tool, call = {"type": "function", "function": {"name": "tide"}}, {"name": "tide", "arguments": {"port": "Bay"}}
    as_text = {"function": call | {"arguments": json.dumps(call["arguments"])}}
    layouts = [
        [{"role": "assistant", "content": None, "tool_calls": [as_text]}, {"role": "tool", "content": "2 m"}],
        [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2 m"}],
        [{"role": "tool_call", "content": json.dumps(call)}, {"role": "tool_response", "content": "2 m"}],
    ]
    rows = [{"messages": [*chat("Q"), *turns], "tools": json.dumps([tool])} for turns in layouts]
    first, *others = read(*rows, instruction="Be brief.")
    assert texts(first.student) == ["Q\nBe brief.", "", "2 m"] and json.loads(first.teacher.tools) == [tool]
    assert [made.function for made in first.student.messages[1].calls] == [call]
    assert all(each.student == first.student for each in others)


def test_a_template_builds_the_prompt_from_any_columns(read):
    row = {"Body": "B.", "Task": "T?", "Price ($)": 3, "Gold Note": "N", "image": "a.png", "answer": 1, "year": 2020}
    (example,) = read(row, prompt_template='{{ Body }} {{ task }} {{ row["Price ($)"] }} {{ gold_note }}')
    assert example.student.messages[0].parts == (SLOT, "B. T? 3 N") and example.teacher == example.student
    assert list(unread_columns(example.roles)) == ["year"]
    with pytest.raises(UserError, match=r"line 1.*data\.prompt_template fails: 'Bdy' is undefined"):
        read(row, prompt_template="{{ Bdy }}")


def test_a_template_finds_its_table_and_each_source_may_have_its_own(tmp_path):
    (tmp_path / "a.csv").write_text("Survey\nBody;Task\nB.;T?\n")
    source = {"path": str(tmp_path / "a.csv"), "prompt_template": "{{ Body }} {{ Task }}"}
    assert texts(read_examples(source, prompt_template="{{ other }}")[0].student) == ["B. T?"]


def test_a_template_keeps_earlier_turns_places_images_and_may_list_the_options_itself(read):
    row = {"messages": chat("Hi", "Ho", "Q", "A"), "passage": "P"}
    assert texts(read(row, prompt_template="{{ passage }} {{ prompt }}")[0].student) == ["Hi", "Ho", "P Q"]
    row = {"question": "Q", "images": ["a.png", "b.png"]}
    (placed,) = read(row, prompt_template="Old: <image> New: <image> {{ question }}")
    assert placed.student.messages[0].parts == ("Old: ", SLOT, " New: ", SLOT, " Q")
    row = {"question": "Q", "choices": COLOURS}
    assert texts(read(row, prompt_template="{{ question }}")[0].student) == [LISTED]
    assert texts(read(row, prompt_template="{{ question }} {{ choices[0] }}?")[0].student) == ["Q blue?"]


def test_the_teachers_template_reads_the_columns_that_the_student_took(read):
    row = {"Problem": "<image>Q", "image": "a.png", "choices": COLOURS, "answer": 1, "hint": "See <image>."}
    template = "{{ Problem }} {{ answer }} {{ choices[answer] }} {{ image }} {{ hint }}"
    settings = make_config({"teacher.prompt_template": template}).teacher
    example, donor = read(row, row | {"Problem": "<image>R", "hint": "H"})
    assert add_privilege(example, settings).teacher.messages[0].parts == (SLOT, "Q B red a.png See <image>.")
    assert texts(with_privilege_of(donor, example, settings).teacher) == ["Q B red a.png H"]


def test_numbered_images_are_shown_once_where_they_are_first_mentioned(read):
    images = {"image_1": "a.png", "image_2": "b.png", "image_3": "c.png", "image_4": None}
    (example,) = read({"question": "Is <image 3> like <image_2>, or is <image3> alone?", **images})
    parts = (SLOT, "Is image 3 ", SLOT, " like image 2 ", SLOT, ", or is image 3 alone?")
    assert example.student.messages[0].parts == parts
    assert [image.path.name for image in example.student.images] == ["a.png", "c.png", "b.png"]


def test_an_image_is_found_by_its_id(read):
    assert read({"question": "Q", "image_id": 42})[0].student.images[0].path.name == "COCO_val2014_000000000042.jpg"
    assert read({"question": "Q", "image_id": 43}, columns={"images": None})[0].student.images == ()


def test_each_of_a_screenshots_elements_is_an_example(read):
    elements = [
        {"instruction": name, "bbox": [0.1, 0.1, edge, 0.5], "data_type": "text"}
        for name, edge in (("Home", 0.2), ("Help", 0.3))
    ]
    examples = read({"img_filename": "a.png", "url": "here", "elements": elements})
    assert [(each.id, texts(each.student), each.fields["bbox"][2], len(each.student.images)) for each in examples] == [
        ("1/1", ["Home"], 0.2, 1),
        ("1/2", ["Help"], 0.3, 1),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "query": "R"}, "set data.columns to {prompt: question} or {prompt: query}"),
        ({"question": "Q", "options": COLOURS, "answer": "pink"}, "not the letter, index or text of any of its 3"),
        ({"question": "Q", "A": "x", "B": "y", "C": "", "D": "z"}, "with none empty"),
        ({"question": "Q", "options": COLOURS, "choices": ["x", "y"]}, "`options` or `choices` could be"),
        ({"question": "Q", "sound": "bell.WAV", "image": "a.png"}, "`sound` holds audio"),
        ({"question": "Q", "tools": "a hammer"}, "{tools: null}"),
        ({"question": "Q", "image_id": 43}, "the row's `image_id`"),
        ({"question": 'What does <img src="cat.png"> show?'}, "set data.media_markers to false"),
        ({"question": "<image 2>?", "image": "a.png"}, "marks <image 2>, but the row has 1"),
        ({"messages": chat("What is <bbox>?", "A"), "objects": {"bbox": [[1, 2, 3, 4]]}}, "in place of <bbox>"),
    ],
    ids=str,
)
def test_what_has_two_readings_or_none_is_refused_with_the_way_out(read, row, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(row)


def test_the_manual_lists_every_name_and_public_set():
    manual = (REPOSITORY / "docs/data_formats.md").read_text()
    assert [name for names in COLUMN_NAMES.values() for name in names if f"`{name}`" not in manual] == []
    assert [name for name in PUBLIC_SETS if name not in manual] == []
