import re

import pytest

from opsd.config.models import TeacherSettings
from opsd.errors import UserError
from opsd.teacher.privilege import add_privilege, overridden_settings
from opsd.types import ImageSlot, ImageSource
from tests.support.files import write_rows
from tests.support.parts import read_examples

ROW = {"prompt": "<image>\nWhy?", "images": ["a.png"], "hint": "A < B", "bbox": [1, 2, 30, 40]}
SLOT = ImageSlot()


@pytest.fixture
def teacher_view(tmp_path):
    def view(row, **settings):
        for name in ("a.png", "b"):
            (tmp_path / name).touch()
        (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [row]))
        privileged = add_privilege(example, TeacherSettings(**settings))
        assert privileged.student == example.student
        view.overridden = " ".join(overridden_settings(example, TeacherSettings(**settings)))
        return privileged.teacher

    return view


def test_the_template_sees_the_rows_fields(teacher_view):
    view = teacher_view(ROW, prompt_template="{{ hint }}. {{ prompt }}{% if table is defined %}!{% endif %}")
    assert view.messages[0].parts == (SLOT, "A < B. Why?")


def test_the_template_replaces_only_the_last_turn(teacher_view):
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": "So?"},
    ]
    view = teacher_view(ROW | {"prompt": turns}, prompt_template="{{ prompt }} {{ hint }}")
    assert [message.parts for message in view.messages] == [(SLOT, "Hi"), ("Yes",), ("So? A < B",)]


def test_crops(teacher_view, tmp_path):
    whole, crop = ImageSource(tmp_path / "a.png"), ImageSource(tmp_path / "a.png", (1, 2, 30, 40))
    assert teacher_view(ROW, crop="alone").images == (crop,)
    beside = teacher_view(ROW, crop="beside")
    assert (beside.images, beside.messages[0].parts) == ((whole, crop), (SLOT, SLOT, "Why?"))
    assert teacher_view({"prompt": "Text only"}, crop="alone").images == ()


def test_a_rows_own_context_comes_first_and_that_is_said(teacher_view):
    view = teacher_view(ROW | {"teacher_prompt": "Mine", "teacher_images": ["b"]}, prompt_template="x", crop="alone")
    assert (view.messages[0].text, [(image.path.name, image.crop) for image in view.images]) == ("Mine", [("b", None)])
    assert "own teacher_prompt" in teacher_view.overridden and "own teacher_images" in teacher_view.overridden


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {"prompt_template": "{{ hint"}, "teacher.prompt_template, line 1"),
        (
            {"hint": None},
            {"prompt_template": "{{ hint }}"},
            "(id 1): teacher.prompt_template fails: 'hint' is undefined",
        ),
        ({}, {"prompt_template": "{{ hint + 1 }}"}, "teacher.prompt_template fails"),
        ({"hint": ""}, {"prompt_template": "{{ hint }}"}, "gives an empty prompt"),
        ({"bbox": None}, {"crop": "alone"}, "no `bbox`"),
        ({"bbox": [30, 2, 10, 40]}, {"crop": "alone"}, "left < right"),
        ({"bbox": "1,2,3,4"}, {"crop": "alone"}, "should be [left, top, right, bottom]"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, {"crop": "alone"}, "set teacher.bbox_scale to 1"),
    ],
)
def test_mistakes(teacher_view, change, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        teacher_view(ROW | change, **settings)
