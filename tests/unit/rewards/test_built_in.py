"""The built-in graders, on replies as models write them. The grades are model-labelled."""

import functools
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from opsd.errors import UserError
from opsd.holders import open_student
from opsd.models import decode_replies
from opsd.models.encoding import encode
from opsd.rewards.grader import Grader
from opsd.rewards.mathematics import checker
from opsd.types import Example, Replies, View
from tests.support.checkpoints import qwen_vl
from tests.support.files import write_rows
from tests.support.parts import make_config, read_examples, trajectories_of

GSM8K = "Six boxes hold 6*200=<<6*200=1200>>1200 pens.\n#### 1,200"
COLOURS = ("blue", "red", "A dog", "E. coli", "B", "12 cm", "A and B")


@functools.cache
def grader(match, extract=None):
    settings = {"data.answer_match": match, "reward": {"extract": extract, "click_scale": 1000, "bbox_scale": 1000}}
    return Grader(make_config(settings))


def grades(match, texts, answers=(), extract=None, options=(), **fields):
    answers = (answers,) if isinstance(answers, str) else tuple(answers)
    example = Example(1, "line 1", View((), ()), View((), ()), answers, fields, options=options)
    grader(match, extract).require_gradable(example, check=True, rewards=True)
    return grader(match, extract).grade(example, Replies(texts, [()] * len(texts)), 1, check=True, rewards=True)


def misgraded(match, right, wrong, *arguments, **keywords):
    texts = [*right, *wrong]
    found = grades(match, texts, *arguments, **keywords).correct
    return [text for text, correct in zip(texts, found, strict=True) if correct != (text in right)]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "29",
            ["$29.00", "**29**.", "`29`", "€ 29", r"\(29\)", "$29$", "x = 29", "\uff12\uff19"],
            ["-29", "2 9", "29k"],
        ),
        ("$29", ["29", r"\$29"], ["€29", "29%"]),
        ("-3", ["\u22123", "-$3", "$-3", "-3.0"], ["3", "--3"]),
        ("0.5", ["1/2", r"\dfrac12", "½", "5e-1", r"5 \times 10^{-1}"], ["2/1", "1/0", "50%"]),
        ("12345678901234567890", ["12,345,678,901,234,567,890"], ["12345678901234567891"]),
        ("1200", ["1{,}200", r"1\,200"], ["1, 200", "1.200"]),
        ("New York", ["**new york.**", "<|object_ref_start|>New York<|object_ref_end|>"], ["NewYork", "York"]),
        ("*", ["*"], ["", "**"]),
        ("7", ["<think>8</think>\n\n7", "8 or so</think>7"], ["<think>7", "<think>7</think>", "</think><think>7"]),
        (GSM8K, ["1200", GSM8K], ["200"]),
        (r"5\text{ cm}", ["5", "5 cm", r"5.0\text{ centimetres}"], [r"5\text{ m}", r"5\text{ cm}^2"]),
        ("5", [r"5\text{ m/s}^2", r"5\text{ in.}"], [r"5\text{ million}", r"5\text{ or more}", r"5\text{i}"]),
        (r"8\text{ p.m.}", [r"8\text{ PM}"], [r"8\text{ a.m.}", "8"]),
        ("36 (marbles)", ["36"], ["35", "36 (cm)"]),
    ],
)
def test_exact(answer, right, wrong):
    assert not misgraded("exact", right, wrong, answer)


def test_relaxed_gives_no_tolerance_to_what_may_be_a_season():
    assert not misgraded("relaxed", ["2019/2020"], ["2018/2019"], "2019/2020")
    assert not misgraded("relaxed", ["$105", "95%"], ["105.1"], "100")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (GSM8K, ["1200", r"\$1,200", r"1200 \text{ pens}"], ["200", "1201"]),
        (r"#### Step 1\nSo $x=\boxed{\dfrac{2}{7}}$.", [r"\frac27", r"\frac{2}{7}", "2/7"], [r"\frac72", "1"]),
        (r"\left( 3, \frac{\pi}{2} \right)", [r"(3,\frac{\pi}{2})"], [r"[3,\frac{\pi}{2})"]),
        (r"35^\circ", ["35", r"35^{\circ}", "35°"], [r"35\%"]),
        (r"16\mbox{ cm}^2", ["16", r"\mathbf{16}"], ["16^2"]),
        (r"2\sqrt3 + x^{2}", [r"2 \sqrt{3}+x^2", "2√3 + x²"], [r"2\sqrt{3}+x^3"]),
        (r"\text{(C)}", ["C", "(C)"], ["D"]),
        ("y = 2x + 3", ["y=2x+3", "2x + 3"], ["x=2x+3"]),
    ],
)
def test_boxed(answer, right, wrong):
    right, wrong = ([rf"Not \boxed{{0}}, but $\boxed{{{each}}}$." for each in some] for some in (right, wrong))
    assert not misgraded("exact", right, wrong, answer, "boxed")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "2",
            ["It is **2**.", "2 m²", "2 cm^{3}", "2 cm3", "so x_1 = 2", "from 1-2", "Rs.2", "- 2", "so 4/2", "是2个"],
            [
                "so 1/2",
                r"so \sqrt{2}",
                "so 3^2",
                "so 2^3",
                r"so 2\pi",
                "x > 2",
                "at 1:2",
                "是-2",
                "so .2",
                "is \u20132",
            ],
        ),
        ("3.5", ["so 3 1/2 cups", r"so $3\frac{1}{2}$", "3½ cups", "<a>3.5</a>"], ["so 5", "so 1/2"]),
        ("-5", ["a loss of -$5", r"\(-\$5\)", "x=-5", "so $-5$"], ["10-5", "COVID-5"]),
        ("1500", [r"so 1.5 \times 10^3", "so 1.5e3 J", "(1,500)"], ["so 1,5000"]),
        (GSM8K, ["<<1+1=2>>1200"], ["so 200"]),
        ("She has 3, so the answer is 42.", ["so 42"], ["so 3"]),
        ("12 cm^2", ["so 12"], ["so 2"]),
        ("3+4=7", ["so 7"], ["so 4"]),
        ("x > 5", ["so x>5"], ["so x < 5", "so 5"]),
        ("(1, 2)", ["at (1,2)"], ["at (3, 2)", "so 2"]),
        ("3-n", ["3 - n"], ["so 3"]),
        (r"2\sqrt{3}", [r"so $2\sqrt3$"], [r"so 5\sqrt{3}", "so 2", "so 3"]),
        ("1, 2", ["1, 2"], ["so 2", "so 1"]),
        ("5", ["Answer: 5, since 10 is twice that", "So 5 (half of 10).", r"\boxed{5} of 7", "5 in all"], ["4 or 5"]),
        ("5", ["so 5 cm", "so 5m", "so 5 square feet"], ["so 5 million", "so 5k", "so 5x", "so negative 5"]),
        ("5 million", ["about 5,000,000", "so $5 million"], ["so 5", "so 5 billion"]),
        ("5 m", ["so 5", "It is 5 metres."], ["It is 5 cm."]),
        ("8:15 p.m.", ["at 8:15 PM."], ["at 8:15 a.m.", "at 8:15"]),
        ("3 hours 10 minutes", ["It takes 3 hr and 10 min."], ["It takes 4 hours 10 minutes.", "so 10"]),
        ("36 (marbles)", ["He has 36 marbles."], ["He has 35."]),
    ],
)
def test_last_number(answer, right, wrong):
    assert not misgraded("exact", right, wrong, answer, "last_number")


def test_a_pattern_that_names_the_end_of_thinking_still_sees_it():
    assert not misgraded("exact", ["<think>8</think> 7"], ["7"], "7", "</think>(.*)")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (GSM8K, ["He pays $600 twice, so $1,200.", "#### 1200", "答案是1200", r"\boxed{1200 dollars}"], ["So 200."]),
        (
            r"Halving gives $\boxed{\frac{\sqrt{2}}{2}}$ of the 4.",
            [r"\boxed{\frac{1}{\sqrt2}}", r"The answer is 1/\sqrt{2}.", "√2/2", r"<answer>2^{-1/2}</answer>"],
            [r"\boxed{\sqrt{2}}", "So it is 2", r"<think>\boxed{\frac{\sqrt2}{2}}", r"\boxed{\frac{\sqrt2}{2}", ""],
        ),
        ("3", [r"\boxed{1}, no: \boxed{3}", "So $x = 3$."], [r"The answer is 3\sqrt{2}", r"\boxed{1} or \boxed{3}"]),
        ("-2, 5", [r"$\boxed{5}$ and $\boxed{-2}$", r"\boxed{5, -2}"], [r"\boxed{5}"]),
        ("(x+1)^2", [r"\boxed{x^2+2x+1}", r"We get \(1 + 2x + x^2\)."], [r"\boxed{x^2+1}", "So it is 2"]),
        (r"[1, \infty)", [r"\boxed{\left[1,\infty\right)}"], [r"\boxed{(1,\infty)}"]),
        (r"40\%", [r"\boxed{0.4}", r"\boxed{40}"], [r"\boxed{4}"]),
        (r"\frac13", [r"\boxed{0.333333}"], [r"\boxed{0.33}"]),
        ("0.0000001", [r"\boxed{10^{-7}}"], [r"\boxed{0.0000002}"]),
        ("12345678901234567", [], [r"\boxed{12345678901234568}"]),
        (r"\text{Evelyn}", [r"\boxed{Evelyn}"], [r"\boxed{Angela}"]),
    ],
)
def test_math(answer, right, wrong):
    assert not misgraded("math", right, wrong, answer)


def test_math_ends_an_endless_calculation_outside_the_main_thread_and_goes_on(monkeypatch, caplog):
    assert grades("math", [r"\boxed{2^3}"], "8").correct == [True]
    before = set(psutil.Process().children())
    monkeypatch.setattr(checker, "CPU_SECONDS", 0.5)
    with ThreadPoolExecutor() as pool, caplog.at_level(logging.WARNING):
        found = pool.submit(grades, "math", [r"\boxed{(9^{9^{9^{9}}}, 1)}", r"\boxed{2^3}"], "8").result()
    assert found.correct == [False, True] and "line 1: math gave up" in caplog.text
    assert len(before - set(psutil.Process().children())) == 1


def test_math_names_its_package_if_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="pip install math-verify"):
        Grader(make_config({"data.answer_match": "math"}))


@pytest.mark.parametrize(
    ("match", "answers", "scores"),
    [
        ("chartqa", ["42"], {" 42.": 1, "44": 1, "45": 0, "42%": 0, "$42": 0}),
        ("chartqa", ["Yes"], {" yes\n": 1, "Yes.": 0}),
        ("chartqa", ["0"], {"0": 1, "0.0": 0}),
        ("chartqa", ["1200"], {"1,200": 0}),
        ("anls", ["Coca Cola", "Coke"], {" coca  cola": 1, "CocaCola": 8 / 9, "cake": 0.75, "co": 0.5, "c": 0, "": 0}),
        ("vqa", ["2"] * 4 + ["three"] * 3 + ["a lot"] * 2 + ["5"], {"Two.": 1, "3": 0.9, "lot": 0.6, "5": 0.3, "6": 0}),
        ("vqa", ["don't walk"] * 5 + ["t-shirt", "1,000", "2.5", "x", "x"], {"Dont walk!": 1, "T shirt": 0.3, "25": 0}),
        ("vqa", ["cat"], {"The cat": 1, "dog": 0}),
    ],
)
def test_published_metrics_reward_their_score_and_only_the_whole_is_right(match, answers, scores):
    found = grades(match, list(scores), answers)
    assert found.scores == found.totals == pytest.approx(list(scores.values()))
    assert found.correct == [score == 1 for score in scores.values()]


def test_a_published_metric_gets_the_last_number_without_its_unit():
    assert not misgraded("chartqa", ["It is 5.2 million.", "About 5.2 cm"], ["It is 6 million."], "5.2", "last_number")


def test_the_documented_pattern_lets_chartqa_pass_a_full_stop():
    assert not misgraded("chartqa", [" Yes.", "yes"], ["No."], "Yes", r"^.*[^.\s]")


CHOOSES_B = [
    *("b.", "[B]", "B) Paris", "B: Paris", "Option B", "**Answer:** B", "The correct answer is:\n\n**B. Paris**"),
    *("The best option is (B) Paris.", r"\boxed{\text{B}}", r"So $\boxed{\textbf{(B)}\ 12}$", '{"answer": "B"}'),
    *("<answer>B</answer>", "<think>A? The answer is A.</think>B", "答案\uff1aB。", "故选B", "正确答案为\uff08B\uff09"),
    *(
        "I choose B because A is red.",
        "B is correct.",
        "Therefore, B",
        "It is B, since A is short.",
        "Option A is wrong. Option B is correct. Option C is red.",
    ),
    *("It is not (A) but (B).", "(A) is wrong, so (B)", "Answer: A tall tree, so (B).", "Answer: I think it is B"),
    *("The answer is A. Wait, no: the answer is B.", "A. red: no\nB. blue: yes\nC. green: no\n\nB", "B\n\nA. is red"),
    *("It is the tallest.\nB. Paris", "The answer is B, and C is wrong.", "B<|im_end|>", "The answer is option B."),
]
CHOOSES_NOTHING = [
    *("", "A dog", "I see", "B or C", "Answer: B and C", "Answer: (A), (B)", "Answer: (B)(C)", "Answer: BC", "P(B)"),
    *("(A) or (B)", "The answer is not B.", "The answer is a dog.", "A. red\nB. blue\nC. green", "<think>Answer: B"),
    *("Option B is incorrect.", "Both (A) and (B) are correct.", "B cells make antibodies", "U.S. troops"),
]


@pytest.mark.parametrize("letter", "ABCIU")
def test_choice(letter):
    right = CHOOSES_B if letter == "B" else []
    assert not misgraded("choice", right, CHOOSES_B + CHOOSES_NOTHING, letter)


@pytest.mark.parametrize("match", ["choice", "exact", "relaxed", "math"])
@pytest.mark.parametrize(
    ("letter", "right", "wrong"),
    [
        ("B", ["B", "(b)", "Red.", "B. red", "(B) Red", "**B**: red"], ["blue", "A. blue", "A. red", "A and B"]),
        ("A", ["A", "blue"], ["A dog", "A and B"]),
        ("C", ["a dog", "C. A dog"], ["A"]),
        ("D", ["E. coli", "D. E. coli"], ["E"]),
        ("E", ["E", "E. B"], ["B", "E. coli"]),
        ("G", ["G", "A and B"], ["A", "B"]),
    ],
)
def test_a_row_with_options_takes_the_letter_the_text_or_both(match, letter, right, wrong):
    assert not misgraded(match, right, wrong, (letter, COLOURS[ord(letter) - ord("A")]), options=COLOURS)


def test_an_options_text_inside_a_longer_reply():
    right, wrong = ["The answer is E. coli.", "E. coli causes it.", r"\boxed{D}"], ["The answer is E."]
    assert not misgraded("choice", right, wrong, ("D", "E. coli"), options=COLOURS)
    assert not misgraded("relaxed", ["101"], ["102"], ("A", "100"), options=("100", "102"))
    assert not misgraded("math", [r"So \boxed{B}", r"\boxed{2^3}"], [r"\boxed{A}"], ("B", "8"), options=("6", "8"))


CLICKS = [
    "<|object_ref_start|>tab (1,2)<|object_ref_end|><|box_start|>(X0,200),(X2,300)<|box_end|>",
    "<ref>row 3</ref><box>(X0,200),(X2,300)</box>",
    "<ref>[1, 2]</ref><box>[[X0, 200, X2, 300]]</box>",
    "the 2nd tab[[X0, 200, X2, 300]]",
    '```json\n[\n\t{"bbox_2d": [X0, 200, X2, 300], "label": "cell (3, 4)"}\n]\n```',
    '[{"point_2d": [\n  X1,\n  250\n], "label": "OK"}]',
    '<points x1="X1" y1="250" alt="page 1, 2">page (1, 2)</points>',
    'Not (9,9).\n<tool_call>\n{"name": "computer_use", "arguments": {"action": "left_click", "coordinate": [X1, 250]}}',
    "Thought: not (9,9).\nAction: click(start_box='<|box_start|>(X1,250)<|box_end|>')",
    '{"action_type": 4, "click_point": (X1.0,250.5)}',
    '{"y": 250, "x": X1}',
    '{"x1": X0, "y1": 200, "x2": X2, "y2": 300}',
    "<bbox>X0 200 X2 300</bbox>",
    "<think>(9,9)</think>Click at X1, 250.",
    "X1 250",
    "It spans [0, 0, 999, 999], so click (X1, 250).",
    "坐标是\uff08X1\uff0c250\uff09",
]


def test_click():
    def placed(left):
        return [
            each.replace("X0", str(left)).replace("X1", f"{left + 100}").replace("X2", f"{left + 200}")
            for each in CLICKS
        ]

    hedges = ["(150,250) or (160,250)", '<points x1="140" y1="250" x2="160" y2="250">', "(140,250),(150,250),(160,250)"]
    hedges += ["[[100,200,200,300],[0,0,9,9]]", "(200,300),(100,200)", "(-150,250)", "150", "<think>(150,250)"]
    assert not misgraded("click", placed(50), placed(150) + hedges, bbox=[100, 200, 200, 300])
    assert not misgraded("click", ["(150,250)"], ["(50,250)"], '{"bbox_2d": [100, 200, 200, 300]}')


def test_qwen2_5_vl_clicks_in_pixels_of_the_image_that_it_was_shown(tmp_path):
    Image.new("RGB", (400, 200)).save(tmp_path / "screen.png")
    row = {"prompt": "Click the button.", "images": ["screen.png"], "bbox": [300, 100, 380, 180]}
    (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [row]))
    settings = {"student.model": qwen_vl(tmp_path / "model", architecture="Qwen2_5_VL"), "data.answer_match": "click"}
    for scale, expected in (("resized", [True, False]), ("pixels", [False, True])):
        config = make_config(settings | {"reward.click_scale": scale})
        family = open_student(config).family
        ids = [tuple(family.tokenizer.encode(text)) for text in ("(119,49)", "(340,140)")]
        replies = decode_replies(family, example.student, encode(family, example.student), trajectories_of(ids))
        Grader(config).require_gradable(example, check=True, rewards=True)
        assert (
            replies.image_size == (70, 140)
            and Grader(config).grade(example, replies, 1, True, False).correct == expected
        )


def test_a_mapping_is_no_answer_for_a_built_in_grader():
    with pytest.raises(UserError, match="only a reward of your own can read"):
        grades("exact", ["7"], answer={"target": 7})


def test_degenerate_replies_are_wrong():
    """A pattern that backtracks would not finish them."""
    units = ["1", "1,", "1 ", "(", "(1,", " ", "\n", "*", "$", "{", r"\boxed{", "answer: ", "A", "#### ", "x=", "<ref>"]
    texts = [unit * (20_000 // len(unit)) + "?" for unit in units]
    for match, extract in (
        ("exact", "last_number"),
        ("exact", "boxed"),
        ("choice", None),
        ("click", None),
        ("anls", None),
    ):
        assert not misgraded(match, [], texts, "Z", extract, bbox=[100, 200, 200, 300])
