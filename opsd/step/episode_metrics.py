"""The metrics of a step's episodes: their turns, calls and observations, and why they ended."""

from collections.abc import Sequence
from statistics import fmean

from opsd.types import EpisodeRecord, Example, FinishReason, Rollout, Trajectory


def episode_metrics(examples: Sequence[Example], rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Measure the episodes of all examples. A step that played none has no such metrics."""
    trajectories = [trajectory for rollout in rollouts for trajectory in rollout.trajectories]
    episodes = _episodes_of(trajectories)
    if not episodes:
        return {}
    turns = [exchange for episode in episodes for exchange in episode.exchanges]
    metrics = {
        "episode/mean_turns": len(turns) / len(episodes),
        "episode/max_turns": max(len(episode.exchanges) for episode in episodes),
        "episode/cut_turn_rate": fmean(turn.finish_reason == FinishReason.LENGTH for turn in turns),
        "episode/observation_tokens": fmean(trajectory.loss_mask.count(False) for trajectory in trajectories),
        "episode/dropped_observation_rate": fmean(episode.dropped_observation for episode in episodes),
    }
    for reason in FinishReason:
        metrics[f"episode/end/{reason}"] = fmean(trajectory.finish_reason == reason for trajectory in trajectories)
    # The grader gives this only where an objective reads rewards, but every episode has been asked for it.
    if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
        metrics["reward/environment"] = fmean(rewards)

    episodes_with_tools = []
    for example, rollout in zip(examples, rollouts, strict=True):
        if example.student.tools:
            episodes_with_tools += _episodes_of(rollout.trajectories)
    return metrics | _call_metrics(episodes, episodes_with_tools)


def _episodes_of(trajectories: Sequence[Trajectory]) -> list[EpisodeRecord]:
    return [trajectory.episode for trajectory in trajectories if trajectory.episode]


def _call_metrics(episodes: Sequence[EpisodeRecord], episodes_with_tools: Sequence[EpisodeRecord]) -> dict[str, float]:
    """Count the calls. A share of no calls, or of no episodes, is left out."""
    results = [result for episode in episodes for exchange in episode.exchanges for result in exchange.results]
    failures = results.count(False)
    metrics = {
        "episode/calls": fmean(map(_count_calls, episodes)),
        "episode/failed_calls": failures / len(episodes),
    }
    if results:
        metrics["episode/call_failure_rate"] = failures / len(results)
    if episodes_with_tools:
        metrics["episode/tool_use_rate"] = fmean(_count_calls(episode) > 0 for episode in episodes_with_tools)
    return metrics


def _count_calls(episode: EpisodeRecord) -> int:
    return sum(len(exchange.reply.calls) for exchange in episode.exchanges)
