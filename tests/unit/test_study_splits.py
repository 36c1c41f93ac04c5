"""How the ChartQA study divides its data."""

import json
import shutil
from pathlib import Path

import pytest

from opsd.errors import UserError
from scripts.study.jobs import Study
from scripts.study.splits import charts_in, divide
from tests.support.files import write_chartqa

SIZES = {"held_out": 12, "tuning": 5, "training": 9}


def questions(folder):
    return {name: [row["question"] for row in rows] for name, rows in divide(charts_in(folder), SIZES).items()}


def test_no_chart_is_in_two_sets_under_any_name(tmp_path):
    shutil.copytree(write_chartqa(tmp_path / "simple", range(12)), tmp_path / "complex")
    sets = divide(charts_in(tmp_path), {"held_out": 12, "tuning": 5, "training": 8})
    pictures = [{Path(row["image"]).read_bytes() for row in rows} for rows in sets.values()]
    assert sum(map(len, pictures)) == len(set().union(*pictures))
    assert 12 <= len(sets["held_out"]) < 16
    for rows in sets.values():  # a chart comes with all of its questions, from both folders
        names = [Path(row["image"]).stem for row in rows]
        assert all(names.count(name) == 2 * (1 + int(name) % 2) for name in names)


def test_the_sets_do_not_depend_on_how_the_charts_are_filed(tmp_path):
    write_chartqa(tmp_path / "one/test", range(20))
    write_chartqa(tmp_path / "two/dataset/simple", range(19, 7, -1))
    write_chartqa(tmp_path / "two/dataset/complex", range(8))
    assert questions(tmp_path / "one/test") == questions(tmp_path / "two")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, encoding):
    before, path = questions(write_chartqa(tmp_path, range(20))), tmp_path / "test_human.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert questions(tmp_path) == before


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: shutil.rmtree(folder / "png"), "holds no ChartQA"),
        (lambda folder: (folder / "png/3.png").unlink(), r"test_augmented\.json.*3\.png"),
        (lambda folder: (folder / "test_human.json").write_text("[{"), r"test_human\.json"),
        (lambda folder: (folder / "test_human.json").unlink(), "needs 26 questions.* 10 run out in the set `held_out`"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(tmp_path, spoil, said):
    spoil(write_chartqa(tmp_path, range(20)))
    with pytest.raises(UserError, match=said):
        questions(tmp_path)


@pytest.mark.parametrize("key", ["imgname", "query", "label"])
@pytest.mark.parametrize("values", [[], [None], [""], [" "]])
def test_a_question_that_lacks_a_field_is_named(tmp_path, key, values):
    whole = {"imgname": "0.png", "query": "How many?", "label": 0}
    spoilt = {name: value for name, value in whole.items() if name != key} | dict(zip([key], values, strict=False))
    (write_chartqa(tmp_path, range(20)) / "test_human.json").write_text(json.dumps([whole, spoilt]))
    with pytest.raises(UserError, match=rf"test_human\.json.*question 2 has no `{key}`"):
        charts_in(tmp_path)


def test_a_study_continues_only_with_its_own_data_and_arguments(tmp_path):
    sets = {"tuning": [{"question": "Où?"}]}
    for _ in range(2):
        Study(tmp_path, ["--loss.beta=0"]).prepare(sets)
    with pytest.raises(UserError, match=r"overrides\.json"):
        Study(tmp_path, []).prepare(sets)
    with pytest.raises(UserError, match=r"tuning\.jsonl"):
        Study(tmp_path, ["--loss.beta=0"]).prepare({"tuning": [{"question": "Qui?"}]})
