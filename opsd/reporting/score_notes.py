"""What must be said beside held-out scores: that training did not improve them, or that they are of two measures."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, HeldOutScores

_LONGEST_VALUE = 80  # characters
_CONSEQUENCES = {
    ACCURACY: "were scored under different settings, so a gap between them need not come from the models",
    DIVERGENCE: "measured the divergence in different ways, so their values are not comparable",
    DRIFT: "measured the drift from different models or on different replies",
}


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
    """Describe each setting that two results both record, and that differs between them."""
    return [
        f"{key} is {_quote(second[key])} against {_quote(value)}"
        for key, value in first.items()
        if key in second and second[key] != value
    ]


def scoring_notes(metric: str, scorings: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a note for each named result that measured a metric under other settings than the first."""
    for name, scoring in scorings[1:]:
        first_name, first_scoring = scorings[0]
        if differences := scoring_differences(first_scoring, scoring):
            yield f"{name} and {first_name} {_CONSEQUENCES[metric]}: {'; '.join(differences)}."


def mixed_ranking(with_accuracy: Sequence[str], with_divergence_alone: Sequence[str]) -> str | None:
    """Return a sentence if some of the named runs have an accuracy and others have none."""
    if not (with_accuracy and with_divergence_alone):
        return None
    return (
        f"There is an accuracy for {', '.join(with_accuracy)} and none for {', '.join(with_divergence_alone)}, "
        "whose held-out rows have no answers. An accuracy cannot be set against a divergence."
    )


def _quote(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    # Two paths often differ only at their ends.
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE // 2]}...{text[-_LONGEST_VALUE // 2 :]}"
