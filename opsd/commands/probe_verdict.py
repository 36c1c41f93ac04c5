"""What `opsd probe` concludes from its scores: whether the teacher leads, and what else could explain that."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from opsd.reporting import paired_lead
from opsd.types import Example, View

Scores = Mapping[str, Sequence[float]]  # for each of the probe's conditions, one score for each example
Flags = Mapping[str, Sequence[bool]]  # laid out like `Scores`

# The verdict mentions another explanation, such as cut-off replies, if that accounts for a notable share of the lead or
# of the examples. At the decisive share, that explanation becomes its conclusion.
_NOTABLE_SHARE = 0.25
_DECISIVE_SHARE = 0.5


def verdict(scores: Scores, at_cap: Flags, answer_shown: Sequence[bool]) -> str:
    """Return the probe's verdict on whether the teacher will help, as a few sentences.

    Many readers stop after the first sentence, so whatever overturns the plain reading of the scores comes first.

    Args:
        scores: Each example's score, by condition, such as "student" or "teacher".
        at_cap: Whether each reply ran to the token limit, by condition.
        answer_shown: Whether the teacher's prompt gives away each example's answer.
    """
    if _leads(scores, "teacher", "student"):
        sentences = _explain_lead(scores, at_cap, answer_shown)
    else:
        sentences = _explain_lack_of_lead(scores, at_cap, answer_shown)
    has_blank_control = "student_on_blank_image" in scores and any(scores["student"])
    if has_blank_control and not _leads(scores, "student", "student_on_blank_image"):
        sentences.append("The student does about as well on a blank image, so it is hardly using the picture.")
    return " ".join(sentences)


def _explain_lead(scores: Scores, at_cap: Flags, answer_shown: Sequence[bool]) -> list[str]:
    """Return the verdict's sentences for a teacher that leads the student.

    They warn if much of the lead comes from answers in the teacher's prompt, or from student replies that were cut off.
    """
    lead, _ = paired_lead(scores["teacher"], scores["student"])
    capped_part = lead_at_cap(scores, at_cap)
    shown_part = _lead_on(scores, answer_shown)
    if shown_part >= _DECISIVE_SHARE * lead:
        opening = "this teacher is told the answer, so its lead is no evidence that it helps, and it may do harm."
    elif capped_part >= _DECISIVE_SHARE * lead:
        opening = "this teacher may teach only shorter answers, since it leads mostly where the student is cut off."
    else:
        opening = "this teacher should help."
    sentences = [opening, f"It leads the student by {_describe_gap(scores)}."]
    if shown_part >= _NOTABLE_SHARE * lead:
        sentences.append(_explain_shown_answers(scores, answer_shown))
    if capped_part >= _NOTABLE_SHARE * lead:
        sentences.append(
            f"It wins {capped_part * 100:.0f} points where only the student's reply runs to the cap, so that part of "
            "the lead may be the answer's form. Raise eval.max_new_tokens, or train a control by SFT on a few rows."
        )
    if "teacher_with_shuffled_privilege" in scores and not _leads(scores, "teacher", "teacher_with_shuffled_privilege"):
        sentences.append("It does about as well with another row's privilege, so the lead is not from the content.")
    return sentences


def _explain_lack_of_lead(scores: Scores, at_cap: Flags, answer_shown: Sequence[bool]) -> list[str]:
    """Return the verdict's sentences for a teacher with no significant lead: it is cut off, worse, or no better."""
    gap = _describe_gap(scores)
    teacher_results = zip(at_cap["teacher"], scores["teacher"], strict=True)
    cut_off_share = fmean(is_cut_off and score < 1 for is_cut_off, score in teacher_results)
    if cut_off_share >= _NOTABLE_SHARE:
        return [
            f"this teacher cannot be judged yet, since {cut_off_share:.0%} of its replies were cut off without a "
            "right answer.",
            f"The student runs to the cap in {fmean(at_cap['student']):.0%} of its replies, and they differ by {gap}.",
            "Raise eval.max_new_tokens, or ask for shorter answers, and probe again.",
        ]
    is_told_the_answer = fmean(answer_shown) > _DECISIVE_SHARE
    if _leads(scores, "student", "teacher"):
        sentences = ["this teacher is likely to harm.", f"It trails the student by {gap}."]
    else:
        sentences = ["no evidence that this teacher helps.", f"It differs from the student by {gap}."]
        if not is_told_the_answer:
            sentences.append("Try a stronger teacher or privilege, or more examples.")
    if is_told_the_answer:
        sentences.append(_explain_shown_answers(scores, answer_shown))
    return sentences


def _explain_shown_answers(scores: Scores, answer_shown: Sequence[bool]) -> str:
    """Return advice about a teacher whose prompt contains the answer, which it either copies or overlooks."""
    opening = f"The teacher's prompt holds the answer in {fmean(answer_shown):.0%} of the examples"
    scores_when_shown = [score for score, is_shown in zip(scores["teacher"], answer_shown, strict=True) if is_shown]
    if fmean(scores_when_shown) < 0.5:
        return (
            f"{opening}, yet it is mostly wrong on those, so it hardly reads that. Give it evidence or rules instead."
        )
    return f"{opening}. Copying says nothing of what the student can learn, so compare the run with SFT."


def _leads(scores: Scores, first: str, second: str) -> bool:
    """Return whether the condition `first` scores above `second` by more than the 95% margin."""
    lead, margin = paired_lead(scores[first], scores[second])
    return lead > margin


def _describe_gap(scores: Scores) -> str:
    """Format the size of the gap between teacher and student in percentage points, with its 95% margin."""
    lead, margin = paired_lead(scores["teacher"], scores["student"])
    return f"{abs(lead) * 100:.0f} points (give or take {margin * 100:.0f})"


def _lead_on(scores: Scores, is_chosen: Sequence[bool]) -> float:
    """Return the part of the teacher's mean lead over the student that the chosen examples contribute."""
    contributions = []
    for teacher_score, student_score, is_counted in zip(scores["teacher"], scores["student"], is_chosen, strict=True):
        contributions.append(teacher_score - student_score if is_counted else 0.0)
    return fmean(contributions)


def lead_at_cap(scores: Scores, at_cap: Flags) -> float:
    """Return the part of the teacher's lead from examples on which only the student's reply ran to the token limit."""
    pairs = zip(at_cap["student"], at_cap["teacher"], strict=True)
    return _lead_on(scores, [student_at_cap and not teacher_at_cap for student_at_cap, teacher_at_cap in pairs])


def shows_answer(example: Example) -> bool:
    """Return whether the teacher's prompt gives away a gold answer.

    It must mention the answer more often than the student's prompt does, since the question may list it as a choice.
    """
    return any(
        _count_mentions(answer, example.teacher) > _count_mentions(answer, example.student)
        for answer in example.answers
        if answer
    )


def _count_mentions(answer: str, view: View) -> int:
    """Count the occurrences of `answer` in a prompt's messages, as a whole word or number."""
    pattern = rf"(?<!\w)(?<!\d[.,]){re.escape(answer)}(?!\w|[.,]\d)"
    # An option's letter keeps its case, or the article "a" would give the answer "A" away.
    flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG
    return sum(len(re.findall(pattern, message.text, flags)) for message in view.messages)
