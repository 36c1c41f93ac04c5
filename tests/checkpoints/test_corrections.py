"""A run of version 0.1.0 that a corrected fault touches resumes, and is told which."""

import shutil

import pytest

from opsd.training import corrections
from opsd.models.pretrained import PretrainedModel
from opsd.teacher.context import add_privilege
from tests.support.files import write_rows
from tests.support.parts import make_config, read_examples
from tests.support.ranks import REPOSITORY, SHARED_DATA, needs_shared_data, run_ranks

FIXTURES = REPOSITORY / "tests/fixtures"


def resume(tmp_path, run, rows, *arguments):
    stored = tmp_path / "stored"
    if not stored.exists():
        shutil.copytree(FIXTURES / "format-1", stored)
    moved = {"output_dir": stored / run, "student.model": stored / "student", "data.train": stored / rows}
    moved = [f"--{key}={value}" for key, value in moved.items()]
    return run_ranks(tmp_path, ["train", f"--config={stored / run}/config.yaml", *moved, *arguments])


def test_it_resumes_with_the_corrections_and_is_told_once(tmp_path):
    output = (
        resume(tmp_path, "corrected", "questions", "--train.steps=2", "--logging.rollouts_every=1").succeeded().output
    )
    assert "Resuming after step 1" in output
    assert all(output.count(name) == 1 for name in ("multiple choice", "a folder gives", "stays text"))
    assert "A. 3\\nB. 8" in next(tmp_path.glob("stored/corrected/samples/*2.json")).read_text()
    assert "earlier version" not in resume(tmp_path, "corrected", "questions", "--train.steps=3").succeeded().output


def test_a_run_that_none_touches_is_told_nothing_and_still_knows_its_rows(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    (tmp_path / "stored/other.jsonl").write_text('{"prompt": "Q"}\n')
    resume(tmp_path, "lora", "other.jsonl").refused("data.train has other rows")
    assert "earlier version" not in resume(tmp_path, "lora", "rows.jsonl").succeeded().output


def test_it_goes_on_without_an_image_that_has_gone_bad(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    (tmp_path / "stored/b.png").unlink()
    output = resume(tmp_path, "lora", "rows.jsonl", "--data.skip_bad_rows=true").succeeded().output
    assert "1 bad row(s) are skipped, where 0 were" in output and "Resuming after step 2" in output


@pytest.fixture(scope="module")
def notices(student):
    family = PretrainedModel.open("student", student, {}).family

    def of(path, settings=None):
        config = make_config(settings)
        examples = [add_privilege(each, config.teacher) for each in read_examples(path)]
        return " ".join(notice for each in examples for notice in corrections.of_example(each, config, [family]))

    return of


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("options-mmlu-index/rows.jsonl", {}, "multiple choice"),
        ("mmmu-numbered-images/rows.parquet", {}, "<image 1>"),
        ("system-beside-prompt/rows.jsonl", {}, "system"),
        ("tools-column/rows.jsonl", {}, "tools"),
        ("trl-prefill/rows.jsonl", {}, "continued"),
        ("kto-rejected-reply/rows.jsonl", {}, "rejected"),
        ("final-answer-column/rows.jsonl", {}, "the short one"),
        ("swift-solution-after-reply/rows.jsonl", {}, "the short one"),
        ("swift-grounding-objects/rows.jsonl", {}, "objects"),
        ("screenspot-xywh/rows.json", {}, "width, height"),
        ("textvqa-release-image-id/rows.json", {}, "image_id"),
        ("vlmevalkit-answer-list/rows.tsv", {}, "list of answers"),
        ("template-moves-images/rows.jsonl", {"teacher.prompt_template": "So {{ prompt }}"}, "keep their places"),
    ],
)
def test_each_corrected_reading_is_named(notices, file, settings, name):
    assert name in notices(FIXTURES / "field" / file, settings)


def test_only_an_sft_target_that_changes_is_named(notices, tmp_path):
    for answer, changes in (("d", True), ("42", False)):
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": answer}])
        assert ("sft target" in notices(rows, {"loss.routing": "sft"})) == changes


@needs_shared_data
def test_the_layouts_that_were_read_rightly_have_no_notice(notices):
    assert [notices(path) for path in (SHARED_DATA / "layouts").glob("*.*")] == [""] * 12
