"""Turns outcomes into per-token weights. Each objective is a stream, averaged over its own tokens in the whole step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from opsd.config import OUTCOMES, Routing
from opsd.types import Completion, Grades, Routed, Weights

_ADVANTAGE_EPSILON = 1e-4  # TRL's


def route(samples: Sequence[Completion], grades: Grades, reference: Completion, routing: Routing) -> Routed:
    """`reference` is the answer's ids. It is trained once for the group, if any sample's route has `sft`."""
    outcomes = _outcomes(grades.correct) if routing.depends_on_outcome else []
    routes = [routing.of(outcome) for outcome in outcomes] or [routing.of("right")] * len(samples)
    advantages = _advantages(grades.totals) if grades.totals else [0.0] * len(routes)
    trained: list[tuple[Completion, Weights]] = []
    tokens: Counter[str] = Counter()
    for completion, objectives, advantage in zip(samples, routes, advantages, strict=True):
        tokens.update(dict.fromkeys(objectives.keys() - {"sft"}, len(completion)))
        weights = Weights(
            distil=objectives.get("distil", 0.0),
            grpo=objectives.get("grpo", 0.0) * advantage,
            rlsd=objectives.get("rlsd", 0.0) * advantage,
        )
        if any(weights):
            trained.append((completion, weights))
    if sft := max(objectives.get("sft", 0.0) for objectives in routes or [routing.of("right")]):
        trained.append((reference, Weights(sft=sft)))
        tokens["sft"] = len(reference)
    completions, weighted = tuple(each for each, _ in trained), tuple(each for _, each in trained)
    return Routed(completions, weighted, outcomes, tokens)


def per_token(weights: Sequence[Weights], tokens: Mapping[str, int]) -> tuple[Weights, ...]:
    """Divides each objective's weight by its tokens in the whole step: the sum of every rank's `Routed.tokens`."""
    counts = [tokens.get(objective) or 1 for objective in Weights._fields]
    return tuple(Weights(*(weight / count for weight, count in zip(each, counts, strict=True))) for each in weights)


def _outcomes(correct: list[bool]) -> list[str]:
    right, wrong, all_wrong = OUTCOMES
    return [right if each else wrong if any(correct) else all_wrong for each in correct]


def _advantages(rewards: list[float]) -> list[float]:
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + _ADVANTAGE_EPSILON) for reward in rewards]
