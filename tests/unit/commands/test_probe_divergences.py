import pytest

from opsd.commands.probe_divergences import divergence_verdict
from opsd.reporting import TokenSum


def around(mean, sign=1):
    return [TokenSum(10 * mean * (1 + sign * 0.1 * (-1) ** n), 10) for n in range(20)]


@pytest.mark.parametrize(
    ("teacher", "controls", "said"),
    [
        (0, {}, "next to nothing to teach"),
        (0.2, {}, "nothing shows that it is better. Their divergence is 0.2 (give or take 0.0096)"),
        (0.2, {"teacher_without_privilege": 0.1}, "The privilege adds to it: without that, it is 0.1."),
        (0.2, {"teacher_without_privilege": 0.199}, "may be the model's own"),
        (0.2, {"teacher_with_shuffled_privilege": 0.199}, "may come from the prompt's form"),
        (0.2, {"teacher_with_shuffled_privilege": 0.4}, "the teacher reads the content"),
        (0.2, {"student_on_blank_image": 1e-5}, "hardly using the picture"),
    ],
)
def test_verdicts(teacher, controls, said):
    divergences = {"teacher": around(teacher)} | {key: around(mean, sign=-1) for key, mean in controls.items()}
    words = divergence_verdict(divergences, starting_kl=4 * teacher)
    assert said in words and "should help" not in words
