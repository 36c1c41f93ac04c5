"""The metrics of a step's episodes: their turns, tool calls and observations, and why they ended."""

from collections.abc import Sequence
from statistics import fmean

from opsd.types import EpisodeRecord, Example, FinishReason, Rollout, Trajectory


def episode_metrics(examples: Sequence[Example], rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the metrics of a step's episodes, or nothing if it played none. There is one rollout for each example."""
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

    # The grader reports this reward only if an objective uses rewards, but the episodes always record it.
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    if rewards:
        metrics["reward/environment"] = fmean(rewards)

    episodes_with_tools = []
    for example, rollout in zip(examples, rollouts, strict=True):
        if example.student.tools:
            episodes_with_tools += _episodes_of(rollout.trajectories)
    return metrics | _tool_call_metrics(episodes, episodes_with_tools)


def _episodes_of(trajectories: Sequence[Trajectory]) -> list[EpisodeRecord]:
    """Return the episode records of the trajectories that are episodes."""
    return [trajectory.episode for trajectory in trajectories if trajectory.episode]


def _tool_call_metrics(
    episodes: Sequence[EpisodeRecord], episodes_with_tools: Sequence[EpisodeRecord]
) -> dict[str, float]:
    """Return how often the episodes call tools, and how often the calls fail.

    `episodes_with_tools` are the episodes in which the student was offered any tool. A rate whose denominator is zero
    is left out.
    """
    successes: list[bool] = []  # one for each call that was run
    for episode in episodes:
        for exchange in episode.exchanges:
            successes += exchange.results
    failure_count = successes.count(False)

    metrics = {
        "episode/calls": fmean(_count_tool_calls(episode) for episode in episodes),
        "episode/failed_calls": failure_count / len(episodes),
    }
    if successes:
        metrics["episode/call_failure_rate"] = failure_count / len(successes)
    if episodes_with_tools:
        metrics["episode/tool_use_rate"] = fmean(_count_tool_calls(episode) > 0 for episode in episodes_with_tools)
    return metrics


def _count_tool_calls(episode: EpisodeRecord) -> int:
    """Return how many tool calls the student made in all turns of an episode."""
    return sum(len(exchange.reply.calls) for exchange in episode.exchanges)
