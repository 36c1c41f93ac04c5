"""Files as people save them give the clean file's rows, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import re
import tracemalloc
from itertools import islice

import datasets
import openpyxl
import openpyxl.drawing.image
import pytest

from opsd.config.data import SourceSettings
from opsd.data.images import load_image
from opsd.data.names import PROMPT_KEYS
from opsd.data.readers import delimited, json_stream, json_text, open_rows, workbook
from opsd.errors import UserError
from tests.support.files import write_picture
from tests.support.parts import read_examples
from tests.support.random_rows import (
    FILES_IN_SHORT_SUITE,
    ROWS_IN_SHORT_SUITE,
    assert_each_gives_examples_or_a_message,
    damaged_files,
    files_of_one_odd_row,
)

AWKWARD = "ab ,;\t|\"'\\\n{}[]:ü中😀\u2028\x85"
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def rows_of(path, content=None, **source):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = open_rows(SourceSettings(path=str(path), **source), "data.train", PROMPT_KEYS)
    return [rows[index] for index in range(len(rows))]


def random_text(rng):
    return "x" + "".join(rng.choices(AWKWARD, k=rng.randint(0, 12))) + "x"


def saved(rng, text):
    return text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS))


def test_any_spelling_of_json_gives_the_rows_that_were_written(tmp_path):
    rng = random.Random(0)
    for _ in range(400):
        rows = [
            {
                "n": rng.choice([-1.5e-7, 12345, None, True]),
                "prompt": random_text(rng),
                "data": [{"a": random_text(rng)}],
            }
            for _ in range(rng.randint(1, 4))
        ]
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 0, 2])}
        text = rng.choice(
            [
                json.dumps(rows, **style),
                json.dumps({"version": 1.25e10, rng.choice(["data", "Rows"]): rows, "more": [1]}, **style),
                rng.choice(["\n", "\n\n \n"]).join(json.dumps(row, **style) for row in rows),
                "[\n" + "".join(rng.choice(["", "\ufeff"]) + json.dumps(row) + ",\n" for row in rows) + "]",
                '{"data": [\n' + ",\n".join(map(json.dumps, rows)) + rng.choice(["\n]}", ",\n],\n}"]),
            ]
        )
        content = saved(rng, rng.choice(["", "\n\n"]) + text + rng.choice(["", "\n"]))
        assert rows_of(tmp_path / rng.choice(["a.json", "a.JSONL", "a.txt"]), content) == rows, text


def test_any_spelling_of_a_table_gives_the_rows_that_were_written(tmp_path):
    rng = random.Random(0)
    for _ in range(400):
        header = rng.sample([rng.choice(["Question", "PROMPT"]), "answer", "Note"], 3)
        rows = [{name: random_text(rng) for name in header} for _ in range(rng.randint(1, 4))]
        file, delimiter = io.StringIO(), rng.choice(",;\t|")
        file.write(rng.choice(["", f"sep={delimiter}\n", "Question\n\n", f"Survey, 2024{delimiter * 2}\n"]))
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer, spare = (
            csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator="\n"),
            rng.choice([[], [""]]),
        )
        writer.writerow(header + spare)
        for row in rows:
            writer.writerows([*rng.choice([[], [[]], [["", "", ""]]]), [*row.values(), *spare]])
        assert rows_of(tmp_path / rng.choice(["a.csv", "a.tsv", "a.txt"]), saved(rng, file.getvalue())) == rows


def test_a_damaged_file_gives_examples_or_a_message_and_never_a_crash(tmp_path):
    files = islice(damaged_files(), FILES_IN_SHORT_SUITE)
    assert_each_gives_examples_or_a_message(files, tmp_path)


def test_fields_of_any_shape_give_an_example_or_a_message(tmp_path):
    files = islice(files_of_one_odd_row(), ROWS_IN_SHORT_SUITE)
    assert_each_gives_examples_or_a_message(files, tmp_path, turns="all")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nQ,1\nHow much, in mm?,3\n", "line 3: the row has 3 cell(s), and the header 2"),
        ("a.csv", 'question,answer\n"Two\nlines",1\nTotal\n', "line 4: the row has 1 cell(s)"),
        ("a.csv", 'question,answer\n"Q,1\nR,2\n', "line 2: not a valid table"),
        ("a.csv", "question;answer\nQ;3,5\n", "line 2: `answer` is 3,5, which may be a decimal or a list"),
        ("a.csv", "question,answer,Answer\nQ,1,2\n", "the header has `answer` twice"),
        ("a.csv", "Frage,Antwort\nQ,1\n", "Name the prompt's column in data.columns"),
        ("a.csv", "question\nZürich?\n".encode("cp1252"), "line 2: not UTF-8 text"),
        ("a.csv", b"PK\x03\x04...", "a workbook or archive"),
        ("a.json", '[\n{"prompt": "Q"},\n{"prompt" "R"}\n]', "line 3: not valid JSON"),
        ("a.json", '{"a": {"prompt": "Q"},\n"b": {\n"prompt" "R"}}', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "Q"}', "line 1: not valid JSON (Expecting ',' delimiter)"),
        ("a.json", '[{"prompt": "Q"}, {"prompt": ""}]', "line 1, row 2 (id 2): `prompt` is empty"),
        ("a.json", '{"questions": [{"question": "Q"}], "annotations": []}', "unclear whether the rows are under"),
        ("a.json", '{"prompt": "Q"}'.encode("utf-16")[:-1], "cannot be decoded"),
        ("a.parquet", b"PAR1 cut", "data.train: cannot read"),
        pytest.param("a.json", "[" * 100_000, "nested deeper than the limit of 32", id="deep document"),
        pytest.param("a.jsonl", '{"prompt": "Q", "a": ' + "[" * 32 + "]" * 32 + "}", "nested deeper", id="deep row"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError, match=re.escape(message)):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("saved_as", "stated"), [("cp1252", "cp1252"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16-le")]
)
@pytest.mark.parametrize("text", ['"prompt"\nZürich\n', '{"prompt": "Zürich"}', '\n [\n{"prompt": "Zürich"}]'])
def test_a_stated_encoding(tmp_path, saved_as, stated, text):
    assert rows_of(tmp_path / "a.txt", text.encode(saved_as), encoding=stated) == [{"prompt": "Zürich"}]


@pytest.mark.parametrize("form", ["[%s]", '{"note": "a\\nb",\n"data": [%s]}', "{%s}", "%s"], ids=str)
def test_each_row_of_a_document_knows_its_line_and_a_bad_one_spoils_no_other(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_text, "MAX_ROW_CHARACTERS", 99)
    rows = [f'{{\n"prompt": "{text}", "size": NaN}}' for text in ("{Q}", "x" * 80, "R")]
    rows = [f'"{number}": {row}' for number, row in enumerate(rows)] if form == "{%s}" else rows
    text = form % ("\n\n" if form == "%s" else ",\n\n").join(rows)
    (tmp_path / "a.json").write_text(text)
    opened = open_rows(SourceSettings(path=str(tmp_path / "a.json")), "data.train", PROMPT_KEYS)
    lines = [number for number, line in enumerate(text.splitlines(), start=1) if line.endswith("{")]
    assert [opened.origin(index).rpartition(" ")[2] for index in range(3)] == list(map(str, lines))
    assert (opened[0]["prompt"], opened[2]["size"]) == ("{Q}", None)
    with pytest.raises(UserError, match="longer than the limit"):
        opened[1]


@pytest.mark.parametrize(
    "text",
    [
        '{"tags": ["x", "y",],\n"data": [{"id": "a", "prompt": "Q"}, {"id": "b", "prompt": "R"}],\n"info": {"n": 1,}}',
        '{"images": [\ufeff{}, \ufeff{}],\n"data": [{"id": "a", "prompt": "Q"}, {"id": "b", "prompt": "R"}]}',
        '{\n"a": {"prompt": "Q",},\n"b": {"prompt": "R",},\n}',
    ],
    ids=["commas beside the rows", "byte-order marks beside the rows", "commas in rows under their ids"],
)
def test_a_last_comma_or_a_byte_order_mark_in_a_documents_member_loses_no_row(tmp_path, text):
    assert rows_of(tmp_path / "a.json", text) == [{"id": "a", "prompt": "Q"}, {"id": "b", "prompt": "R"}]


def test_a_list_with_a_last_comma_keeps_its_entries(tmp_path):
    text = '{\n"prompt": "Q",\n"answer": ["a,]", 2,],\n}\n{\n"prompt": "R"\n}'
    assert rows_of(tmp_path / "a.json", text) == [{"prompt": "Q", "answer": ["a,]", 2]}, {"prompt": "R"}]


@pytest.mark.parametrize("block", [7, 1000])
def test_only_a_documents_first_member_tells_that_rows_are_under_their_ids_however_long_it_is(
    tmp_path, monkeypatch, block
):
    monkeypatch.setattr(json_text, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(json_stream, "_BLOCK", block)
    long_member = {"first": "x" * 80, "second": "x" * 300}
    path = tmp_path / "a.json"

    wrapper = {"images": long_member, "info": {"question": "Asked by a person."}, "data": [{"prompt": "Q"}]}
    assert rows_of(path, json.dumps(wrapper)) == [{"prompt": "Q"}]

    path.write_text(json.dumps({"a": long_member | {"prompt": "R"}, "b": {"prompt": "Q"}}))
    rows = open_rows(SourceSettings(path=str(path)), "data.train", PROMPT_KEYS)
    assert rows[1] == {"id": "b", "prompt": "Q"}
    with pytest.raises(UserError, match="longer than the limit"):
        rows[0]


@pytest.mark.parametrize("form", ['{"prompt": "Q"}\n{"prompt": "%s"}\n', "prompt\n%s\n"])
def test_a_row_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, form):
    for module in (json_text, delimited):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100_000)
    (tmp_path / "a").write_text(form % ("x" * 20_000_000))
    tracemalloc.start()
    with pytest.raises(UserError, match="longer than the limit"):
        rows_of(tmp_path / "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("form", "filling"),
    [
        ('{"prompt": "%s"}\n{"prompt": "Q"}\n', "x"),
        ('{"image": "%s", "prompt": "R"}\n{"prompt": "Q"}\n', '\\"'),
        ('{"prompt": "R", "sizes": [%s1]}\n{"prompt": "Q"}\n', "1,"),
        ('[{"prompt": "%s"}, {"prompt": "Q"}]', "]}"),
        ('{\n"data": [\n{"prompt": "%s"},\n{"prompt": "Q"}\n]}', "x"),
        ('{"a": {"prompt": "%s"}, "b": {"prompt": "Q"}}', "x"),
    ],
)
def test_a_long_first_row_is_not_held_and_spoils_no_other(tmp_path, monkeypatch, form, filling):
    monkeypatch.setattr(json_text, "MAX_ROW_CHARACTERS", 100_000)
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress((form % (filling * 10_000_000)).encode(), compresslevel=1))
    tracemalloc.start()
    rows = open_rows(SourceSettings(path=str(path)), "data.train", PROMPT_KEYS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6_000_000
    assert len(rows) == 2
    assert rows[1]["prompt"] == "Q"
    with pytest.raises(UserError, match="longer than the limit"):
        rows[0]


@pytest.mark.parametrize("block", [1, 2, 7, 50])
def test_a_document_on_one_long_line_reads_alike_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_text, "MAX_ROW_CHARACTERS", 400)
    monkeypatch.setattr(json_stream, "_BLOCK", block)
    rng = random.Random(block)
    rows = [{"prompt": random_text(rng), "more": [rng.random() * 1e-9, True, None, {"n": -n}]} for n in range(60)]
    document = {"version": 1.25e30, "info": ['"\\]' * 300, {"a": "}"}], "data": rows, "count": 1234567}
    assert rows_of(tmp_path / "a.json", json.dumps(document)) == rows
    assert rows_of(tmp_path / "a.json", json.dumps(rows)) == rows


def test_a_tables_row_is_measured_over_all_of_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_CHARACTERS", 100)
    assert len(rows_of(tmp_path / "a.csv", "question,answer\n" + "Q,1\n" * 100)) == 100
    with pytest.raises(UserError, match="line 3: the row is longer than the limit"):
        rows_of(tmp_path / "a.csv", "question,answer\nQ,1\n" + '"a\nb",' * 100)


def test_a_workbooks_long_cell_is_refused_before_the_workbook_is_loaded(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["question"])
    book.active.append(["x" * 30_000])
    book.save(tmp_path / "a.xlsx")
    monkeypatch.setattr(workbook, "MAX_ROW_CHARACTERS", 2_000)
    monkeypatch.setattr(workbook, "_BLOCK", 100)
    monkeypatch.delattr(openpyxl, "load_workbook")
    with pytest.raises(UserError, match="a cell is longer than the limit"):
        rows_of(tmp_path / "a.xlsx")


def test_a_workbooks_pictures_are_not_left_out_in_silence(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(workbook.log, "warning", warnings.append)
    book = openpyxl.Workbook()
    book.active.append(["question"])
    book.active.append(["Q"])
    book.active.add_image(openpyxl.drawing.image.Image(tmp_path / write_picture(tmp_path / "a.png", 9, 7)), "B2")
    book.save(tmp_path / "a.xlsx")
    assert rows_of(tmp_path / "a.xlsx") == [{"question": "Q"}]
    assert len(warnings) == 1 and "holds pictures" in warnings[0]


@pytest.mark.parametrize(
    "number",
    [
        "12,5",
        "1 250,75",
        "1\u00a0250,75",
        "1\u202f250,75",
        "1'250,75",
        "1.250,75",
        "0,125",
        "\u22123,5",
        "12,5 €",
        "1,5E-3",
    ],
)
@pytest.mark.parametrize("column", ["answer", "Antwort"])
def test_among_semicolons_every_decimal_comma_is_refused(tmp_path, number, column):
    (tmp_path / "a.csv").write_text(f"question;{column}\nQ;{number}\n")
    with pytest.raises(UserError, match=re.escape(f"line 2: `{column}` is {number}, which may be a decimal")):
        read_examples(tmp_path / "a.csv", columns={"answer": column})


def test_other_commas_are_text(tmp_path):
    answers = ["12, 5", "1,250,000", "1,250.75", "(1,2)", "Paris,Rome"]
    (tmp_path / "a.csv").write_text("question;answer;output\n" + "".join(f"Q;{answer};1,5\n" for answer in answers))
    assert [example.answers[0] for example in read_examples(tmp_path / "a.csv")] == answers
    (tmp_path / "a.csv").write_text("question;A;B;answer\nQ;1,5;2,5;2,5\n")
    assert read_examples(tmp_path / "a.csv")[0].answers == ("B", "2,5")


@pytest.fixture
def embedded(tmp_path):
    pictures = [(tmp_path / write_picture(tmp_path / "gone.png", 20 + n, 10)).read_bytes() for n in range(3)]
    (tmp_path / "gone.png").unlink()
    rows = [
        {"problem": f"<image>Q{n}", "images": [{"bytes": each, "path": "x.png"}]} for n, each in enumerate(pictures)
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def questions_and_widths(source):
    return [(each.student.messages[0].text, load_image(each.student.images[0]).width) for each in read_examples(source)]


@pytest.mark.parametrize("form", ["parquet", "saved", "saved splits", "files", "hub"])
def test_datasets_with_embedded_images(tmp_path, monkeypatch, embedded, form):
    source, splits = str(tmp_path / "set"), datasets.DatasetDict(test=embedded.select([0]), train=embedded)
    if form == "parquet":
        embedded.to_parquet(source := str(tmp_path / "rows[1].parquet"))
    elif form == "files":
        for name, split in splits.items():
            split.to_parquet(f"{source}/data/{name}-00000-of-00001.parquet")
    elif form == "hub":
        source = {"path": "someone/charts", "subset": "small"}
        monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {("someone/charts", "small"): splits}[asked])
    else:
        (embedded if form == "saved" else splits).save_to_disk(source)
    assert questions_and_widths(source) == [("Q0", 20), ("Q1", 21), ("Q2", 22)]


def test_splits(tmp_path, embedded):
    datasets.DatasetDict(a=embedded.select([2]), b=embedded).save_to_disk(tmp_path / "set")
    assert questions_and_widths({"path": str(tmp_path / "set"), "split": "a"}) == [("Q2", 22)]
    with pytest.raises(UserError, match="has the splits a, b"):
        read_examples(tmp_path / "set")


@pytest.mark.parametrize("name", ["data/rows.jsonl", "rows", "here/rows"])
def test_a_mistyped_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: pytest.fail("asked the hub"))
    with pytest.raises(UserError, match="No such file"):
        read_examples(name)
