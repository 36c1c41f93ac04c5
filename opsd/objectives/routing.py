"""Routing: the choice of the objectives that train on each sample, which can depend on whether it is correct."""

from collections.abc import Mapping
from statistics import fmean, stdev

from opsd.config import OUTCOMES, Routing
from opsd.objectives.terms import Term
from opsd.types import Grades, Group, Routed, Target

_ADVANTAGE_EPSILON = 1e-4  # the same as TRL's


def route_samples(sample_count: int, grades: Grades, routing: Routing, terms: Mapping[str, Term]) -> Routed:
    """Choose the weighted objectives of each of a group's samples and of its demonstration, and compute advantages.

    A route maps objectives to their weights, and `routing` has one for each outcome of grading. An objective such as
    `sft` trains on the row's demonstration instead of the sample. It does so once for the whole group, with the largest
    weight that any of the samples' routes gives it.
    """
    outcomes = _outcomes(grades.correct) if routing.depends_on_outcome else []
    routes = [routing.weights_for(outcome) for outcome in outcomes]
    if not routes:
        routes = [routing.right] * sample_count  # all outcomes have the same route

    # A step that samples nothing still trains on the demonstration.
    demonstration_route: dict[str, float] = {}
    for route in routes or [routing.right]:
        for name, weight in route.items():
            if terms[name].trains_on_demonstration:
                demonstration_route[name] = max(weight, demonstration_route.get(name, 0.0))

    sample_routes = []
    for route in routes:
        sample_routes.append({name: weight for name, weight in route.items() if name not in demonstration_route})
    return Routed(sample_routes, demonstration_route, outcomes, _advantages(grades.totals))


def trainable_objectives(group: Group, target: Target, terms: Mapping[str, Term]) -> list[str]:
    """Return the names of the objectives in a target's route that can give it a nonzero loss.

    An objective cannot if it is proportional to an advantage of zero, or if it needs a teacher that has no prompt for
    the target.
    """
    sample = target.sample
    available_teachers = group.teachers_of(target)
    names = []
    for name, term in terms.items():
        if name not in sample.objectives:
            continue
        if term.scales_with_advantage and not sample.advantage:
            continue
        if all(group.example.resolve_role(role) in available_teachers for role in term.teachers):
            names.append(name)
    return names


def trained_tokens(term: Term, spans: Mapping[str, slice], length: int) -> slice:
    """Return the slice of a sample's tokens on which a term has a loss: the overlap of its teachers' spans.

    Args:
        term: The objective's term, which names the teachers that it uses.
        spans: The tokens that each teacher scores, by role. A teacher without an entry scores them all.
        length: The number of the sample's tokens.
    """
    used_roles = [plugin_input.role for plugin_input in term.reads]
    teacher_spans = [spans[role] for role in used_roles if role in spans]
    start = max((span.start for span in teacher_spans), default=0)
    stop = min((span.stop for span in teacher_spans), default=length)
    return slice(start, max(start, stop))


def _outcomes(correct: list[bool]) -> list[str]:
    """Label each of a group's samples as right, as wrong, or as one of a group in which all are wrong."""
    right, wrong, all_wrong = OUTCOMES
    failure = wrong if any(correct) else all_wrong
    return [right if is_correct else failure for is_correct in correct]


def _advantages(rewards: list[float]) -> list[float]:
    """Return GRPO's advantages for one group, `(reward - mean) / (std + epsilon)`, or zeros for equal rewards."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    std = stdev(rewards)
    return [(reward - mean) / (std + _ADVANTAGE_EPSILON) for reward in rewards]
