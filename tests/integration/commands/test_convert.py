"""`opsd convert`, on the sample files of each layout and on public data."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from opsd.data.images import load_image
from tests.support.files import REPOSITORY, SHARED_DATA, needs_shared_data, read_rows, write_picture, write_rows
from tests.support.parts import read_examples

LAYOUTS = """native.jsonl llava.json sharegpt.json seeclick.json nemo.jsonl trl.jsonl easyr1.jsonl verl.parquet
ms_swift.jsonl dyme.json chartqa.json spreadsheet.csv""".split()  # noqa: SIM905


def convert(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "opsd", "convert", *map(str, arguments)]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, encoding="utf-8", timeout=100)
    assert "Traceback" not in result.stderr and " transformers\n" not in result.stderr
    return result, [json.loads(line) for line in result.stdout.splitlines()]


@needs_shared_data
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_native_examples(name):
    folder = (SHARED_DATA / "layouts").resolve()
    assert {path.name for path in folder.glob("*.*")} == set(LAYOUTS)
    _, rows = convert(folder / name)
    assert [(row["prompt"], row["answer"], row["images"]) for row in rows] == [
        (row["prompt"], row["answer"], [str(folder / row["images"][0])]) for row in read_rows(folder / "native.jsonl")
    ]
    assert all(("teacher_images" in row) == (name == "verl.parquet") for row in rows)


@needs_shared_data
def test_the_public_files_load_as_they_are():
    files = sorted((SHARED_DATA / "public").rglob("*.json"))
    assert len(files) == 4
    tables = set()
    for file in files:
        examples = read_examples(file)
        assert len(examples) == len(json.loads(file.read_bytes())) and all(each.answers for each in examples)
        assert all(load_image(image).mode == "RGB" for image in {each.student.images[0] for each in examples})
        tables |= {each.student.images[0].path.stem for each in examples if each.fields.get("table")}
    assert tables == {path.stem for path in (SHARED_DATA / "public/chartqa/test/tables").iterdir()}


def test_converted_rows_read_back_as_the_same_examples(tmp_path):
    (tmp_path / "media").mkdir()
    a, b = (write_picture(tmp_path / f"media/{n}.png", 9, 9, n) for n in range(2))
    turns = [{"from": "human", "value": f"Is <img>{a}</img> like <img>{b}</img>?"}, {"from": "gpt", "value": "No"}]
    rows = [
        {"conversations": turns * 2, "teacher_prompt": "Look again.", "teacher_images": [], "hint": "ü"},
        {"question": "<video>Why?", "video": [a, b], "answers": ["1", 2], "bbox": "[1, 2, 3, 4]"},
        {"query": "And?", "image": "data:image/png;base64,AAEC", "bbox_images": [{"path": b}]},
    ]
    _, printed = convert(write_rows(tmp_path / "theirs.jsonl", rows), "--media-root", tmp_path / "media")
    (tmp_path / "elsewhere").mkdir()
    again = read_examples(write_rows(tmp_path / "elsewhere/ours.jsonl", printed))
    first = read_examples(tmp_path / "theirs.jsonl", media_root=str(tmp_path / "media"))
    assert [replace(each, origin="", source="", fields={}) for each in again] == [
        replace(each, origin="", source="", fields={}) for each in first
    ]
    assert (printed[0]["hint"], printed[1]["bbox"]) == ("ü", [1, 2, 3, 4])


def test_bad_rows_are_named_and_the_rest_are_printed(tmp_path):
    Path(tmp_path / "a.csv").write_text("Frage,Bild\nQ,\nR,gone.png\nS,https://example.com/s.png\n")
    result, rows = convert(tmp_path / "a.csv", "--column", "prompt=Frage", "--column", "images=Bild")
    assert [(row["prompt"], row["images"]) for row in rows] == [("Q", []), ("S", ["https://example.com/s.png"])]
    assert result.returncode == 1 and "line 3 (id 2): image gone.png" in result.stderr and "1 of 3" in result.stderr


def test_it_takes_data_settings_and_names_what_is_still_unread(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"Body": "<video> is a tag.", "Question": "Why?", "level": 1}] * 2)
    (tmp_path / "my.yaml").write_text("data: {media_markers: false, answer_match: choice}")
    template = "{{ Body }} {{ prompt }}"
    result, printed = convert(rows, "--config", tmp_path / "my.yaml", "--data.prompt_template", template)
    assert [row["prompt"] for row in printed] == ["<video> is a tag. Why?"] * 2
    assert result.stderr.count("`level`") == 1 and "`Body`" not in result.stderr
    assert "does not take --train.steps" in convert(rows, "--train.steps", "3")[0].stderr
