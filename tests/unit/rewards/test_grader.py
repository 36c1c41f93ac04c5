import math
import re

import pytest
from PIL import Image

from opsd.errors import UserError
from opsd.rewards.answers import extract
from opsd.rewards.choices import choice_in
from opsd.rewards.grader import Grader
from opsd.types import Replies
from tests.support.checkpoints import byte_tokenizer
from tests.support.files import write_rows
from tests.support.parts import make_config, read_examples


@pytest.fixture
def grade(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    tokenizer = byte_tokenizer()

    def run(texts, row=None, **settings):
        written = {"prompt": "Q", "image": "a.png", "hint": "H"} | (row or {"answer": "A"})
        (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [written]))
        grader = Grader(make_config({key.replace("__", "."): value for key, value in settings.items()}))
        grader.require_gradable(example, check=True, rewards=True)
        replies = Replies(texts, [tuple(tokenizer.encode(text)) for text in texts])
        return grader.grade(example, replies, 5, check=True, rewards=True)

    return run


@pytest.mark.parametrize(
    ("rule", "text", "expected"),
    [
        ("boxed", r"\boxed{1}, no: \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        ("boxed", r"\boxed{1", None),
        ("last_number", "3 and 4 make -1,234.5.", "-1,234.5"),
        ("last_number", "from 2010-2015", "2015"),
        ("<answer>(.*?)</answer>", "<answer>1</answer><answer>\n2</answer>", "\n2"),
        ("[A-D]", "none", None),
    ],
)
def test_extraction(rule, text, expected):
    assert extract(text, rule) == expected


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        (" (b).", "B"),
        ("**C**", "C"),
        ("B. Paris", "B"),
        ("A guess: the answer is D.", "D"),
        ("A dog", None),
    ],
)
def test_choices(text, letter):
    assert choice_in(text) == letter


def test_built_in_rewards_add_up_by_weight_and_the_answer_check_decides_what_is_right(grade):
    functions = ["relaxed", {"name": "format", "weight": 0.1}]
    grades = grade(
        ["<a>100</a>", "<a>104</a>", "So <a>100</a>", "<a>7</a>", "100"],
        {"answer": "It is <a>100</a>"},
        reward={"functions": functions, "format": r"<a>\d+</a>", "extract": "<a>(.*)</a>"},
    )
    assert grades.totals == pytest.approx([1.1, 1.1, 1, 0.1, 0]) and grades.correct == [True, False, True, False, False]
    assert grade(["(a)", "B"], data__answer_match="choice").correct == [True, False]


@pytest.mark.parametrize(
    ("row", "reward", "inside", "outside"),
    [
        ({"bbox": [20, 10, 60, 50]}, {"click_scale": 1}, "(0.2,0.45)", "(0.35, 0.45)"),
        ({"bbox": [20, 10, 60, 50]}, {"click_scale": "pixels"}, "[30, 50]", "(30,40) or (31,40)"),
        (
            {"bbox": [0.1, 0.1, 0.3, 0.5]},
            {"click_scale": 1000, "bbox_scale": 1},
            "<point>[[300,450]]</point>",
            "(0.2,0.2)",
        ),
        ({"bbox": [100, 100, 300, 500]}, {"click_scale": "pixels", "bbox_scale": 1000}, "(59,49)", "(49,59)"),
        ({"answer": "<box>[[100,100,300,500]]</box>"}, {"click_scale": 1000}, "(200,400)", "here"),
    ],
)
def test_clicks(grade, row, reward, inside, outside):
    assert grade([inside, outside], row, data__answer_match="click", reward=reward).correct == [True, False]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"answer": "(0.1,0.2)"}, {"data__answer_match": "click", "reward__click_scale": 1}, "needs a `bbox`"),
        ({"bbox": [0.1, 0.1, 0.3, 0.5]}, {"data__answer_match": "click", "reward__click_scale": 1}, "bbox_scale to 1"),
        ({"answer": "Paris"}, {"data__answer_match": "choice"}, "a choice's letter"),
        (None, {"data__answer_match": "click"}, "needs reward.click_scale"),
        (None, {"reward__click_scale": "big"}, "reward.click_scale should be a number above 0, pixels or resized"),
        (None, {"reward__functions": "format"}, "needs reward.format"),
        (None, {"reward__functions": "exakt"}, "should be one of exact"),
        (None, {"reward__extract": "("}, "should be a regular expression"),
    ],
)
def test_mistakes(grade, row, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        grade(["x"], row, **settings)


def test_functions_are_called_as_trl_calls_them_so_its_own_work_unchanged(grade):
    overlong = {
        "name": "trl.rewards:get_soft_overlong_punishment",
        "arguments": {"max_completion_len": 20, "soft_punish_cache": 10},
    }
    functions = ["trl.rewards.think_format_reward", overlong, "tests.support.rewards:echoes_what_it_is_given"]
    grades = grade(["<think></think>", "skip"], reward__functions=functions)
    assert list(grades.rewards.values()) == [[1, 0], [-0.5, 0], [15, None]] and grades.totals == [15.5, 0]


@pytest.mark.parametrize("value", [1.0, [1.0], [[1.0], [2.0]], ["1", "2"], [1, math.nan], None, {0: 1, 1: 1}])
def test_a_reward_of_the_wrong_shape_names_itself_and_the_row(grade, value):
    function = {"name": "tests.support.rewards:returning", "arguments": {"value": value}}
    with pytest.raises(UserError, match=r"line 1 \(id 1\): the reward \S+:returning should return 2 finite"):
        grade(["a", "b"], reward__functions=[function])
