"""`opsd convert`, on the sample files of each layout and on public data."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from opsd.commands.convert import convert
from opsd.data.images import load_image
from tests.support.checks.commands.json_commands import run_forked, run_fresh
from tests.support.files import SHARED_DATA, needs_shared_data, read_rows, write_picture, write_rows
from tests.support.parts import make_config, read_examples

LAYOUTS = """native.jsonl llava.json sharegpt.json seeclick.json nemo.jsonl trl.jsonl easyr1.jsonl verl.parquet
ms_swift.jsonl dyme.json chartqa.json spreadsheet.csv""".split()  # noqa: SIM905


@needs_shared_data
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_native_examples(capsys, name):
    folder = (SHARED_DATA / "layouts").resolve()
    assert {path.name for path in folder.glob("*.*")} == set(LAYOUTS)
    convert(make_config({"data.train": str(folder / name)}).data)
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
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


def test_converted_rows_read_back_as_the_same_examples_and_need_no_transformers(tmp_path):
    (tmp_path / "media").mkdir()
    a, b = (write_picture(tmp_path / f"media/{n}.png", 9, 9, n) for n in range(2))
    turns = [{"from": "human", "value": f"Is <img>{a}</img> like <img>{b}</img>?"}, {"from": "gpt", "value": "No"}]
    rows = [
        {"conversations": turns * 2, "teacher_prompt": "Look again.", "teacher_images": [], "hint": "ü"},
        {"question": "<video>Why?", "video": [a, b], "answers": ["1", 2], "bbox": "[1, 2, 3, 4]"},
        {"query": "And?", "image": "data:image/png;base64,AAEC", "bbox_images": [{"path": b}]},
    ]
    arguments = [write_rows(tmp_path / "theirs.jsonl", rows), "--media-root", tmp_path / "media"]
    printed, result = run_fresh(tmp_path, "convert", *arguments, python_options=["-X", "importtime"])
    assert " pydantic\n" in result.succeeded().output
    assert " transformers\n" not in result.output
    (tmp_path / "elsewhere").mkdir()
    again = read_examples(write_rows(tmp_path / "elsewhere/ours.jsonl", printed))
    first = read_examples(tmp_path / "theirs.jsonl", media_root=str(tmp_path / "media"))
    assert [replace(each, origin="", source="", fields={}) for each in again] == [
        replace(each, origin="", source="", fields={}) for each in first
    ]
    assert (printed[0]["hint"], printed[1]["bbox"]) == ("ü", [1, 2, 3, 4])


def test_bad_rows_are_named_and_the_rest_are_printed(tmp_path):
    Path(tmp_path / "a.csv").write_text("Frage,Bild\nQ,\nR,gone.png\nS,https://example.com/s.png\n")
    columns = ["--column", "prompt=Frage", "--column", "images=Bild"]
    rows, result = run_forked(tmp_path, "convert", tmp_path / "a.csv", *columns)
    assert [(row["prompt"], row["images"]) for row in rows] == [("Q", []), ("S", ["https://example.com/s.png"])]
    assert result.refused("1 of 3").status == 1
    assert "line 3 (id 2): image gone.png" in result.output


def test_it_takes_data_settings_and_names_what_is_still_unread(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"Body": "<video> is a tag.", "Question": "Why?", "level": 1}] * 2)
    (tmp_path / "my.yaml").write_text("data: {media_markers: false, answer_match: choice}")
    settings = ["--config", tmp_path / "my.yaml", "--data.prompt_template", "{{ Body }} {{ prompt }}"]
    printed, result = run_forked(tmp_path, "convert", rows, *settings)
    assert [row["prompt"] for row in printed] == ["<video> is a tag. Why?"] * 2
    assert result.succeeded().output.count("`level`") == 1
    assert "`Body`" not in result.output

    _, result = run_forked(tmp_path, "convert", rows, "--train.steps", "3")
    result.refused("does not take --train.steps")
