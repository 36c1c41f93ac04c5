"""An evaluation's metrics, under the names that metrics.jsonl has."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from opsd.evaluation.accuracy import Reply, sample_metrics, scores_of
from opsd.scores import ACCURACY, DIVERGENCE, TEACHER_ACCURACY

T = TypeVar("T")

Measured = tuple[float, int]  # a reply's mean over its tokens, and their count


def student_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    """Return the replies' accuracy, divergence, turns and reward, each over the replies that have it."""
    metrics = {}
    if scores := scores_of(replies):
        metrics[ACCURACY] = fmean(scores)
    metrics |= {f"eval/{name}": value for name, value in sample_metrics(replies).items()}
    if measured := divergences_of(replies):
        metrics[DIVERGENCE] = token_mean(measured)
    return metrics | _episode_metrics(replies)


def _episode_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    """Return the greedy episodes' mean number of turns, and the mean reward of those whose environment gave one."""
    episodes = [reply.episode.episode for reply in replies if reply.episode and reply.episode.episode]
    metrics = {}
    if episodes:
        metrics["eval/mean_turns"] = fmean(len(episode.exchanges) for episode in episodes)
    if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
        metrics["eval/environment_reward"] = fmean(rewards)
    return metrics


def teacher_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    scores = scores_of(replies)
    return {TEACHER_ACCURACY: fmean(scores)} if scores else {}


def divergences_of(replies: Sequence[Reply]) -> list[Measured]:
    return [(reply.divergence, len(reply.ids)) for reply in replies if reply.divergence is not None]


def token_mean(measured: Sequence[Measured]) -> float:
    """Return the mean over all tokens of the replies, in which a long reply counts for more."""
    return fmean([mean for mean, _ in measured], weights=[tokens for _, tokens in measured])


def reply_metrics(
    replies: Sequence[Reply], measure: Callable[[Sequence[Reply]], Mapping[str, float]], several_sources: bool
) -> dict[str, float]:
    """Measure all replies together, and those of each source alone if the held-out set has several."""
    return by_source(replies, [reply.source for reply in replies], measure, several_sources)


def by_source(
    items: Sequence[T],
    sources: Sequence[str],
    measure: Callable[[Sequence[T]], Mapping[str, float]],
    several_sources: bool,
) -> dict[str, float]:
    """Measure the items together, and each source's alone if there are several. `sources` names each item's."""
    metrics = dict(measure(items))
    for source in dict.fromkeys(sources) if several_sources else ():
        of_source = [item for item, name in zip(items, sources, strict=True) if name == source]
        metrics |= {f"source/{source}/{name}": value for name, value in measure(of_source).items()}
    return metrics
