"""Which examples count as the same question."""

import shutil

import datasets
import pytest

from opsd.data import describe_question
from tests.support.files import write_picture, write_rows
from tests.support.parts import read_examples

ROW = {"problem": "<image>How many bars?", "passage": "A chart.", "image": "a.png", "answer": 3}


@pytest.fixture
def key(tmp_path):
    for seed, name in enumerate("ab"):
        write_picture(tmp_path / f"{name}.png", 20, 20, seed)
    shutil.copyfile(tmp_path / "a.png", tmp_path / "copy.png")

    def of(changes=None, **settings):
        row = {name: value for name, value in (ROW | (changes or {})).items() if value is not None}
        return describe_question(read_examples(write_rows(tmp_path / "rows.jsonl", [row]), **settings)[0]).key

    return of


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"id": "other", "hint": "Three."}, {}),
        ({"image": "copy.png", "answer": "3"}, {}),
        ({"problem": None, "question": "How many  bars?\n", "system": "Be brief."}, {}),
        ({}, {"instruction": "Be brief."}),
        ({}, {"prompt_template": "Think. {{ prompt }}"}),
        ({}, {"prompt_template": "{{ passage }} {{ problem }}"}),
    ],
)
def test_how_a_row_is_stored_or_asked_does_not_matter(key, changes, settings):
    assert key(changes, **settings) == key()


def test_nor_does_an_embedded_image(key, tmp_path):
    row = ROW | {"image": {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    assert describe_question(read_examples(tmp_path / "rows.parquet")[0]).key == key()


def test_another_question_image_video_answer_or_option_does(key):
    changes = [{}, {"problem": "How many lines?"}, {"image": "b.png"}, {"answer": 4}]
    changes += [{"answer": "A", "options": ["x", each]} for each in "yz"]
    changes += [{"problem": "Why?", "image": None, "videos": [["a.png", each]]} for each in ("a.png", "b.png")]
    keys = [*map(key, changes), *(key({"passage": each}, prompt_template="{{ passage }}") for each in "xy")]
    assert len(set(keys)) == len(keys)


def test_the_key_that_runs_have_stored_stays(tmp_path):
    (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [{"question": "2 + 2?", "answer": 4}]))
    assert describe_question(example).key == "3e6faf2e71d7707a"
