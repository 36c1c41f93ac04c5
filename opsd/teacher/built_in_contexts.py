"""The teacher contexts that opsd ships. Each decides what a teacher is shown, and has the signature of a user's."""

import re
from collections.abc import Sequence

from opsd.plugins import Row, Sample, TeacherPrompt

_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


def student(row: Row) -> TeacherPrompt:
    """Show the teacher exactly what the student sees.

    Like any context, this replaces the row's `teacher_prompt` and `teacher_images`.
    """
    return TeacherPrompt()


def images(row: Row) -> TeacherPrompt:
    """Show the teacher the row's images and videos without the question, as ViGOS does (arXiv 2606.19120)."""
    return TeacherPrompt("")


def sibling(
    row: Row,
    samples: Sequence[Sample],
    *,
    threshold: float = 0.5,
    with_sibling: str = "{question}\n\nThis solution is correct:\n{sibling}\n\nNow solve the question yourself.",
    with_feedback: str
    | None = "{question}\n\nAn attempt failed, with this feedback:\n{feedback}\n\nNow solve the question yourself.",
) -> list[str | None]:
    """Show the teacher another, correct sample of the same group, or else feedback, as SDPO does (arXiv 2601.20802).

    Args:
        row: The row that was sampled.
        samples: Its graded samples.
        threshold: The lowest reward at which a sample counts as correct.
        with_sibling: The template of the teacher's prompt when another sample is correct.
        with_feedback: The template when none is, but the sample has feedback. None turns this case off.

    Returns:
        The teacher's prompt for each sample, or None for a sample that the teacher should not score.
    """
    correct_samples = [sample for sample in samples if sample.reward >= threshold]

    def prompt_for(sample: Sample) -> str | None:
        for candidate in correct_samples:
            # The teacher would only copy the sample itself, and an episode with another opening solved another problem.
            if candidate is not sample and candidate.opening == sample.opening:
                return with_sibling.format(question=row.question, sibling=_solution_text(candidate))
        if with_feedback and sample.feedback:
            return with_feedback.format(question=row.question, feedback=sample.feedback)
        return None

    return [prompt_for(sample) for sample in samples]


def _solution_text(sample: Sample) -> str:
    """Return a sample's text without its `<think>` blocks, and with an episode's observations between its turns."""
    lines = []
    for turn in sample.turns:
        lines.append(_THOUGHT.sub("", turn.text).strip())
        if turn.observation is not None:
            lines.append(f"Observation: {turn.observation}")
    return "\n".join(lines)


BUILT_IN_CONTEXTS = {"images": images, "sibling": sibling, "student": student}
