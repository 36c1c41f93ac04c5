"""What must be said beside held-out scores: that training did not improve them, or that they are of two measures."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opsd.scores import HeldOutScores

_LONGEST_VALUE = 80  # characters


def lack_of_gain(scores: HeldOutScores) -> str | None:
    """Return a sentence if there are evaluations after step 0, and none of them is better than it."""
    best = scores.best_step(step for step in scores.by_step if step > 0)
    if best is None or scores.beats_start(best):
        return None
    return (
        f"No step beat the start: {scores.name} was {scores.formatted(0)} before training, and at best "
        f"{scores.formatted(best)} in the evaluations up to step {max(scores.by_step)}."
    )


def scoring_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Describe each of two results' `scoring_settings` that differs. Those of sampling count if both sampled."""
    return [
        f"{key} is {_quote(second[key])} against {_quote(value)}"
        for key, value in first.items()
        if key in second and second[key] != value
    ]


def scoring_notes(scorings: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a note for each named result that was scored otherwise than the first."""
    for name, scoring in scorings[1:]:
        first_name, first_scoring = scorings[0]
        if differences := scoring_differences(first_scoring, scoring):
            yield (
                f"{name} and {first_name} were scored under different settings, so a gap between them need not come "
                f"from the models: {'; '.join(differences)}."
            )


def _quote(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
