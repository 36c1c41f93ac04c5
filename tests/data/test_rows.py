import json
import re

import pytest

from opsd.data.rows import read_examples
from opsd.errors import UserError
from opsd.types import ImageSlot, ImageSource, Message, View

SLOT = ImageSlot()


@pytest.fixture
def read(tmp_path):
    def examples(*rows, **options):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        return read_examples(tmp_path / "rows.jsonl", "data.train", **options)

    return examples


@pytest.mark.parametrize(
    "images", [{"images": ["a.png"]}, {"images": "a.png"}, {"image": "a.png"}, {"image": ["a.png"]}]
)
@pytest.mark.parametrize(
    "prompt",
    [
        "Why?",
        "<image>\nWhy?",
        "Why?\n<image>",
        [{"role": "user", "content": "Why?"}],
        [{"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "Why?"}]}],
    ],
)
def test_every_spelling_gives_the_same_example(read, tmp_path, prompt, images):
    (example,) = read({"prompt": prompt, **images})
    view = View((Message("user", (SLOT, "Why?")),), (ImageSource(tmp_path / "a.png"),))
    assert (example.student, example.teacher) == (view, view)


@pytest.mark.parametrize("images", [{}, {"images": []}, {"image": None}])
def test_text_only_rows(read, images):
    assert read({"prompt": "Why?", **images})[0].student == View((Message("user", ("Why?",)),), ())


def test_markers_inside_the_text_keep_their_places(read):
    (example,) = read({"prompt": "Is <image> like <image>?", "images": ["a", "b"], "teacher_images": ["c"]})
    assert example.student.messages[0].parts == ("Is ", SLOT, " like ", SLOT, "?")
    assert example.teacher.messages[0].parts == (SLOT, "Is ", " like ", "?")


def test_images_open_the_first_user_turn_of_a_conversation(read):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    (example,) = read({"prompt": [{"role": role, "content": text} for role, text in turns], "image": "a"})
    assert [message.parts for message in example.student.messages] == [
        ("Be brief.",),
        (SLOT, "Hi"),
        ("Hello",),
        ("Why?",),
    ]


def test_the_teachers_fields_stay_with_the_teacher(read, tmp_path):
    row = {"prompt": "Why?", "images": ["a"], "hint": "secret"}
    plain, told, blind = read(
        row, row | {"teacher_prompt": "So?", "teacher_images": ["b"]}, row | {"teacher_images": []}
    )
    assert plain.student == told.student == blind.student and "secret" not in repr(plain.student)
    assert told.teacher == View((Message("user", (SLOT, "So?")),), (ImageSource(tmp_path / "b"),))
    assert blind.teacher == View((Message("user", ("Why?",)),), ())


def test_ids_answers_and_media_root(read, tmp_path):
    rows = {"prompt": "A", "id": "x", "answer": 0, "image": "a"}, "", {"prompt": "B", "answer": ["3.5", 4]}
    first, second = read(*rows, media_root=tmp_path / "media")
    assert (first.id, first.answers, second.id, second.answers) == ("x", ("0",), 3, ("3.5", "4"))
    assert first.student.images[0].path == tmp_path / "media/a"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "rows.jsonl").write_bytes('{"prompt": "Zürich\u2028?"}\r\n\r\n{"prompt": "B"}\r\n'.encode(encoding))
    examples = read_examples(tmp_path / "rows.jsonl", "data.train")
    assert [example.student.messages[0].text for example in examples] == ["Zürich\u2028?", "B"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": ', "not valid JSON"),
        ("[1]", "not a list"),
        ('{"prompt": "Hi \\ud83d"}', "half of a character"),
        ({"prompt": "Why?", "image": "https://example.com/a.png"}, "`image` holds a URL"),
        ('{"prompt": "a", "prompt": "b"}', "`prompt` is given twice"),
        ({"question": "Why?"}, "no `prompt` (its fields: question)"),
        ({"prompt": "Why?", "Images": ["a"]}, "unknown field `Images`. Did you mean images?"),
        ({"prompt": " "}, "`prompt` is empty"),
        ({"prompt": 3}, "should be a string or a list"),
        ({"prompt": "<image> Why?"}, "marks 1 image(s), but the row has 0"),
        ({"prompt": "Why?", "teacher_prompt": ""}, "`teacher_prompt` is empty"),
        ({"prompt": "Why?", "images": [3]}, "`images` should be a file path"),
        ({"prompt": "Why?", "images": ["a"], "image": "b"}, "not both"),
        ({"prompt": "Why?", "video": "a.mp4"}, "video is not supported"),
        ({"prompt": "Why?", "answer": {"a": 1}}, "`answer` should be"),
        ({"prompt": [{"role": "assistant", "content": "So."}]}, "should end with a user turn"),
        ({"prompt": [{"from": "human", "value": "So?"}]}, "needs a `role`"),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "url": "a"}]}]}, "files listed in `images`"),
    ],
)
def test_a_bad_row_names_its_file_and_line(read, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{re.escape(message)}"):
        read({"prompt": "Fine"}, row)


def test_an_empty_or_binary_file(read, tmp_path):
    with pytest.raises(UserError, match="has no rows"):
        read("", " ")
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "a"}\n\xfc')
    with pytest.raises(UserError, match="line 2: not UTF-8"):
        read_examples(tmp_path / "rows.jsonl", "data.train")
