import json
import re

import pytest

from opsd.errors import UserError
from opsd.types import ImageSlot, ImageSource, Message, VideoSlot, View
from tests.support.files import write_rows
from tests.support.parts import read_examples

SLOT = ImageSlot()


@pytest.fixture
def read(tmp_path):
    (tmp_path / "media").mkdir()
    for name in ("a", "b", "c", "a.png", "b.png", "a.mp4", "media/a"):
        (tmp_path / name).touch()

    def examples(*rows, **options):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        return read_examples(tmp_path / "rows.jsonl", **options)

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
    first, second = read(*rows, media_root=str(tmp_path / "media"))
    assert (first.id, first.answers, second.id, second.answers) == ("x", ("0",), 2, ("3.5", "4"))
    assert first.student.images[0].path == tmp_path / "media/a"


def turns(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def texts(view):
    return [message.text for message in view.messages]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "system", "value": "S"}, *turns("Q1", "A1", "Q2", "A2")]},
        {"system": "S", "history": [["Q1", "A1"]], "query": "Q2", "response": "A2"},
        {"system": "S", "conversation": [{"human": "Q1", "assistant": "A1"}, {"human": "Q2", "assistant": "A2"}]},
        {"System": "S", "Messages": json.dumps(turns("Q1", "A1", "Q2", "A2"))},
    ],
)
def test_the_last_reply_is_the_answer_and_earlier_turns_are_context(read, row):
    (example,) = read(row | {"teacher_prompt": "Told. Q2"})
    assert [message.role for message in example.student.messages] == ["system", "user", "assistant", "user"]
    assert (texts(example.student), example.answers) == (["S", "Q1", "A1", "Q2"], ("A2",))
    assert texts(example.teacher) == ["S", "Q1", "A1", "Told. Q2"]


def test_every_reply_can_be_an_example_that_sees_only_the_images_so_far(read):
    row = {"id": "x", "conversations": turns("<image>Q1", "A1", "Q2", "A2", "<image>Q3", "A3"), "image": ["a", "b"]}
    examples = read(row | {"teacher_prompt": "<image>Told"}, turns="all")
    assert [(each.id, each.answers, each.fields["answer"], len(each.student.images)) for each in examples] == [
        ("x/1", ("A1",), "A1", 1),
        ("x/2", ("A2",), "A2", 1),
        ("x", ("A3",), "A3", 2),
    ]
    assert [texts(each.teacher)[-1] for each in examples] == ["Q1", "Q2", "Told"]
    assert texts(examples[1].student) == ["Q1", "A1", "Q2"]


def test_a_column_mapping_covers_other_names_and_nested_fields(read, tmp_path):
    row = {"Frage": "Why?", "question": "not this", "meta": {"file": "a.png", "gold": 2020.0}, "Tipp": "So."}
    columns = {"prompt": "frage", "images": "meta.file", "answer": "meta.gold", "hint": "Tipp"}
    (example,) = read(row, columns=columns)
    assert example.student == View((Message("user", (SLOT, "Why?")),), (ImageSource(tmp_path / "a.png"),))
    assert (example.answers, example.fields["hint"]) == (("2020",), "So.")
    with pytest.raises(UserError, match=r"data\.columns\.hint: no row .* has `Tip`\. Did you mean Tipp\?"):
        read(row, columns=columns | {"hint": "Tip"})


def test_an_instruction_ends_both_sides_last_question(read):
    (example,) = read({"prompt": "Why?", "teacher_prompt": "So why?"}, instruction="Be brief.")
    assert (texts(example.student), texts(example.teacher)) == (["Why?\nBe brief."], ["So why?\nBe brief."])


@pytest.mark.parametrize(
    ("row", "frames"),
    [
        ({"prompt": "Why?", "video": "a.mp4"}, False),
        ({"messages": turns("<video>Why?"), "videos": ["a.mp4"]}, False),
        ({"conversations": turns('<video src="a.mp4">\nWhy?')}, False),
        (
            {
                "prompt": [
                    {
                        "role": "user",
                        "content": [{"type": "video", "video": ["a.png", "b.png"]}, {"type": "text", "text": "Why?"}],
                    }
                ]
            },
            True,
        ),
        ({"prompt": "Why?", "video": ["a.png", "b.png"]}, True),
        ({"prompt": "Why?", "videos": [["a.png", "b.png"]]}, True),
    ],
)
def test_videos(read, tmp_path, row, frames):
    (example,) = read(row)
    assert example.student.messages[0].parts == (VideoSlot(), "Why?") and example.teacher == example.student
    expected = (tmp_path / "a.png", tmp_path / "b.png") if frames else tmp_path / "a.mp4"
    assert [video.content for video in example.student.videos] == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": ', "not valid JSON"),
        ("[1]", "not a list"),
        ('{"prompt": "Hi \\ud83d"}', "half of a character"),
        ({"prompt": "Why?", "image": "https://example.com/a.png"}, "only with data.allow_urls"),
        ('{"prompt": "a", "prompt": "b"}', "`prompt` is given twice"),
        ({"frage": "Why?"}, "no `prompt` (its fields: frage)"),
        ({"prompt": "Why?", "picture": "a.png"}, "`picture` looks like media"),
        ({"prompt": "Why?", "Prompt": "So?"}, "given twice, in different spellings"),
        ({"prompt": " "}, "`prompt` is empty"),
        ({"prompt": 3}, "should be a string or a list"),
        ({"prompt": "<image> Why?"}, "marks 1 image(s), but the row has 0"),
        ({"prompt": "Why?", "teacher_prompt": ""}, "`teacher_prompt` is empty"),
        ({"prompt": "Why?", "images": [3]}, "`images` should be a file path"),
        ({"prompt": "Why?", "images": ["a"], "image": "b"}, "not both"),
        ({"prompt": "<video>Why?"}, "marks 1 video(s), but the row has 0"),
        ({"prompt": "<img>a</img>Why?", "images": ["b"]}, "`images` lists others"),
        ({"prompt": "Why?", "answer": {"a": 1}}, "`answer` should be"),
        ({"prompt": [{"role": "assistant", "content": "So."}]}, "should end with a user turn"),
        ({"prompt": [{"from": "tool", "value": "So?"}]}, "needs a `role`"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, "`type` text, image or video"),
    ],
)
def test_a_bad_row_names_its_file_and_line(read, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2\b.*{re.escape(message)}"):
        read({"prompt": "Fine"}, row)


def test_an_empty_or_binary_file(read, tmp_path):
    with pytest.raises(UserError, match="has no rows"):
        read("", " ")
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "a"}\n\xfc')
    with pytest.raises(UserError, match="line 2: not UTF-8"):
        read_examples(tmp_path / "rows.jsonl")


def test_a_sources_defaults_fill_only_what_a_row_lacks(tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b", "kind": None}, {"prompt": "c", "kind": 0}]
    )
    examples = read_examples({"path": path, "defaults": {"kind": "sums", "system": "Be brief."}})
    assert [each.fields["kind"] for each in examples] == ["sums", "sums", 0]
    assert examples[0].student.messages[0].text == "Be brief."
