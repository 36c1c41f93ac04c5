"""The metrics of a step's examples and samples."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from opsd.config import OUTCOMES
from opsd.data import image_budget_at
from opsd.setup.run import Components
from opsd.types import Completion, Rollout

_HINT = re.compile(r"\b(hint|(?:reference|provided|given) (?:answer|solution|table)|ground truth)", re.IGNORECASE)


def cites_hint(text: str, prompt: str) -> bool:
    return any(found.casefold() not in prompt.casefold() for found in _HINT.findall(text))


def batch_metrics(components: Components, step: int, rollouts: Sequence[Rollout]) -> dict[str, float]:
    config, data, vocabulary = components.config, components.data, components.models.vocabulary
    sources, stop_ids, cap = data.train.names, vocabulary.stop_ids, config.rollout.max_new_tokens
    metrics = data.counts | {"prompt/mean_length": fmean(rollout.prompt_tokens for rollout in rollouts)}
    if budget := image_budget_at(step, config):
        metrics["image_token_budget"] = budget
    for source in sources if len(sources) > 1 else ():
        metrics[f"source/{source}/prompts"] = sum(rollout.source == source for rollout in rollouts)
    completions = [completion for rollout in rollouts for completion in rollout.completions]
    if not completions:
        return metrics
    lengths = [len(completion) for completion in completions]
    metrics |= {
        "completion/mean_length": fmean(lengths),
        "completion/max_length": max(lengths),
        "completion/tokens": sum(lengths),
        "completion/eos_rate": fmean(completion[-1] in stop_ids for completion in completions),
        "completion/cap_rate": fmean(len(each) == cap and each[-1] not in stop_ids for each in completions),
        "completion/repetition_rate": fmean(map(_is_repetitive, completions)),
        "completion/hint_rate": fmean(each for rollout in rollouts for each in rollout.cites_hint),
    }
    if groups := [rollout.completions for rollout in rollouts if len(rollout.completions) > 1]:
        metrics["completion/identical_rate"] = fmean(len(set(group)) == 1 for group in groups)
    return metrics | _outcome_metrics(rollouts, lengths)


def _outcome_metrics(rollouts: Sequence[Rollout], lengths: Sequence[int]) -> dict[str, float]:
    grades = [rollout.grades for rollout in rollouts]
    series: dict[str, list[Any]] = {
        "reward/accuracy": [each for group in grades for each in group.correct],
        "reward/total": [each for group in grades for each in group.totals],
    }
    for name, values in (item for group in grades for item in group.rewards.items()):
        series.setdefault(f"reward/{name}", []).extend(each for each in values if each is not None)
    metrics = {name: fmean(values) for name, values in series.items() if values}
    outcomes = [outcome for rollout in rollouts for outcome in rollout.routed.outcomes]
    for route in OUTCOMES if outcomes else ():
        tokens = sum(length for length, outcome in zip(lengths, outcomes, strict=True) if outcome == route)
        metrics[f"route/{route}"] = tokens / sum(lengths)
    return metrics


def _is_repetitive(completion: Completion) -> bool:
    """Most of its runs of four tokens have come before."""
    runs = [completion[start : start + 4] for start in range(len(completion) - 3)]
    return len(runs) >= 12 and len(set(runs)) < len(runs) / 2
