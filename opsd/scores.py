"""The held-out metric by which a run's steps are ranked: accuracy, or else the divergence from the teacher."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ACCURACY = "eval/accuracy"
TEACHER_ACCURACY = "eval/teacher_accuracy"
DIVERGENCE = "eval/divergence"
DRIFT = "eval/drift"


def is_evaluation(line: Mapping[str, Any]) -> bool:
    """Return whether a line of metrics.jsonl records an evaluation, and not a training step."""
    return any(metric in line for metric in (ACCURACY, DIVERGENCE, DRIFT))


@dataclass(frozen=True)
class HeldOutScores:
    """One metric's value at each step that was evaluated."""

    metric: str  # ACCURACY or DIVERGENCE
    by_step: Mapping[int, float]

    @classmethod
    def of(cls, history: Iterable[Mapping[str, Any]]) -> Self:
        """Collect the scores from the lines of metrics.jsonl: accuracy if the run has any, and else the divergence."""
        evaluations = [line for line in history if is_evaluation(line)]
        has_accuracy = any(ACCURACY in line for line in evaluations)
        metric = ACCURACY if has_accuracy else DIVERGENCE
        return cls(metric, {line["step"]: line[metric] for line in evaluations if metric in line})

    @property
    def name(self) -> str:
        """The metric's name for use in a message: "accuracy" or "divergence"."""
        return self.metric.removeprefix("eval/")

    def merit(self, step: int) -> float:
        """Return a step's score, negated for a divergence, so that higher is always better."""
        return self.by_step[step] if self.metric == ACCURACY else -self.by_step[step]

    def best_step(self, steps: Iterable[int]) -> int | None:
        """Return the one of `steps` with the best score, or None if none was evaluated. The earliest wins a tie."""
        evaluated = [step for step in sorted(steps) if step in self.by_step]
        return max(evaluated, key=self.merit, default=None)

    def beats_start(self, step: int) -> bool:
        """Return whether a step scored better than the untrained student, or that student was never scored."""
        return 0 not in self.by_step or self.merit(step) > self.merit(0)

    def formatted(self, step: int) -> str:
        """Format a step's score for a message: an accuracy as a percentage, and a divergence to four digits."""
        score = self.by_step[step]
        return f"{score:.1%}" if self.metric == ACCURACY else f"{score:.4g}"

    def describe_best(self, checkpoints: Mapping[int, Path]) -> str | None:
        """Return a sentence that names the best checkpoint, or None if none beats the untrained student."""
        best = self.best_step(checkpoints)
        if best is None or not self.beats_start(best):
            return None
        score = self.formatted(best) if self.metric == ACCURACY else f"a divergence of {self.formatted(best)}"
        return f"The best checkpoint, at {score}, is {checkpoints[best]}"
