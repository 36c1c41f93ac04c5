"""Caveats on held-out scores: that training did not improve them, or that two of them are not comparable."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, HeldOutScores

_MAX_VALUE_CHARACTERS = 80
_CONSEQUENCES = {
    ACCURACY: "were scored under different settings, so a gap between them need not come from the models",
    DIVERGENCE: "measured the divergence in different ways, so their values are not comparable",
    DRIFT: "measured the drift from different models or on different replies",
}


def lack_of_gain(scores: HeldOutScores) -> str | None:
    """Return a warning if a run was evaluated after step 0 and never beat its score there, and otherwise None."""
    best_step = scores.best_step(step for step in scores.by_step if step > 0)
    if best_step is None or scores.beats_start(best_step):
        return None
    last_step = max(scores.by_step)
    return (
        f"No step beat the start: {scores.name} was {scores.formatted(0)} before training, and at best "
        f"{scores.formatted(best_step)} in the evaluations up to step {last_step}."
    )


def scoring_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each setting that two evaluations both record, but with different values."""
    return [
        f"{key} is {_quote(second[key])} against {_quote(value)}"
        for key, value in first.items()
        if key in second and second[key] != value
    ]


def scoring_notes(metric: str, scorings: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a caveat for each result that measured a metric under other settings than the first result did.

    `scorings` holds each result's name and the settings on which the metric depends.
    """
    for name, scoring in scorings[1:]:
        first_name, first_scoring = scorings[0]
        differences = "; ".join(scoring_differences(first_scoring, scoring))
        if differences:
            yield f"{name} and {first_name} {_CONSEQUENCES[metric]}: {differences}."


def mixed_metrics_note(with_accuracy: Sequence[str], with_divergence_alone: Sequence[str]) -> str | None:
    """Return a caveat if some of the named runs have an accuracy while others have only a divergence, else None."""
    if not (with_accuracy and with_divergence_alone):
        return None
    graded_names = ", ".join(with_accuracy)
    ungraded_names = ", ".join(with_divergence_alone)
    return (
        f"There is an accuracy for {graded_names} and none for {ungraded_names}, "
        "whose held-out rows have no answers. An accuracy cannot be set against a divergence."
    )


def _quote(value: Any) -> str:
    """Format a setting's value as JSON. A long one is cut in the middle, since paths often differ only at the end."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= _MAX_VALUE_CHARACTERS:
        return text
    half = _MAX_VALUE_CHARACTERS // 2
    return f"{text[:half]}...{text[-half:]}"
