"""Where the text that `reset` returns goes in each model's prompt, and how an environment's rows are read."""

import pytest

from opsd.data import Source, describe_question, repeat_keys
from opsd.episodes import with_opening
from opsd.errors import UserError
from opsd.types import Example, ImageSlot, ImageSource, Message, Observation, View
from tests.support.files import write_rows
from tests.support.parts import make_config

SLOT = ImageSlot()


def view(*parts, images=()):
    return View((Message("system", ("Be brief.",)), Message("user", parts)), tuple(map(ImageSource, images)))


def opened(student, teacher, *parts, images=()):
    opening = Observation((Message("user", parts),), tuple(map(ImageSource, images)))
    example = with_opening(Example(1, "a row", student, teacher, (), {}), opening)
    return example.with_views(lambda _, shown: View(shown.messages, shown.images))


@pytest.mark.parametrize(
    ("question", "told", "expected"),
    [
        ("Play.", "Play. Hint: go left.", "Play. In a hall. Hint: go left."),
        ("Play.", "Rules first. Play.", "Rules first. Play. In a hall."),
        ("Play.", "Go left.", "Go left. In a hall."),
        ("", "Go left.", "Go left. In a hall."),
    ],
)
def test_an_opening_follows_the_students_words_in_every_prompt(question, told, expected):
    example = opened(view(question), view(told), " In a hall.")
    assert example.student == view(f"{question} In a hall.")
    assert example.teacher == view(expected)


def test_an_openings_image_takes_its_place_among_the_prompts():
    student = view(SLOT, "Play.", images=[b"map"])
    teacher = view(SLOT, "Play. Hint:", SLOT, images=[b"map", b"route"])
    example = opened(student, teacher, SLOT, "You are here.", images=[b"room"])
    assert example.student == view(SLOT, "Play.", SLOT, "You are here.", images=[b"map", b"room"])
    assert example.teacher == view(SLOT, "Play.", SLOT, "You are here. Hint:", SLOT, images=[b"map", b"room", b"route"])


def examples_of(tmp_path, rows, has_environment=True):
    data = make_config({"data.train": write_rows(tmp_path / "rows.jsonl", rows)}).data
    source = Source(data.train[0], "data.train", data, has_environment=has_environment)
    return [example for index in range(len(source)) for example in source.examples(index)]


@pytest.mark.parametrize("row", [{"seed": 1}, {"prompt": "", "seed": 1}, {"prompt": [{"role": "user", "content": ""}]}])
def test_only_an_environments_row_may_lack_a_prompt(tmp_path, row):
    (example,) = examples_of(tmp_path, [row])
    assert [message.text for message in example.student.messages] == [""]
    with pytest.raises(UserError, match="`prompt`"):
        examples_of(tmp_path, [row], has_environment=False)


@pytest.mark.parametrize("column", ["secret", "answer", "id"])
def test_games_with_one_prompt_are_told_apart_by_their_columns(tmp_path, column):
    first, second, first_again = examples_of(tmp_path, [{"prompt": "Play.", column: value} for value in (7, 8, 7)])
    assert describe_question(first).key == describe_question(first_again).key != describe_question(second).key
    assert repeat_keys(first, []) == repeat_keys(first_again, [])
    assert set(repeat_keys(first, [])).isdisjoint(repeat_keys(second, []))
