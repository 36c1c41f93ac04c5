import json

from opsd.commands.grade import grade
from opsd.config import load_config
from scripts.study.jobs import GRADING, RECIPE, flags
from tests.support.files import write_rows


def test_the_recipe_grades_as_chartqa_does_but_for_a_closing_full_stop(tmp_path, capsys):
    pairs = [("Yes.", "Yes"), ("103.5", "100"), ("18%", "0.18"), ("18%", "18"), ("No.", "Yes")]
    replies = write_rows(tmp_path / "replies.jsonl", [{"text": text, "answer": answer} for text, answer in pairs])
    grade(load_config(RECIPE), replies)
    printed = capsys.readouterr().out
    assert [json.loads(line)["correct"] for line in printed.splitlines()] == [True, True, True, False, False]


def test_the_study_keeps_the_grader_of_its_tables():
    config = load_config(RECIPE, flags(GRADING))
    assert (config.data.answer_match, config.reward.extract) == ("relaxed", None)
