from types import SimpleNamespace

import pytest

from opsd.config import load_config
from opsd.errors import UserError
from opsd.setup.teacher_lead import require_lead


def replies(right, count, at_cap=False):
    return [SimpleNamespace(score=float(n < right), correct=n < right, at_cap=at_cap) for n in range(count)]


@pytest.mark.parametrize(("student", "teacher", "count"), [(2, 3, 20), (0, 7, 20), (200, 230, 600)])
def test_the_starter_trains_from_a_lead_of_five_points(student, teacher, count):
    require_lead(load_config("starter.yaml"), replies(student, count), replies(teacher, count))


@pytest.mark.parametrize(
    ("student", "teacher", "count", "at_cap", "phrases"),
    [
        (3, 3, 20, False, ["On 20 held-out", "teacher scores 15.0% and the student 15.0%", "stronger teacher.model"]),
        (9, 4, 20, False, ["teacher scores 20.0% and the student 45.0%", "lead of -25.0 points"]),
        (200, 229, 600, False, ["lead of 4.8 points", "asks for 5."]),
        (20, 20, 20, False, ["harder questions"]),
        (1, 1, 20, True, ["95% of the teacher's replies were cut off"]),
        (0, 0, 20, False, ["data.answer_match"]),
    ],
)
def test_a_smaller_lead_is_refused_with_its_figures_and_a_remedy_that_fits(student, teacher, count, at_cap, phrases):
    with pytest.raises(UserError) as refusal:
        require_lead(load_config("starter.yaml"), replies(student, count), replies(teacher, count, at_cap))
    for phrase in [*phrases, "--train.min_teacher_lead null"]:
        assert phrase in str(refusal.value)
