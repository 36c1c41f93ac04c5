import pytest

from opsd.rewards.matching import is_correct


@pytest.mark.parametrize(
    ("reply", "answer", "exact", "relaxed"),
    [
        (" 7.", "7", True, True),
        ("7.0", "7", True, True),
        ("south.", "South", True, True),
        ("1,200", "1200", True, True),
        ("29%", "29", True, True),
        (".5", "0.5", True, True),
        ("1.05", "1", False, True),
        ("-96", "-100", False, True),
        ("106", "100", False, False),
        ("0.01", "0", False, False),
        ("1,2", "12", False, False),
        ("7 or 8", "7", False, False),
        ("", "0", False, False),
    ],
)
def test_matches(reply, answer, exact, relaxed):
    assert (is_correct(reply, [answer], False), is_correct(reply, [answer], True)) == (exact, relaxed)


def test_any_listed_answer_counts():
    assert is_correct("grey", ["gray", "grey"], False)
