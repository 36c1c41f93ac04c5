import pytest

from opsd.config.models import TeacherSettings
from opsd.teacher.shuffling import choose_donors, with_privilege_of
from tests.support.files import write_rows
from tests.support.parts import read_examples


@pytest.mark.parametrize("count", [2, 3, 50])
def test_every_row_gives_once_and_none_to_itself(count):
    donors = choose_donors(count, seed=1).tolist()
    assert sorted(donors) == list(range(count)) and all(donor != row for row, donor in enumerate(donors))


@pytest.mark.parametrize(
    ("fields", "settings", "text", "images"),
    [
        ({"hint": "H#"}, {"prompt_template": "{{ hint }} {{ prompt }}"}, "H1 Q0", [("0", None)]),
        ({"teacher_prompt": "H# Q#"}, {}, "H1 Q0", [("0", None)]),
        ({"teacher_images": ["sharp#"]}, {}, "Q0", [("sharp1", None)]),
        ({"bbox": [1, 2, 3, 4]}, {"crop": "beside"}, "Q0", [("0", None), ("1", (1, 2, 3, 4))]),
    ],
)
def test_the_teacher_keeps_the_question_and_gets_the_donors_privilege(tmp_path, fields, settings, text, images):
    for name in ("0", "1", "sharp0", "sharp1"):
        (tmp_path / name).touch()
    path = tmp_path / "rows.jsonl"
    write_rows(path, [{"prompt": "Q#", "image": "#"} | fields])
    path.write_text("".join(path.read_text().replace("#", number) for number in "01"))
    example, donor = read_examples(path)
    shuffled = with_privilege_of(donor, example, TeacherSettings(**settings))
    assert shuffled.student == example.student and shuffled.teacher.messages[0].text == text
    assert [(image.path.name, image.crop) for image in shuffled.teacher.images] == images
