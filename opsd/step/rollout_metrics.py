"""The metrics of a step's prompts and samples. A sample's length counts only the tokens that carry loss."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from opsd.config import OUTCOMES, Config
from opsd.data import image_budget_at
from opsd.types import Completion, EpisodeRecord, FinishReason, Replies, Rollout, Trajectory, View

_HINT = re.compile(r"\b(hint|(?:reference|provided|given) (?:answer|solution|table)|ground truth)", re.IGNORECASE)
_MIN_NGRAMS_FOR_REPETITION = 12


def rollout_metrics(rollouts: Sequence[Rollout], sources: Sequence[str], config: Config, step: int) -> dict[str, float]:
    """Return the metrics of a step's prompts and, if anything was sampled, of its completions, rewards and routes."""
    metrics = {"prompt/mean_length": fmean(rollout.prompt_tokens for rollout in rollouts)}
    image_budget = image_budget_at(step, config)
    if image_budget:
        metrics["image_token_budget"] = image_budget
    if len(sources) > 1:
        for source in sources:
            metrics[f"source/{source}/prompts"] = sum(rollout.source == source for rollout in rollouts)

    if any(rollout.trajectories for rollout in rollouts):
        metrics |= _completion_metrics(rollouts)
        metrics |= _reward_metrics(rollouts)
        metrics |= _route_metrics(rollouts)
    return metrics


def cites_hint(text: str, prompt: str) -> bool:
    """Return whether a reply mentions a hint or a given answer that the student's prompt does not mention.

    That is a sign that the student imitates a teacher which was shown more than the student is.
    """
    return any(phrase.casefold() not in prompt.casefold() for phrase in _HINT.findall(text))


def hint_citations(view: View, replies: Replies) -> list[bool]:
    """Return whether each reply mentions a hint or a given answer that the student was never shown.

    `view` is the student's view of the row, without anything that an environment's `reset` added.
    """
    message_texts = [message.text for message in view.messages]
    prompt = "\n".join([view.tools, *message_texts])
    if replies.episodes:
        return [_episode_cites_hint(episode, prompt) for episode in replies.episodes]
    return [cites_hint(text, prompt) for text in replies.texts]


def _episode_cites_hint(episode: EpisodeRecord, prompt: str) -> bool:
    """Return whether any turn mentions a hint that neither the prompt nor an earlier observation mentions."""
    shown_texts = [prompt]
    if episode.opening:
        shown_texts.append(episode.opening.text)
    for exchange in episode.exchanges:
        if cites_hint(exchange.text, "\n".join(shown_texts)):
            return True
        if exchange.observation:
            shown_texts.append(exchange.observation.text)
    return False


def _completion_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the samples' lengths, and how often they stop, are cut off, loop, cite a hint or are identical."""
    groups = [rollout.trajectories for rollout in rollouts]
    trajectories = [trajectory for group in groups for trajectory in group]
    lengths = [sum(trajectory.loss_mask) for trajectory in trajectories]
    metrics = {
        "completion/mean_length": fmean(lengths),
        "completion/max_length": max(lengths),
        "completion/tokens": sum(lengths),
        "completion/eos_rate": fmean(_ends_with_eos(trajectory) for trajectory in trajectories),
        "completion/cap_rate": fmean(trajectory.finish_reason == FinishReason.LENGTH for trajectory in trajectories),
        "completion/repetition_rate": fmean(_repeats_itself(trajectory) for trajectory in trajectories),
        "completion/hint_rate": fmean(is_citing for rollout in rollouts for is_citing in rollout.cites_hint),
    }
    multi_sample_groups = [group for group in groups if len(group) > 1]
    if multi_sample_groups:
        metrics["completion/identical_rate"] = fmean(_are_identical(group) for group in multi_sample_groups)
    return metrics


def _ends_with_eos(trajectory: Trajectory) -> bool:
    """Return whether a sample ends with a stop token. An episode does if it was not cut off and its last turn does."""
    if trajectory.episode and trajectory.finish_reason != FinishReason.LENGTH:
        return trajectory.episode.exchanges[-1].finish_reason == FinishReason.STOP_ID
    return trajectory.finish_reason == FinishReason.STOP_ID


def _repeats_itself(trajectory: Trajectory) -> bool:
    """Return whether a sample is repetitive.

    An episode is judged turn by turn, because its moves and tool calls naturally resemble each other.
    """
    if trajectory.episode:
        return any(_is_repetitive(exchange.ids) for exchange in trajectory.episode.exchanges)
    return _is_repetitive(trajectory.loss_ids)


def _is_repetitive(completion: Completion) -> bool:
    """Return whether more than half of a completion's token 4-grams are repeats. A very short one never counts."""
    ngram_count = len(completion) - 3
    distinct_ngrams = set(zip(completion, completion[1:], completion[2:], completion[3:], strict=False))
    return ngram_count >= _MIN_NGRAMS_FOR_REPETITION and len(distinct_ngrams) < ngram_count / 2


def _are_identical(group: Sequence[Trajectory]) -> bool:
    """Return whether all of a group's samples are the same.

    Episodes must also have the same observations, since equal moves after different ones still teach something new.
    """
    distinct_samples = {(trajectory.ids, trajectory.episode) for trajectory in group}
    return len(distinct_samples) == 1


def _reward_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the mean accuracy, the mean total reward and each reward function's mean, where they were computed."""
    values_by_metric: dict[str, list[Any]] = {"reward/accuracy": [], "reward/total": []}
    for rollout in rollouts:
        values_by_metric["reward/accuracy"] += rollout.grades.correct
        values_by_metric["reward/total"] += rollout.grades.totals
    for rollout in rollouts:
        for name, rewards in rollout.grades.rewards.items():
            values = values_by_metric.setdefault(f"reward/{name}", [])
            values.extend(reward for reward in rewards if reward is not None)
    return {name: fmean(values) for name, values in values_by_metric.items() if values}


def _route_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the share of the sampled tokens that each outcome has, or nothing if routing ignores outcomes."""
    outcomes = [outcome for rollout in rollouts for outcome in rollout.routed.outcomes]
    if not outcomes:
        return {}
    lengths = [sum(trajectory.loss_mask) for rollout in rollouts for trajectory in rollout.trajectories]
    tokens_by_outcome = dict.fromkeys(OUTCOMES, 0)
    for outcome, length in zip(outcomes, lengths, strict=True):
        tokens_by_outcome[outcome] += length
    total_tokens = sum(lengths)
    return {f"route/{outcome}": tokens / total_tokens for outcome, tokens in tokens_by_outcome.items()}
