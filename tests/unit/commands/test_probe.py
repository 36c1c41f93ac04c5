import pytest

from opsd.commands.probe import verdict


@pytest.mark.parametrize(
    ("student", "teacher", "shuffled", "blank", "said", "unsaid"),
    [
        (20, 80, 20, 0, ["should help. It leads the student by 60 points"], "about as well"),
        (20, 80, 79, 20, ["should help", "not from the content", "hardly using the picture"], "harm"),
        (50, 52, 20, 0, ["no evidence"], "should help"),
        (80, 20, 20, 0, ["likely to harm"], "should help"),
    ],
)
def test_verdicts(student, teacher, shuffled, blank, said, unsaid):
    counts = {"student": student, "teacher": teacher, "teacher_with_shuffled_privilege": shuffled}
    scores = {
        key: [n < count for n in range(100)] for key, count in (counts | {"student_on_blank_image": blank}).items()
    }
    assert all(words in verdict(scores) for words in said) and unsaid not in verdict(scores)
