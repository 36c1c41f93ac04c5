"""Gives each of a group's samples its objectives, by its outcome."""

from collections.abc import Mapping
from statistics import fmean, stdev

from opsd.config import OUTCOMES, Routing
from opsd.objectives.terms import Term
from opsd.types import Grades, Group, Routed, Target

_ADVANTAGE_EPSILON = 1e-4  # TRL's


def route(samples: int, grades: Grades, routing: Routing, terms: Mapping[str, Term]) -> Routed:
    """Look up each sample's route. What any route trains on the demonstration is trained once for the whole group."""
    outcomes = _outcomes(grades.correct) if routing.depends_on_outcome else []
    routes = [routing.of(outcome) for outcome in outcomes] or [routing.right] * samples

    on_demonstration: dict[str, float] = {}
    for objectives in routes or [routing.right]:
        for name, weight in objectives.items():
            if terms[name].trains_on_demonstration:
                on_demonstration[name] = max(weight, on_demonstration.get(name, 0.0))
    on_samples = [
        {name: weight for name, weight in objectives.items() if name not in on_demonstration} for objectives in routes
    ]
    return Routed(on_samples, on_demonstration, outcomes, _advantages(grades.totals))


def trainable_objectives(group: Group, target: Target, terms: Mapping[str, Term]) -> list[str]:
    """List the objectives of a completion's route that can give it a loss.

    One cannot if a teacher that it reads has no prompt for the completion, or if it scales an advantage of zero.
    """
    sample = target.sample
    teachers = group.teachers_of(target)
    names = []
    for name, term in terms.items():
        if name not in sample.objectives or (term.scales_with_advantage and not sample.advantage):
            continue
        if all(group.example.resolve_role(role) in teachers for role in term.teachers):
            names.append(name)
    return names


def trained_tokens(term: Term, spans: Mapping[str, slice], length: int) -> slice:
    """Return the tokens of a sample on which a term has a loss: those inside the span of each teacher that it reads."""
    limits = [spans[reading.role] for reading in term.reads if reading.role in spans]
    start = max((span.start for span in limits), default=0)
    stop = min((span.stop for span in limits), default=length)
    return slice(start, max(start, stop))


def _outcomes(correct: list[bool]) -> list[str]:
    right, wrong, all_wrong = OUTCOMES
    failure = wrong if any(correct) else all_wrong
    return [right if is_correct else failure for is_correct in correct]


def _advantages(rewards: list[float]) -> list[float]:
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    spread = stdev(rewards)
    return [(reward - mean) / (spread + _ADVANTAGE_EPSILON) for reward in rewards]
