"""`opsd grade`, and through it what a user's reward can do to the process."""

import json
from collections import defaultdict

import pytest
from PIL import Image

from tests.support.checks.commands.json_commands import check_a_hung_reward_ends_the_process, run_forked, run_fresh
from tests.support.files import FIXTURES, read_rows, write_rows
from tests.support.ranks import train

LINE = {"text": "reply", "answer": "7"}


@pytest.fixture
def grade(tmp_path):
    def run(rows, *arguments):
        return run_forked(tmp_path, "grade", *arguments, write_rows(tmp_path / "replies.jsonl", rows))

    return run


def test_known_replies_get_their_grades(grade):
    groups = defaultdict(list)
    for row in read_rows(FIXTURES / "grading.jsonl"):
        groups[row["match"], row["extract"] or "null"].append(row)
    for (match, extract), rows in groups.items():
        settings = ["--data.answer_match", match, "--reward.extract", extract, "--reward.click_scale=1000"]
        for more in ([], ["--reward.bbox_scale", "1000"]) if match == "click" else ([],):
            lines, result = grade(rows, *settings, *more)
            assert [line["correct"] for line in lines] == [row["correct"] for row in rows], match
            assert f"{sum(row['correct'] for row in rows)} of {len(rows)} replies" in result.succeeded().output


def test_a_table_with_options_and_a_config_without_a_model_need_no_torch(tmp_path):
    table = (
        "id;text;answer;options\r\nq1;B. red;1;['blue', 'red']\r\nq2;A;red;['blue', 'red']\r\nq3;grey;['gray', 'grey'];"
    )
    (tmp_path / "replies.csv").write_text(table, encoding="utf-16")
    (tmp_path / "grader.yaml").write_text("reward: {functions: [anls]}")
    arguments = ["--config", tmp_path / "grader.yaml", tmp_path / "replies.csv"]
    lines, result = run_fresh(tmp_path, "grade", *arguments, python_options=["-X", "importtime"])
    assert [(line["id"], line["correct"], line["reward"]) for line in lines] == [
        ("q1", True, 0.5),
        ("q2", False, 0),
        ("q3", True, 1),
    ]
    assert "pydantic" in result.succeeded().output and "torch" not in result.output


def test_clicks_take_an_image_or_its_size(grade, tmp_path):
    Image.new("RGB", (400, 200)).save(tmp_path / "screen.png")
    line = {"text": "(119,49)", "bbox": [300, 100, 380, 180], "resized_size": [140, 70]}
    rows = [line | {"image": "screen.png"}, line | {"image_size": [400, 200]}, line | {"image_size": [800, 200]}, line]
    lines, result = grade(rows, "--data.answer_match", "click", "--reward.click_scale", "resized")
    assert [line["correct"] for line in lines] == [True, True, False]
    result.refused("line 4", "needs an image")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"answer": "7"}, "needs `text`"),
        ({"text": "7"}, "needs an `answer`"),
        ({"text": "A", "answer": 1, "options": [1, 2]}, "an index or an option's text"),
    ],
)
def test_a_bad_line_is_named(grade, bad, message):
    grade([LINE, bad])[1].refused("replies.jsonl, line 2", message)


def test_a_reward_gets_every_column_and_may_use_an_alarm_and_print(grade):
    names = [f"tests.support.rewards:{name}" for name in ("reads_clashing_columns", "uses_an_alarm")]
    row = {"text": "reply", "answer": {"target": 4}, "completions": 1, "self": 2}
    (line,), result = grade([row], "--data.answer_match", names[0], "--reward.functions", json.dumps(names))
    assert list(line["rewards"].values()) == [7, 0.5] and (line["correct"], line["score"]) == (True, 1)
    assert "`completions` as `row_completions`" in result.output and "the alarm rang" in result.output


@pytest.mark.parametrize("how", ["in a process", "and hides it"])
def test_a_reward_that_hangs_ends_the_process_with_its_name_and_row(tmp_path, how):
    check_a_hung_reward_ends_the_process(tmp_path, how, status=1)


def test_a_reward_that_exits_as_it_is_imported(grade, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)")
    monkeypatch.syspath_prepend(tmp_path)  # a forked rank is given this process's path
    grade([LINE], "--data.answer_match", "script:reward")[1].refused("cannot load script:reward", "sys.exit(0)")


def test_a_reward_that_exits_fails_the_run_on_every_rank(tmp_path, base):
    settings = base | {"loss.routing": "grpo", "data.answer_match": "tests.support.rewards:exits_on_r4"}
    train(tmp_path, settings, ranks=2).refused("(id r4)", "exits_on_r4 called sys.exit()")
