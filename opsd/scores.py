"""The held-out figure by which a run's steps are ranked: accuracy, or else the divergence from the teacher."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ACCURACY = "eval/accuracy"
TEACHER_ACCURACY = "eval/teacher_accuracy"
DIVERGENCE = "eval/divergence"
DRIFT = "eval/drift"


def is_evaluation(line: Mapping[str, Any]) -> bool:
    """Return whether a line of metrics.jsonl is that of an evaluation."""
    return any(metric in line for metric in (ACCURACY, DIVERGENCE, DRIFT))


@dataclass(frozen=True)
class HeldOutScores:
    """One metric's value at each step that was evaluated."""

    metric: str  # ACCURACY or DIVERGENCE
    by_step: Mapping[int, float]

    @classmethod
    def of(cls, history: Iterable[Mapping[str, Any]]) -> Self:
        """Read the lines of metrics.jsonl. Accuracy is taken wherever a run has it."""
        evaluations = [line for line in history if is_evaluation(line)]
        metric = ACCURACY if any(ACCURACY in line for line in evaluations) else DIVERGENCE
        return cls(metric, {line["step"]: line[metric] for line in evaluations if metric in line})

    @property
    def name(self) -> str:
        """The metric as a sentence names it."""
        return self.metric.removeprefix("eval/")

    def merit(self, step: int) -> float:
        """Return the step's score with the sign by which more is better."""
        return self.by_step[step] if self.metric == ACCURACY else -self.by_step[step]

    def best_step(self, steps: Iterable[int]) -> int | None:
        """Return the best of the steps that were evaluated. The earliest wins a tie."""
        return max((step for step in sorted(steps) if step in self.by_step), key=self.merit, default=None)

    def beats_start(self, step: int) -> bool:
        """Return whether a step scored better than the untrained student, or that student was never scored."""
        return 0 not in self.by_step or self.merit(step) > self.merit(0)

    def formatted(self, step: int) -> str:
        """Return the step's score as a sentence shows it."""
        return f"{self.by_step[step]:.1%}" if self.metric == ACCURACY else f"{self.by_step[step]:.4g}"

    def describe_best(self, checkpoints: Mapping[int, Path]) -> str | None:
        """Name the best checkpoint, unless it is no better than the untrained student."""
        best = self.best_step(checkpoints)
        if best is None or not self.beats_start(best):
            return None
        score = self.formatted(best) if self.metric == ACCURACY else f"a divergence of {self.formatted(best)}"
        return f"The best checkpoint, at {score}, is {checkpoints[best]}"
