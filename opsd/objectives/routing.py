"""Gives each of a group's samples its objectives, by its outcome."""

from statistics import fmean, stdev

from opsd.config import OUTCOMES, Routing
from opsd.types import Grades, Routed

_ADVANTAGE_EPSILON = 1e-4  # TRL's


def route(samples: int, grades: Grades, routing: Routing) -> Routed:
    """The row's own reply is trained once for the group, if any sample's route has `sft`."""
    outcomes = _outcomes(grades.correct) if routing.depends_on_outcome else []
    routes = [routing.of(outcome) for outcome in outcomes] or [routing.right] * samples
    sft = max(objectives.get("sft", 0.0) for objectives in routes or [routing.right])
    own = [{name: weight for name, weight in objectives.items() if name != "sft"} for objectives in routes]
    return Routed(own, {"sft": sft} if sft else {}, outcomes, _advantages(grades.totals))


def _outcomes(correct: list[bool]) -> list[str]:
    right, wrong, all_wrong = OUTCOMES
    return [right if each else wrong if any(correct) else all_wrong for each in correct]


def _advantages(rewards: list[float]) -> list[float]:
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + _ADVANTAGE_EPSILON) for reward in rewards]
