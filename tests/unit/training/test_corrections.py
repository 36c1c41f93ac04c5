"""A run of version 0.1.0 is told which corrected faults touch it."""

import pytest

from opsd.models.pretrained import PretrainedModel
from opsd.teacher.privilege import add_privilege
from opsd.training import corrections
from tests.support.files import FIXTURES, SHARED_DATA, needs_shared_data, write_rows
from tests.support.parts import make_config, read_examples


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
