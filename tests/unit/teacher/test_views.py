"""What each of several teachers is shown."""

from types import SimpleNamespace

import pytest

from opsd.data import load_image
from opsd.method.loading import _teacher_views
from opsd.plugins import TeacherPrompt, Turn
from opsd.teacher.built_in_contexts import sibling
from opsd.types import ImageSlot
from tests.support.files import write_picture, write_rows
from tests.support.parts import make_config, read_examples


@pytest.fixture
def examples(tmp_path):
    a, b = (write_picture(tmp_path / name, 40, 30) for name in ("a.png", "b.png"))
    own = {"teacher_prompt": "Told.", "teacher_images": [b], "bbox": [0, 0, 9, 9]}
    rows = [{"prompt": "Is <image> red?", "images": [a], "hint": hint, **own} for hint in ("Yes", "No")]
    return read_examples(write_rows(tmp_path / "rows.jsonl", rows))


def views_of(settings):
    return _teacher_views(make_config(settings), {"teacher", "teachers.reference"}, may_read_more=True)


def brief(view):
    return "".join(each if isinstance(each, str) else "@" for each in view.messages[0].parts), [
        getattr(image.path, "name", None) or load_image(image).size for image in view.images
    ]


def test_a_rows_privilege_reaches_the_teachers_that_have_none_of_their_own(examples):
    def halved(row):
        return TeacherPrompt(f"{row.question} Look.", [image.reduce(2) for image in row.images])

    teachers = {"plain": {}, "hinted": {"prompt_template": "{{ hint }}"}, "cropped": {"crop": "beside"}}
    teachers |= {"halved": {"context": halved}, "blind": {"context": lambda row: TeacherPrompt(images=[])}}
    example = views_of({"teachers": teachers, "teacher.prompt_template": "{{ hint }}"}).add(examples[0])
    assert {role: brief(view) for role, view in example.views.items()} == {
        "student": ("Is @ red?", ["a.png"]),
        "teacher": ("@Told.", ["b.png"]),
        "teachers.plain": ("@Told.", ["b.png"]),
        "teachers.hinted": ("@Yes", ["a.png"]),
        "teachers.cropped": ("Is @@ red?", ["a.png", "a.png"]),
        "teachers.halved": ("Is @ red? Look.", [(20, 15)]),
        "teachers.blind": ("Is  red?", []),
        "teachers.reference": ("Is @ red?", ["a.png"]),
    }


def test_a_context_follows_the_template_and_its_text_stays_text(examples):
    views = views_of({"teacher": {"prompt_template": "{{ hint }}", "context": lambda row: f"<image> {row.question}"}})
    assert views.add(examples[0]).teacher.messages[0].parts == (ImageSlot(), "<image> Yes")


def test_only_the_shuffled_teachers_borrow(examples):
    teachers = {"a": {"prompt_template": "{{ hint }}"}, "b": {"context": lambda row: row["hint"]}}
    views = views_of({"teachers": teachers | {"c": teachers["a"]}})
    example = views.add(examples[0], examples[1], ["teachers.a", "teachers.b"])
    assert [example.others[f"teachers.{name}"].messages[0].text for name in "abc"] == ["No", "No", "Yes"]


@pytest.mark.parametrize(
    ("group", "told"),
    [
        ([(1, ""), (0, "x"), (0.5, "")], ["S2", "S0", "S0"]),
        ([(0, "x"), (1, ""), (0, "")], ["S1", None, "S1"]),
        ([(0.4, "{x}"), (0, "")], ["F{x}", None]),
    ],
    ids=["never itself, and no feedback beside it", "a group's only right sample", "feedback or nothing"],
)
def test_sdpos_context(group, told):
    samples = [
        SimpleNamespace(
            reward=reward, feedback=feedback, opening="", turns=[Turn(f"<think>Hm.\n</think>\n\n{at}", slice(1))]
        )
        for at, (reward, feedback) in enumerate(group)
    ]
    assert (
        sibling(SimpleNamespace(question=""), samples, with_sibling="S{sibling}", with_feedback="F{feedback}") == told
    )


def test_sdpos_context_shows_a_whole_episode_with_the_same_opening():
    turns = [Turn("Left.", slice(1), observation="A door."), Turn("Open it.", slice(1, 2))]
    samples = [
        SimpleNamespace(reward=reward, feedback="", opening=opening, turns=turns)
        for reward, opening in [(1, "A hall."), (0, "A hall."), (0, "A cave.")]
    ]
    told = sibling(SimpleNamespace(question=""), samples, with_sibling="{sibling}")
    assert told == [None, "Left.\nObservation: A door.\nOpen it.", None]
