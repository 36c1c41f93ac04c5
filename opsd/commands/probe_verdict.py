"""What `opsd probe` concludes from its scores: whether the teacher leads, and what else could explain that."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from opsd.reporting import paired_lead
from opsd.types import Example, View

Scores = Mapping[str, Sequence[float]]  # for each row of the probe's table, by example
Flags = Mapping[str, Sequence[bool]]

_NOTABLE_SHARE = 0.25  # of the lead


def verdict(scores: Scores, at_cap: Flags | None = None, answer_shown: float = 0.0) -> str:
    """`answer_shown` is the share of examples for which `shows_answer` holds."""

    def leads(first: str, second: str) -> bool:
        lead, margin = paired_lead(scores[first], scores[second])
        return lead > margin

    lead, margin = paired_lead(scores["teacher"], scores["student"])
    gap = f"{abs(lead) * 100:.0f} points (give or take {margin * 100:.0f})"
    if lead > margin:
        words = f"this teacher should help. It leads the student by {gap}."
        if at_cap and (part := lead_at_cap(scores, at_cap)) >= _NOTABLE_SHARE * lead:
            words += (
                f" It wins {part * 100:.0f} points where only the student's reply runs to the cap, so part of the lead "
                "may be the answer's form. Raise eval.max_new_tokens, or train a control by SFT on a few rows."
            )
        if "teacher_with_shuffled_privilege" in scores and not leads("teacher", "teacher_with_shuffled_privilege"):
            words += " It does about as well with another row's privilege, so the lead is not from the content."
    elif lead < -margin:
        words = f"this teacher is likely to harm. It trails the student by {gap}."
    else:
        words = (
            f"no evidence that this teacher helps. It differs from the student by {gap}. "
            "Try a stronger teacher or privilege, or more examples."
        )
    if answer_shown > 0.5:
        words += f" The teacher's prompt holds the answer in {answer_shown:.0%} of the examples"
        if fmean(scores["teacher"]) < answer_shown / 2:
            words += ", yet it is mostly wrong, so it hardly reads that. Reword it, or put it after the question."
        else:
            words += ". Copying says nothing of what the student can learn, so compare the run with SFT."
    if "student_on_blank_image" in scores and any(scores["student"]) and not leads("student", "student_on_blank_image"):
        words += " The student does about as well on a blank image, so it is hardly using the picture."
    return words


def lead_at_cap(scores: Scores, at_cap: Flags) -> float:
    """The part of the teacher's lead that comes from examples on which only the student runs to the cap."""
    examples = zip(scores["teacher"], scores["student"], at_cap["teacher"], at_cap["student"], strict=True)
    return fmean((theirs - ours) * (we_run_on and not they_do) for theirs, ours, they_do, we_run_on in examples)


def shows_answer(example: Example) -> bool:
    """Whether the teacher's words name an answer more often than the student's, whose question may list it."""

    def count(answer: str, view: View) -> int:
        whole = rf"(?<!\w)(?<!\d[.,]){re.escape(answer)}(?!\w|[.,]\d)"
        return sum(len(re.findall(whole, message.text)) for message in view.messages)

    return any(count(answer, example.teacher) > count(answer, example.student) for answer in example.answers if answer)
