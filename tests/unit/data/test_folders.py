"""Folders, patterns, compressed files, workbooks and typed columns give what a plain file gives."""

import bz2
import datetime
import errno
import gzip
import lzma
import os
import re
import shutil
import tempfile
import zipfile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from opsd.config.data import SourceSettings
from opsd.data.names import ROW_KEYS
from opsd.data.readers import folders, open_rows
from opsd.errors import UserError
from tests.support.files import write_rows
from tests.support.parts import read_examples

TABLE = "question,answer\r\nZip?,02134\r\nZürich?,None\r\n"
PAIRS = [("Zip?", "02134"), ("Zürich?", "None")]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def pairs(path, **source):
    return [(each.student.messages[0].text, *each.answers) for each in read_examples({"path": str(path), **source})]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [{"question": name}])
    return folder


def workbook(path, *rows, **sheets):
    book = openpyxl.Workbook()
    for sheet, content in ((book.active, rows), *((book.create_sheet(name), each) for name, each in sheets.items())):
        for row in content:
            sheet.append(row)
    book.save(path)
    return book


def test_a_folder_gives_what_its_files_give_one_by_one(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(TABLE.encode("utf-8-sig"))
    (tmp_path / "b.TSV").write_bytes(TABLE.replace(",", "\t").encode("utf-16"))
    (tmp_path / "c.csv.gz").write_bytes(gzip.compress(TABLE.replace(",", ";").encode()))
    workbook(tmp_path / "d.xlsx", ("Question", "Answer"), *PAIRS)
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.png").touch()
    write_rows(tmp_path / "more/e.jsonl", [{"prompt": q, "answer": a, "image": "a.png"} for q, a in PAIRS])
    for name in ("README.md", "~$d.xlsx", "._a.csv", "empty.csv", "notes.docx"):
        (tmp_path / name).touch()
    assert pairs(tmp_path) == PAIRS * 5
    examples = read_examples(tmp_path)
    assert [each.id for each in examples] == list(range(1, 11))
    assert examples[-1].student.images[0].path == tmp_path / "more/a.png" and "e.jsonl, line 2" in examples[-1].origin


def test_a_file_of_no_data_format_is_named(tmp_path, monkeypatch):

    monkeypatch.setattr(folders.log, "warning", (warnings := []).append)
    pairs(write(tmp_path, "a.jsonl", "b.txt", "README.md"))
    assert len(warnings) == 1 and warnings[0].endswith("are not read: b.txt.")


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        (["train.jsonl"], ["dev.jsonl"]),
        (["my_Train-1.jsonl", "my_Train-2.jsonl"], ["my_val.jsonl"]),
        (["train/contest.jsonl", "train/test_like.jsonl"], ["validation/a.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/validation-00000-of-00001.jsonl"]),
    ],
)
def test_where_every_file_names_a_split_it_chooses(tmp_path, train, held_out):
    write(tmp_path, *train, *held_out)
    assert pairs(tmp_path) == [(name,) for name in train]
    assert pairs(tmp_path, split="validation") == [(name,) for name in held_out]
    assert open_rows(SourceSettings(path=str(tmp_path)), "data.eval", ROW_KEYS)[0] == {"question": held_out[0]}
    with pytest.raises(UserError, match="has the splits"):
        pairs(tmp_path, split="test")


def test_where_only_some_do_the_folder_is_refused_and_a_pattern_is_not(tmp_path):
    write(tmp_path, "train.jsonl", "extra.jsonl", "part-2.jsonl", "part-1.jsonl", "a[1].jsonl")
    with pytest.raises(UserError, match=r"train\.jsonl names the split train, and .* names none"):
        pairs(tmp_path)
    assert pairs(tmp_path / "part-*.jsonl") == [("part-1.jsonl",), ("part-2.jsonl",)]
    assert len(pairs(tmp_path / "**/*.jsonl")) == 5 and pairs(tmp_path / "a[1].jsonl") == [("a[1].jsonl",)]
    with pytest.raises(UserError, match="no file matches"):
        pairs(tmp_path / "piece-*.jsonl")


def test_a_copy_of_a_hub_repository_and_an_image_folder(tmp_path):
    card = "---\nconfigs:\n- {config_name: a, data_files: a.jsonl}\n- {config_name: b, data_files: b.jsonl}\n---\n"
    (write(tmp_path / "copy", "a.jsonl", "b.jsonl") / "README.md").write_text(card)
    assert pairs(tmp_path / "copy", subset="b") == [("b.jsonl",)]
    (tmp_path / "set/train").mkdir(parents=True)
    (tmp_path / "set/train/1.png").touch()
    write_rows(tmp_path / "set/train/metadata.jsonl", [{"file_name": "1.png", "question": "Q"}])
    assert read_examples(tmp_path / "set")[0].student.images[0].path == tmp_path / "set/train/1.png"


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_a_compressed_file_and_one_that_is_cut_off(tmp_path, suffix):
    path, content = tmp_path / f"a.csv.{suffix}", TABLE.encode("utf-16")
    if suffix == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", content)
    else:
        packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
        path.write_bytes(packers.get(suffix, lambda data: pa.compress(data, "zstd", asbytes=True))(content))
    assert pairs(path) == PAIRS
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match=rf"a\.csv\.{suffix} cannot be unpacked"):
        pairs(path)


def test_a_workbooks_cells_are_what_the_sheet_shows(tmp_path):
    values = [42.0, 0.1 + 0.2, 2134, 0.45, datetime.datetime(2024, 2, 1), "007", "['a', 'b']", True]
    rows = [("Survey",), (), (None, "Question", "Answer"), *((None, "Q", value) for value in values), (), ("", "")]
    book = workbook(tmp_path / "a.xlsx", *rows, Notes=[("Made in May",)])
    book.active["C6"].number_format, book.active["C7"].number_format = "00000", "0%"
    book.save(tmp_path / "a.xlsx")
    shown = [("42",), ("0.3",), ("02134",), ("45%",), ("2024-02-01",), ("007",), ("a", "b"), ("True",)]
    assert [each[1:] for each in pairs(tmp_path / "a.xlsx")] == shown


def test_of_two_sheets_one_must_be_chosen(tmp_path):
    workbook(tmp_path / "a.xlsx", ("question",), ("first",), More=[("question",), ("second",)])
    assert pairs(tmp_path / "a.xlsx", subset="More") == [("second",)]
    with pytest.raises(UserError, match=r"sheets Sheet, More\. Name one of them with `subset`"):
        pairs(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("cell", "message"),
    [("=1+1", "row 2: cell B2 holds a formula with no stored"), ("#N/A", "B2 holds the error #N/A")],
)
def test_a_cell_without_a_value_is_named(tmp_path, cell, message):
    workbook(tmp_path / "a.xlsx", ("question", "answer"), ("Q", cell))
    with pytest.raises(UserError, match=re.escape(message)):
        pairs(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("content", "message"), [(b"PK\x03\x04cut", "not a workbook"), (b"\xd0\xcf\x11\xe0", "an old")]
)
def test_a_workbook_that_cannot_be_read(tmp_path, content, message):
    (tmp_path / "a.xlsx").write_bytes(content)
    with pytest.raises(UserError, match=message):
        pairs(tmp_path / "a.xlsx")


@pytest.mark.parametrize("form", ["to_parquet", "save_to_disk"])
def test_classes_have_their_names_and_short_floats_their_digits(tmp_path, form):
    features = {"question": datasets.Value("string"), "label": datasets.ClassLabel(names=["cat", "dog"])}
    features |= {"size": datasets.Value("float32"), "bbox": datasets.List(datasets.Value("float32"))}
    columns = {"question": ["Q", "R"], "label": [1, -1], "size": [3.3, None], "bbox": [[0.1, 0.0], None]}
    getattr(datasets.Dataset.from_dict(columns, datasets.Features(features)), form)(tmp_path / "set")
    first, unlabelled = read_examples(tmp_path / "set")
    assert (first.answers, first.fields["size"], first.fields["bbox"]) == (("dog",), 3.3, [0.1, 0.0])
    assert unlabelled.answers == ()


def test_a_rewritten_parquet_file_gives_its_new_rows_though_its_time_is_kept(tmp_path):
    for answer in "ab":
        pq.write_table(pa.table({"question": ["Q"], "answer": [answer]}), tmp_path / "a.parquet")
        os.utime(tmp_path / "a.parquet", (1e9, 1e9))
        assert pairs(tmp_path / "a.parquet") == [("Q", answer)]


def test_a_saved_dataset_that_is_rewritten_while_open_gives_a_message_and_one_that_is_deleted_lives_on(tmp_path):
    def opened(name):
        datasets.Dataset.from_dict({"question": ["Q" * 9000] * 9}).save_to_disk(tmp_path / name)
        return open_rows(SourceSettings(path=str(tmp_path / name)), "data.train", ROW_KEYS)

    rewritten, deleted = opened("a"), opened("b")
    datasets.Dataset.from_dict({"question": ["R"]}).save_to_disk(tmp_path / "a")
    shutil.rmtree(tmp_path / "b")
    assert deleted[8] == {"question": "Q" * 9000}
    with pytest.raises(UserError, match="was rewritten while it was in use"):
        rewritten[8]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_full_temporary_folder(tmp_path, monkeypatch, name):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / name).write_bytes(gzip.compress(TABLE.encode()) if name.endswith("gz") else TABLE.encode())
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: open("/dev/full", "r+b", buffering))  # noqa: PTH123, SIM115
    monkeypatch.setattr(tempfile, "TemporaryDirectory", no_room)
    with pytest.raises(UserError, match=r"No space left on device\. Set TMPDIR"):
        pairs(tmp_path / name)
