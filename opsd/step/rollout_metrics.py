"""The metrics of a step's examples and samples. Of a sample, they count only the tokens that carry loss."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from opsd.config import OUTCOMES, Config
from opsd.data import image_budget_at
from opsd.types import Completion, EpisodeRecord, FinishReason, Replies, Rollout, Trajectory, View

_HINT = re.compile(r"\b(hint|(?:reference|provided|given) (?:answer|solution|table)|ground truth)", re.IGNORECASE)


def cites_hint(text: str, prompt: str) -> bool:
    """Return whether a reply speaks of a hint or a given answer that its own prompt does not mention."""
    return any(phrase.casefold() not in prompt.casefold() for phrase in _HINT.findall(text))


def hint_citations(view: View, replies: Replies) -> list[bool]:
    """Return whether each reply to a view cites a hint. The view is the row's, without any episode's opening."""
    prompt = "\n".join([view.tools, *(message.text for message in view.messages)])
    if replies.episodes:
        return [_episode_cites_hint(episode, prompt) for episode in replies.episodes]
    return [cites_hint(text, prompt) for text in replies.texts]


def _episode_cites_hint(episode: EpisodeRecord, prompt: str) -> bool:
    """Return whether any turn speaks of a hint that nothing the student had read by then mentions."""
    read = [prompt, episode.opening.text] if episode.opening else [prompt]
    for exchange in episode.exchanges:
        if cites_hint(exchange.text, "\n".join(read)):
            return True
        if exchange.observation:
            read.append(exchange.observation.text)
    return False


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
    groups = [rollout.trajectories for rollout in rollouts]
    trajectories = [trajectory for group in groups for trajectory in group]
    lengths = [sum(trajectory.loss_mask) for trajectory in trajectories]
    metrics = {
        "completion/mean_length": fmean(lengths),
        "completion/max_length": max(lengths),
        "completion/tokens": sum(lengths),
        "completion/eos_rate": fmean(map(_ends_with_eos, trajectories)),
        "completion/cap_rate": fmean(trajectory.finish_reason == FinishReason.LENGTH for trajectory in trajectories),
        "completion/repetition_rate": fmean(map(_repeats_itself, trajectories)),
        "completion/hint_rate": fmean(cites for rollout in rollouts for cites in rollout.cites_hint),
    }
    if larger_groups := [group for group in groups if len(group) > 1]:
        metrics["completion/identical_rate"] = fmean(map(_are_identical, larger_groups))
    return metrics


def _ends_with_eos(trajectory: Trajectory) -> bool:
    """Return whether the student stopped with an EOS. For an episode that was not cut off, its last turn tells."""
    if trajectory.episode and trajectory.finish_reason != FinishReason.LENGTH:
        return trajectory.episode.exchanges[-1].finish_reason == FinishReason.STOP_ID
    return trajectory.finish_reason == FinishReason.STOP_ID


def _repeats_itself(trajectory: Trajectory) -> bool:
    """Return whether a sample is repetitive. Each turn is judged alone, since moves and calls look alike."""
    if trajectory.episode:
        return any(_is_repetitive(exchange.ids) for exchange in trajectory.episode.exchanges)
    return _is_repetitive(trajectory.loss_ids)


def _are_identical(group: Sequence[Trajectory]) -> bool:
    """Return whether all samples are the same. Equal moves after other observations still teach something new."""
    return len({(trajectory.ids, trajectory.episode) for trajectory in group}) == 1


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
