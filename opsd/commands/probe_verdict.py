"""What `opsd probe` concludes from its scores: whether the teacher leads, and what else could explain that."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from opsd.reporting import paired_lead
from opsd.types import Example, View

Scores = Mapping[str, Sequence[float]]  # for each row of the probe's table, by example
Flags = Mapping[str, Sequence[bool]]

_NOTABLE_SHARE = 0.25
_DECISIVE_SHARE = 0.5


def verdict(scores: Scores, at_cap: Flags, answer_shown: Sequence[bool]) -> str:
    """Put the probe's findings into words. `answer_shown` has `shows_answer` for each example.

    Many readers stop after the first sentence, so whatever overturns the plain reading of the scores comes first.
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
    """Say whether the teacher copies the answers that it is shown, or overlooks them."""
    opening = f"The teacher's prompt holds the answer in {fmean(answer_shown):.0%} of the examples"
    scores_when_shown = [score for score, is_shown in zip(scores["teacher"], answer_shown, strict=True) if is_shown]
    if fmean(scores_when_shown) < 0.5:
        return (
            f"{opening}, yet it is mostly wrong on those, so it hardly reads that. Give it evidence or rules instead."
        )
    return f"{opening}. Copying says nothing of what the student can learn, so compare the run with SFT."


def _leads(scores: Scores, first_row: str, second_row: str) -> bool:
    """Return whether the first row's lead over the second is beyond its 95% interval."""
    lead, margin = paired_lead(scores[first_row], scores[second_row])
    return lead > margin


def _describe_gap(scores: Scores) -> str:
    lead, margin = paired_lead(scores["teacher"], scores["student"])
    return f"{abs(lead) * 100:.0f} points (give or take {margin * 100:.0f})"


def _lead_on(scores: Scores, is_chosen: Sequence[bool]) -> float:
    """Return the part of the teacher's lead that comes from the chosen examples."""
    examples = zip(scores["teacher"], scores["student"], is_chosen, strict=True)
    return fmean((teacher_score - student_score) * chosen for teacher_score, student_score, chosen in examples)


def lead_at_cap(scores: Scores, at_cap: Flags) -> float:
    """Return the part of the teacher's lead that comes from examples on which only the student runs to the cap."""
    pairs = zip(at_cap["student"], at_cap["teacher"], strict=True)
    return _lead_on(scores, [student_at_cap and not teacher_at_cap for student_at_cap, teacher_at_cap in pairs])


def shows_answer(example: Example) -> bool:
    """Return whether the teacher's words name an answer more often than the student's, whose question may list it."""

    def count(answer: str, view: View) -> int:
        whole = rf"(?<!\w)(?<!\d[.,]){re.escape(answer)}(?!\w|[.,]\d)"
        # An option's letter keeps its case, or the article "a" would give the answer "A" away.
        flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG
        return sum(len(re.findall(whole, message.text, flags)) for message in view.messages)

    return any(count(answer, example.teacher) > count(answer, example.student) for answer in example.answers if answer)
