"""Pools results that differ only in seed, and pairs one pool's questions with another's."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from opsd.reporting.comparison.results import DIVERGENCE, Result, divergence_of, has_figure, score_of
from opsd.reporting.comparison.settings import differ_only_in_seed
from opsd.reporting.intervals import TokenSum, describe_share, paired_lead, paired_token_lead, token_mean
from opsd.reporting.records import Record
from opsd.reporting.score_notes import scoring_differences

Key = tuple[str, int]  # a question's digest, and how often the run had met it before


@dataclass(frozen=True)
class Pool:
    results: Sequence[Result]

    @property
    def name(self) -> str:
        return " + ".join(result.name for result in self.results)

    @property
    def evaluated(self) -> list[Result]:
        """The results that have any figure at the compared step."""
        return [result for result in self.results if result.figures]

    def having(self, figure: str) -> list[Result]:
        return [result for result in self.results if figure in result.figures]

    def is_scored_otherwise(self, first: "Pool", metric: str) -> bool:
        """Return whether the two pools are known to have measured a metric under different settings."""
        first_settings = first.results[0].measures.get(metric, {})
        return bool(scoring_differences(first_settings, self.results[0].measures.get(metric, {})))

    def count_regraded(self, first: "Pool") -> int:
        """Count the questions to which both pools gave the same reply, and got different scores for it."""
        return sum(
            any(
                verdict.get("text") == other.get("text") and verdict["score"] != other["score"]
                for _, verdict in given
                for _, other in first.questions.get(key, ())
                if "score" in verdict and "score" in other
            )
            for key, given in self.questions.items()
        )

    def describe(self, figure: str) -> str:
        """Return a mean score, with its interval if verdicts were kept. A question of several seeds counts once."""
        results = self.having(figure)
        if not results:
            return ""
        mean = fmean(result.figures[figure] for result in results)
        counts = [sum(has_figure(verdict, figure) for verdict in result.verdicts) for result in results]
        if not all(counts):
            return f"{mean:.1%}"
        return describe_share(mean, max(len(self.scores(figure)), *counts))

    @property
    def divergence(self) -> float | None:
        """The mean over all seeds' tokens, as the paired difference takes it."""
        values = [result.figures[DIVERGENCE] for result in self.having(DIVERGENCE)]
        if len(values) > 1 and self.divergences:
            return token_mean(list(self.divergences.values()))
        return fmean(values) if values else None

    @cached_property
    def questions(self) -> dict[Key, list[tuple[Result, Record]]]:
        """Each one's verdicts. Empty unless all evaluated results have theirs, or a part would pass for the pool."""
        found: dict[Key, list[tuple[Result, Record]]] = {}
        for result in self.evaluated if all(map(can_be_paired, self.evaluated)) else ():
            met = Counter[str]()
            for verdict in result.verdicts:
                found.setdefault((verdict["key"], met[verdict["key"]]), []).append((result, verdict))
                met[verdict["key"]] += 1
        return found

    def scores(self, figure: str) -> dict[Key, float]:
        """Map each graded question to its mean score over the seeds that answered it."""
        return {
            key: fmean(score_of(verdict, figure) for verdict in verdicts)
            for key, verdicts in self._verdicts_with(figure).items()
        }

    @cached_property
    def divergences(self) -> dict[Key, TokenSum]:
        """Each question's summed divergence and its tokens, both as means over the seeds that answered it."""
        divergences = {}
        for key, verdicts in self._verdicts_with(DIVERGENCE).items():
            sums = [divergence_of(verdict) for verdict in verdicts]
            divergences[key] = TokenSum(fmean(reply.total for reply in sums), fmean(reply.tokens for reply in sums))
        # A mean of the finite ones alone would hide that the run has blown up.
        return divergences if all(math.isfinite(reply.total) for reply in divergences.values()) else {}

    def paired_with(self, first: "Pool", figure: str) -> dict[Key, tuple[float, float]]:
        """Its score and the first pool's, on each question that both answered."""
        first_scores = first.scores(figure)
        return {key: (score, first_scores[key]) for key, score in self.scores(figure).items() if key in first_scores}

    def lead_over(self, first: "Pool", figure: str) -> tuple[float, float] | None:
        """The paired difference in a score, and its interval's half-width."""
        pairs = self.paired_with(first, figure).values()
        return paired_lead([score for score, _ in pairs], [score for _, score in pairs]) if pairs else None

    def divergence_over(self, first: "Pool") -> tuple[float, float | None] | None:
        """The paired difference in divergence, and its interval's half-width."""
        shared = [key for key in self.divergences if key in first.divergences]
        if not shared:
            return None
        return paired_token_lead([self.divergences[key] for key in shared], [first.divergences[key] for key in shared])

    def _verdicts_with(self, figure: str) -> dict[Key, list[Record]]:
        by_question = {
            key: [verdict for result, verdict in given if figure in result.figures and has_figure(verdict, figure)]
            for key, given in self.questions.items()
        }
        return {key: verdicts for key, verdicts in by_question.items() if verdicts}


def can_be_paired(result: Result) -> bool:
    return bool(result.verdicts) and all("key" in verdict for verdict in result.verdicts)


def pools_of(results: Sequence[Result]) -> list[Pool]:
    """In the order given. A second run of one seed stands apart: what differs, such as a plug-in's code, is unseen."""
    groups: list[list[Result]] = []
    for result in results:
        if group := next((group for group in groups if all(_are_seeds(result, other) for other in group)), None):
            group.append(result)
        else:
            groups.append([result])
    return list(map(Pool, groups))


def _are_seeds(first: Result, second: Result) -> bool:
    if first.run is None or second.run is None or first.is_training != second.is_training:
        return False
    return first.scoring == second.scoring and differ_only_in_seed(first.run, second.run)
