"""The metrics of a step's examples and samples. Of a sample, they count only the tokens that carry loss."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from opsd.config import OUTCOMES, Config
from opsd.data import image_budget_at
from opsd.types import Completion, FinishReason, Rollout

_HINT = re.compile(r"\b(hint|(?:reference|provided|given) (?:answer|solution|table)|ground truth)", re.IGNORECASE)


def cites_hint(text: str, prompt: str) -> bool:
    """Return whether a reply speaks of a hint or a given answer that its own prompt does not mention."""
    return any(phrase.casefold() not in prompt.casefold() for phrase in _HINT.findall(text))


def rollout_metrics(rollouts: Sequence[Rollout], sources: Sequence[str], config: Config, step: int) -> dict[str, float]:
    metrics = {"prompt/mean_length": fmean(rollout.prompt_tokens for rollout in rollouts)}
    if budget := image_budget_at(step, config):
        metrics["image_token_budget"] = budget
    if len(sources) > 1:
        for source in sources:
            metrics[f"source/{source}/prompts"] = sum(rollout.source == source for rollout in rollouts)
    if any(rollout.trajectories for rollout in rollouts):
        metrics |= _completion_metrics(rollouts) | _reward_metrics(rollouts) | _route_metrics(rollouts)
    return metrics


def _completion_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    groups = [[trajectory.loss_ids for trajectory in rollout.trajectories] for rollout in rollouts]
    completions = [completion for group in groups for completion in group]
    lengths = [len(completion) for completion in completions]
    reasons = [trajectory.finish_reason for rollout in rollouts for trajectory in rollout.trajectories]
    metrics = {
        "completion/mean_length": fmean(lengths),
        "completion/max_length": max(lengths),
        "completion/tokens": sum(lengths),
        "completion/eos_rate": fmean(reason == FinishReason.STOP_ID for reason in reasons),
        "completion/cap_rate": fmean(reason == FinishReason.LENGTH for reason in reasons),
        "completion/repetition_rate": fmean(map(_is_repetitive, completions)),
        "completion/hint_rate": fmean(cites for rollout in rollouts for cites in rollout.cites_hint),
    }
    if larger_groups := [group for group in groups if len(group) > 1]:
        metrics["completion/identical_rate"] = fmean(len(set(group)) == 1 for group in larger_groups)
    return metrics


def _reward_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    series: dict[str, list[Any]] = {"reward/accuracy": [], "reward/total": []}
    for rollout in rollouts:
        series["reward/accuracy"] += rollout.grades.correct
        series["reward/total"] += rollout.grades.totals
    for rollout in rollouts:
        for name, rewards in rollout.grades.rewards.items():
            series.setdefault(f"reward/{name}", []).extend(reward for reward in rewards if reward is not None)
    return {name: fmean(values) for name, values in series.items() if values}


def _route_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return each outcome's share of the tokens, if routing depends on outcomes."""
    outcomes = [outcome for rollout in rollouts for outcome in rollout.routed.outcomes]
    if not outcomes:
        return {}
    lengths = [sum(trajectory.loss_mask) for rollout in rollouts for trajectory in rollout.trajectories]
    tokens = dict.fromkeys(OUTCOMES, 0)
    for outcome, length in zip(outcomes, lengths, strict=True):
        tokens[outcome] += length
    return {f"route/{outcome}": count / sum(lengths) for outcome, count in tokens.items()}


def _is_repetitive(completion: Completion) -> bool:
    """Return whether most of a completion's runs of four tokens have come before."""
    runs = len(completion) - 3
    distinct_runs = set(zip(completion, completion[1:], completion[2:], completion[3:], strict=False))
    return runs >= 12 and len(distinct_runs) < runs / 2
