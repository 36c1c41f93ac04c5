"""An evaluation's metrics, under the names that metrics.jsonl has."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from opsd.evaluation.accuracy import GradedReply, sample_metrics, scores_of
from opsd.scores import ACCURACY, DIVERGENCE, TEACHER_ACCURACY

T = TypeVar("T")

MeanAndLength = tuple[float, int]  # a reply's mean over its tokens, and their count


def student_metrics(replies: Sequence[GradedReply]) -> dict[str, float]:
    """Return the student's `eval/` metrics: accuracy, pass@k, divergence, turns and reward.

    Each is taken over the replies that have it, and is left out if none does.
    """
    metrics = {}
    if scores := scores_of(replies):
        metrics[ACCURACY] = fmean(scores)
    metrics |= {f"eval/{name}": value for name, value in sample_metrics(replies).items()}
    if divergences := divergences_of(replies):
        metrics[DIVERGENCE] = token_mean(divergences)
    return metrics | _episode_metrics(replies)


def _episode_metrics(replies: Sequence[GradedReply]) -> dict[str, float]:
    """Return the greedy episodes' mean number of turns, and the mean reward of those whose environment gave one."""
    episodes = [reply.episode.episode for reply in replies if reply.episode and reply.episode.episode]
    metrics = {}
    if episodes:
        metrics["eval/mean_turns"] = fmean(len(episode.exchanges) for episode in episodes)
    if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
        metrics["eval/environment_reward"] = fmean(rewards)
    return metrics


def teacher_metrics(replies: Sequence[GradedReply]) -> dict[str, float]:
    """Return `eval/teacher_accuracy` over a teacher's graded replies, or nothing if none is graded."""
    scores = scores_of(replies)
    return {TEACHER_ACCURACY: fmean(scores)} if scores else {}


def divergences_of(replies: Sequence[GradedReply]) -> list[MeanAndLength]:
    """Return the mean divergence and the token count of each reply whose divergence was measured."""
    return [(reply.divergence, len(reply.ids)) for reply in replies if reply.divergence is not None]


def token_mean(replies: Sequence[MeanAndLength]) -> float:
    """Combine the replies' means into the mean over all their tokens, in which a long reply counts for more."""
    means = [mean for mean, _ in replies]
    lengths = [length for _, length in replies]
    return fmean(means, weights=lengths)


def reply_metrics(
    replies: Sequence[GradedReply],
    measure: Callable[[Sequence[GradedReply]], Mapping[str, float]],
    several_sources: bool,
) -> dict[str, float]:
    """Apply `measure` to all replies, and if `several_sources` also to each source's, as `source/NAME/METRIC`."""
    return by_source(replies, [reply.source for reply in replies], measure, several_sources)


def by_source(
    items: Sequence[T],
    sources: Sequence[str],
    measure: Callable[[Sequence[T]], Mapping[str, float]],
    several_sources: bool,
) -> dict[str, float]:
    """Apply `measure` to all items, and if `several_sources` also to each source's, as `source/NAME/METRIC`.

    `sources` has the name of each item's data source.
    """
    metrics = dict(measure(items))
    if not several_sources:
        return metrics
    for source in dict.fromkeys(sources):
        source_items = [item for item, name in zip(items, sources, strict=True) if name == source]
        metrics |= {f"source/{source}/{name}": value for name, value in measure(source_items).items()}
    return metrics
