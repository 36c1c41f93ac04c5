import pytest

from opsd.commands.probe_verdict import lead_at_cap, shows_answer, verdict
from opsd.types import Example, Message, View


def first(count):
    return [n < count for n in range(100)]


NONE_AT_CAP = {"student": first(0), "teacher": first(0)}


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
    words = verdict(scores, NONE_AT_CAP, first(0))
    assert all(phrase in words for phrase in said) and unsaid not in words


@pytest.mark.parametrize(
    ("student", "teacher", "student_at_cap", "teacher_at_cap", "shown", "opening"),
    [
        (20, 95, 0, 0, 100, "this teacher is told the answer"),  # and copies it
        (25, 42, 0, 0, 100, "this teacher is told the answer"),  # the study's teacher that lost 14 points
        (0, 40, 0, 0, 40, "this teacher is told the answer"),  # in a minority of rows, which give the whole lead
        (20, 80, 0, 0, 30, "this teacher should help"),  # most of its lead comes from the other rows
        (80, 20, 0, 0, 100, "this teacher is likely to harm"),
        (2, 3, 97, 97, 0, "this teacher cannot be judged yet, since 94% of its replies were cut off"),
        (60, 5, 0, 90, 0, "this teacher cannot be judged yet"),  # it trails only because it is cut off
        (90, 91, 100, 100, 0, "no evidence"),  # right answers that fill a short cap were not cut off
        (7, 34, 90, 0, 0, "this teacher may teach only shorter answers"),
    ],
)
def test_the_first_sentence_is_the_true_one(student, teacher, student_at_cap, teacher_at_cap, shown, opening):
    scores = {"student": first(student), "teacher": first(teacher)}
    words = verdict(scores, {"student": first(student_at_cap), "teacher": first(teacher_at_cap)}, first(shown))
    assert words.startswith(opening)
    assert ("should help" in words) == ("should help" in opening)
    assert ("stronger teacher" in words) == (opening == "no evidence")


@pytest.mark.parametrize(("student", "teacher", "part"), [(50, 0, 0.3), (50, 30, 0.2), (25, 0, 0.05), (100, 100, 0)])
def test_the_lead_is_counted_where_only_the_student_runs_to_the_cap(student, teacher, part):
    """The teacher alone is right on examples 20 to 59."""
    scores = {"student": first(20), "teacher": first(60)}
    at_cap = {"student": first(student), "teacher": first(teacher)}
    assert lead_at_cap(scores, at_cap) == pytest.approx(part)
    words = verdict(scores, at_cap, first(0))
    assert (f"wins {part * 100:.0f} points where only the student's" in words) == (part >= 0.1)


@pytest.mark.parametrize(
    ("shown", "teacher", "said"), [(100, 90, ["Copying"]), (100, 40, ["hardly reads"]), (20, 90, []), (20, 5, [])]
)
def test_a_teacher_that_is_told_the_answer_either_copies_it_or_overlooks_it(shown, teacher, said):
    words = verdict({"student": first(20), "teacher": first(teacher)}, NONE_AT_CAP, first(shown))
    assert [each for each in ("Copying", "hardly reads") if each in words] == said


@pytest.mark.parametrize(
    ("question", "hint", "answer", "shown"),
    [
        ("How many?", "The answer is 5.", "5", True),
        ("How many?", "Add 15, 2.5, 5.1 and 5,000.", "5", False),
        ("Cats or dogs?", "Look at the ears.", "dogs", False),
        ("Cats or dogs?", "They are dogs.", "dogs", True),
        ("Which region?", "It is the south.", "South", True),
        ("Which option?", "Draw a line.", "A", False),
        ("Which set?", "It is [a, b]", "[a, b]", True),
        ("Which?", "Look left.", "", False),
    ],
)
def test_an_answer_is_shown_only_by_the_teachers_own_words(question, hint, answer, shown):
    student, teacher = (View((Message("user", (text,)),), ()) for text in (question, f"{hint}\n{question}"))
    assert shows_answer(Example(0, "row", student, teacher, (answer,), {})) == shown
