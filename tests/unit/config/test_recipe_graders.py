"""Recipes grade as the manual advises: mathematics by `math`, and ChartQA by its published metric."""

import pytest

from opsd.config.loading import load_config
from opsd.rewards.grader import Grader
from opsd.types import Replies
from tests.support.files import write_rows
from tests.support.parts import read_examples


def verdicts(folder, recipe, answer, replies):
    (example,) = read_examples(write_rows(folder / "rows.jsonl", [{"prompt": "Q", "answer": answer}]))
    grader = Grader(load_config(f"{recipe}.yaml"))
    return grader.grade(example, Replies(replies, [()] * len(replies)), 1, check=True, rewards=False).correct


@pytest.mark.parametrize("recipe", ["text_maths", "qwen3_8b_self", "qwen3_32b_to_8b"])
def test_a_maths_recipe_finds_the_box_and_compares_its_value(tmp_path, recipe):
    assert verdicts(tmp_path, recipe, "x+1", [r"So it is \boxed{1+x}.", r"So it is \boxed{x+2}."]) == [True, False]


@pytest.mark.parametrize("recipe", ["chartqa_tables", "llava_ov_chartqa"])
def test_a_chartqa_recipe_scores_as_the_published_metric_does(tmp_path, recipe):
    assert verdicts(tmp_path, recipe, "0.18", ["18%", "0.185", "0.18%"]) == [True, True, False]
