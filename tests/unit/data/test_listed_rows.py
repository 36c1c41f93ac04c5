"""A list of dictionaries as `data.train` or `data.eval`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from opsd.config import override_config
from opsd.data import Source, load_image
from opsd.errors import UserError
from tests.support.files import write_picture
from tests.support.parts import make_config

ROWS = [{"question": "Q", "answer": 5}]


def examples_of(config, split="train"):
    settings = getattr(config.data, split)[0]
    source = Source(settings, f"data.{split}", config.data, dataset=config.objects.get(settings.path))
    return [example for index in range(len(source)) for example in source.examples(index)]


@pytest.mark.parametrize("split", ["train", "eval"])
def test_rows_of_different_columns_and_types_load(tmp_path, monkeypatch, split):
    monkeypatch.chdir(tmp_path)
    write_picture("a.png", 9, 7)
    rows = [
        {"prompt": "A", "answer": np.int64(5), "hint": float("nan")},
        {"question": "B", "answer": ("x", "y"), "image": Path("a.png")},
        {"prompt": "C", "answer": "z", "images": [Image.new("CMYK", (4, 3))]},
    ]
    config = override_config(make_config({f"data.{split}": rows}), {"seed": 1})
    assert config.resolved()["data"][split] == f"{split}_dataset"
    first, second, third = examples_of(config, split)
    assert [first.answers, second.answers, third.answers] == [("5",), ("x", "y"), ("z",)]
    assert "hint" not in first.fields
    assert second.student.images[0].path == tmp_path / "a.png"
    assert load_image(third.student.images[0]).size == (4, 3)


@pytest.mark.parametrize(
    ("given", "paths"),
    [
        ([{"path": "a.py", "name": "a", "question": "Q"}], ["train_dataset"]),
        ([{"Frage": "Q"}], ["train_dataset"]),
        ([{"path": "a.jsonl", "weight": 1}, {"path": ROWS, "weight": 2}], ["a.jsonl", "train_dataset"]),
        (["a.jsonl", ROWS], ["a.jsonl", "train_dataset"]),
        ({"path": [{"name": "Ada"}]}, ["train_dataset"]),
        ([{"path": "a.jsonl", "defaults": {"tools": [{"type": "function"}]}}], ["a.jsonl"]),
    ],
)
def test_rows_are_told_from_sources(given, paths):
    config = make_config({"data.train": given})
    assert [source.path for source in config.data.train] == paths
    assert len(config.objects) == paths.count("train_dataset")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"path": "a.jsonl", "wieght": 1}], "Did you mean .*weight"),
        ([{"name": "a"}], "path is required"),
        ([*ROWS, None], "train_dataset, row 2: each row should be a dictionary"),
        ([{"prompt": "Q", "when": object()}], "row 1: `when` holds a"),
        ({"path": ROWS, "split": "test"}, "leave out `split`"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(UserError, match=message):
        examples_of(make_config({"data.train": given}))
