"""Pools results that differ only in seed, and pairs one pool's questions with another's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from opsd.config import differing_settings
from opsd.reporting.comparison.results import Result, score_of
from opsd.reporting.intervals import describe_share, paired_lead
from opsd.reporting.records import Record
from opsd.reporting.score_notes import scoring_differences

_LABELS = ("output_dir", "logging.run_name")  # settings that only name a run

Key = tuple[str, int]  # a question's digest, and how often the run had met it before


@dataclass(frozen=True)
class Pool:
    results: Sequence[Result]

    @property
    def name(self) -> str:
        return " + ".join(result.name for result in self.results)

    @property
    def scoring(self) -> dict[str, Any] | None:
        """The settings of evaluation, which all of a pool's results share."""
        return self.results[0].scoring

    def is_scored_otherwise(self, first: "Pool") -> bool:
        return bool(scoring_differences(first.scoring or {}, self.scoring or {}))

    def count_regraded(self, first: "Pool") -> int:
        """Count the questions to which both pools gave the same reply, and got different scores for it."""
        return sum(
            any(
                verdict.get("text") == other.get("text") and verdict["score"] != other["score"]
                for _, verdict in given
                for _, other in first.questions.get(key, ())
            )
            for key, given in self.questions.items()
        )

    def having(self, figure: str) -> list[Result]:
        return [result for result in self.results if figure in result.figures]

    def describe(self, figure: str) -> str:
        """The mean, with its interval if verdicts were kept. A question that several seeds answer counts once."""
        if not (own := self.having(figure)):
            return ""
        mean = fmean(result.figures[figure] for result in own)
        if not all(result.verdicts for result in own):
            return f"{mean:.1%}"
        return describe_share(mean, max(len(self.questions), *(len(result.verdicts) for result in own)))

    @cached_property
    def questions(self) -> dict[Key, list[tuple[Result, Record]]]:
        """Each one's verdicts. Empty unless all evaluated results have theirs, or a part would pass for the pool."""
        evaluated = [result for result in self.results if result.figures]
        found: dict[Key, list[tuple[Result, Record]]] = {}
        for result in evaluated if all(map(can_be_paired, evaluated)) else ():
            met = Counter[str]()
            for verdict in result.verdicts:
                found.setdefault((verdict["key"], met[verdict["key"]]), []).append((result, verdict))
                met[verdict["key"]] += 1
        return found

    def scores(self, figure: str) -> dict[Key, float]:
        """Each question's mean over the seeds that answered it."""
        scores = {
            key: [score_of(verdict, figure) for result, verdict in given if figure in result.figures]
            for key, given in self.questions.items()
        }
        return {key: fmean(own) for key, own in scores.items() if own}

    def paired_with(self, first: "Pool", figure: str) -> dict[Key, tuple[float, float]]:
        """Its score and the first pool's, on each question that both answered."""
        theirs = first.scores(figure)
        return {key: (score, theirs[key]) for key, score in self.scores(figure).items() if key in theirs}

    def lead_over(self, first: "Pool", figure: str) -> tuple[float, float] | None:
        """The paired difference, and its interval's half-width."""
        pairs = self.paired_with(first, figure).values()
        return paired_lead([own for own, _ in pairs], [theirs for _, theirs in pairs]) if pairs else None


def can_be_paired(result: Result) -> bool:
    return bool(result.verdicts) and all("key" in verdict for verdict in result.verdicts)


def pools_of(results: Sequence[Result]) -> list[Pool]:
    """In the order given. A second run of one seed stands apart: what differs, such as a plug-in's code, is unseen."""
    groups: list[list[Result]] = []
    for result in results:
        if group := next((each for each in groups if all(_differs_in_seed(result, other) for other in each)), None):
            group.append(result)
        else:
            groups.append([result])
    return list(map(Pool, groups))


def differences(results: Sequence[Result]) -> dict[str, list[Any]]:
    """Each setting that differs, with the values of the results that have a run."""
    return differing_settings([result.run.config for result in results if result.run], _LABELS, absent="")


def _differs_in_seed(first: Result, second: Result) -> bool:
    is_same_measure = first.is_training == second.is_training and first.scoring == second.scoring
    return is_same_measure and differences([first, second]).keys() == {"seed"}
