"""SDPO's context (arXiv 2601.20802): the teacher is shown a right sample of the same group, or else feedback."""

import re
from collections.abc import Sequence

from opsd.plugins import Row, Sample

_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


def sibling(
    row: Row,
    samples: Sequence[Sample],
    *,
    threshold: float = 0.5,
    with_sibling: str = "{question}\n\nThis solution is correct:\n{sibling}\n\nNow solve the question yourself.",
    with_feedback: str
    | None = "{question}\n\nAn attempt failed, with this feedback:\n{feedback}\n\nNow solve the question yourself.",
) -> list[str | None]:
    right = [sample for sample in samples if sample.reward >= threshold]

    def prompt(sample: Sample) -> str | None:
        # Never the sample itself, which its teacher would only copy.
        if other := next((each for each in right if each is not sample), None):
            return with_sibling.format(question=row.question, sibling=_THOUGHT.sub("", other.text).strip())
        if with_feedback and sample.feedback:
            return with_feedback.format(question=row.question, feedback=sample.feedback)
        return None

    return [prompt(sample) for sample in samples]
