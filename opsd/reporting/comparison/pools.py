"""Pooling of the results that differ only in seed, and pairing of one pool's questions with another's."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from statistics import fmean

from opsd.reporting.comparison.results import DIVERGENCE, EvaluationResult, divergence_of, has_figure, score_of
from opsd.reporting.comparison.settings import differ_only_in_seed
from opsd.reporting.intervals import TokenSum, describe_share, paired_lead, paired_token_lead, token_mean
from opsd.reporting.records import Record
from opsd.reporting.score_notes import scoring_differences

QuestionKey = tuple[str, int]  # a question's digest, and how often it has occurred earlier in the evaluation


@dataclass(frozen=True)
class Pool:
    """The results of one experiment under one or more seeds, which are averaged question by question."""

    results: Sequence[EvaluationResult]

    @property
    def name(self) -> str:
        """The names of the pool's results, joined by plus signs."""
        return " + ".join(result.name for result in self.results)

    @property
    def evaluated(self) -> list[EvaluationResult]:
        """The results that have any figure at the compared step."""
        return [result for result in self.results if result.figures]

    def having(self, figure: str) -> list[EvaluationResult]:
        """Return the results that measured a figure, such as accuracy, at the compared step."""
        return [result for result in self.results if figure in result.figures]

    def is_scored_differently(self, baseline: "Pool", metric: str) -> bool:
        """Return whether this pool and the baseline are known to have measured a metric under different settings."""
        baseline_settings = baseline.results[0].measures.get(metric, {})
        settings = self.results[0].measures.get(metric, {})
        return bool(scoring_differences(baseline_settings, settings))

    def count_regraded(self, baseline: "Pool") -> int:
        """Count the questions on which this pool and the baseline gave the same reply, yet got different scores."""
        count = 0
        for key, entries in self.questions.items():
            verdict_pairs = product(entries, baseline.questions.get(key, ()))
            if any(_is_regraded(verdict, baseline_verdict) for (_, verdict), (_, baseline_verdict) in verdict_pairs):
                count += 1
        return count

    def describe(self, figure: str) -> str:
        """Format the mean of a score, such as accuracy, over the pool's seeds, or return "" if none measured it.

        It has a 95% interval if the verdicts were kept. For that, a question that several seeds answered counts once.
        """
        results = self.having(figure)
        if not results:
            return ""
        mean = fmean(result.figures[figure] for result in results)
        verdict_counts = [sum(has_figure(verdict, figure) for verdict in result.verdicts) for result in results]
        if not all(verdict_counts):
            return f"{mean:.1%}"
        question_count = max(len(self.scores(figure)), *verdict_counts)
        return describe_share(mean, question_count)

    @property
    def divergence(self) -> float | None:
        """The pool's held-out divergence, or None if it was not measured.

        With several seeds it is the mean over all of their tokens, as in the paired difference.
        """
        values = [result.figures[DIVERGENCE] for result in self.having(DIVERGENCE)]
        if len(values) > 1 and self.divergences:
            return token_mean(list(self.divergences.values()))
        return fmean(values) if values else None

    @cached_property
    def questions(self) -> dict[QuestionKey, list[tuple[EvaluationResult, Record]]]:
        """Each question's verdicts across the pool's seeds, as (result, verdict) pairs.

        It is empty unless every evaluated result has recorded its questions, so that some of the seeds are never
        mistaken for the whole pool.
        """
        if not all(can_be_paired(result) for result in self.evaluated):
            return {}
        questions: dict[QuestionKey, list[tuple[EvaluationResult, Record]]] = {}
        for result in self.evaluated:
            occurrences = Counter[str]()
            for verdict in result.verdicts:
                digest = verdict["key"]
                key = (digest, occurrences[digest])
                questions.setdefault(key, []).append((result, verdict))
                occurrences[digest] += 1
        return questions

    def scores(self, figure: str) -> dict[QuestionKey, float]:
        """Map each graded question to its mean score over the seeds that answered it."""
        return {
            key: fmean(score_of(verdict, figure) for verdict in verdicts)
            for key, verdicts in self._verdicts_with(figure).items()
        }

    @cached_property
    def divergences(self) -> dict[QuestionKey, TokenSum]:
        """Each question's summed divergence and token count, both as means over the seeds that answered it.

        It is empty if any sum is not finite, since a mean of the finite ones alone would hide that a run has blown up.
        """
        divergences = {}
        for key, verdicts in self._verdicts_with(DIVERGENCE).items():
            sums = [divergence_of(verdict) for verdict in verdicts]
            mean_total = fmean(reply.total for reply in sums)
            mean_tokens = fmean(reply.tokens for reply in sums)
            divergences[key] = TokenSum(mean_total, mean_tokens)
        return divergences if all(math.isfinite(reply.total) for reply in divergences.values()) else {}

    def paired_with(self, baseline: "Pool", figure: str) -> dict[QuestionKey, tuple[float, float]]:
        """Map each question that both pools answered to (this pool's score, the baseline's score)."""
        baseline_scores = baseline.scores(figure)
        return {
            key: (score, baseline_scores[key]) for key, score in self.scores(figure).items() if key in baseline_scores
        }

    def lead_over(self, baseline: "Pool", figure: str) -> tuple[float, float] | None:
        """Return the paired difference in a score from the baseline, and the half-width of its 95% interval.

        Return None if the pools share no graded question.
        """
        pairs = self.paired_with(baseline, figure).values()
        if not pairs:
            return None
        pool_scores = [score for score, _ in pairs]
        baseline_scores = [score for _, score in pairs]
        return paired_lead(pool_scores, baseline_scores)

    def divergence_over(self, baseline: "Pool") -> tuple[float, float | None] | None:
        """Return the paired difference in divergence from the baseline, and the half-width of its 95% interval.

        Return None if the pools share no question. The half-width is None if they share too few.
        """
        shared_keys = [key for key in self.divergences if key in baseline.divergences]
        if not shared_keys:
            return None
        pool_sums = [self.divergences[key] for key in shared_keys]
        baseline_sums = [baseline.divergences[key] for key in shared_keys]
        return paired_token_lead(pool_sums, baseline_sums)

    def _verdicts_with(self, figure: str) -> dict[QuestionKey, list[Record]]:
        """Map each question to those of its verdicts that count in a figure, leaving out questions with none."""
        verdicts_by_question = {}
        for key, entries in self.questions.items():
            verdicts = [
                verdict for result, verdict in entries if figure in result.figures and has_figure(verdict, figure)
            ]
            if verdicts:
                verdicts_by_question[key] = verdicts
        return verdicts_by_question


def can_be_paired(result: EvaluationResult) -> bool:
    """Return whether a result has verdicts that all carry a question's key, by which other runs' are matched."""
    return bool(result.verdicts) and all("key" in verdict for verdict in result.verdicts)


def group_into_pools(results: Sequence[EvaluationResult]) -> list[Pool]:
    """Group results that differ only in their seed into pools, keeping the order given.

    A second run with the same seed gets a pool of its own, since it must differ in something that the settings do not
    show, such as a plug-in's code.
    """
    groups: list[list[EvaluationResult]] = []
    for result in results:
        for group in groups:
            if all(_are_seeds_of_one_experiment(result, member) for member in group):
                group.append(result)
                break
        else:
            groups.append([result])
    return [Pool(group) for group in groups]


def _are_seeds_of_one_experiment(first: EvaluationResult, second: EvaluationResult) -> bool:
    """Return whether two results come from runs that differ only in seed, and were evaluated in the same way."""
    if first.run is None or second.run is None or first.is_training != second.is_training:
        return False
    return first.scoring == second.scoring and differ_only_in_seed(first.run, second.run)


def _is_regraded(first: Record, second: Record) -> bool:
    """Return whether two verdicts give different scores to the same reply."""
    if "score" not in first or "score" not in second:
        return False
    return first.get("text") == second.get("text") and first["score"] != second["score"]
