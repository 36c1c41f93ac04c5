"""What the console says of an evaluation, and of a run's evaluations at its end."""

from collections.abc import Iterator, Mapping, Sequence

from opsd.reporting.intervals import describe_share
from opsd.reporting.records import Record
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, TEACHER_ACCURACY


def describe_evaluation(step: int, metrics: Mapping[str, float], verdicts: Sequence[Record]) -> str:
    """Return one line, which opens with the metric that ranks the run."""
    if ACCURACY in metrics:
        questions = sum("score" in verdict for verdict in verdicts)
        accuracy = describe_share(metrics[ACCURACY], questions)
        parts = [f"Held-out accuracy at step {step}: {accuracy} on {questions:,} question(s)"]
        sampled = [name for name in metrics if name.startswith(("eval/mean@", "eval/pass@"))]
        parts += [f"{name.removeprefix('eval/')} {metrics[name]:.1%}" for name in sampled]
        if TEACHER_ACCURACY in metrics:
            parts.append(f"the teacher's {metrics[TEACHER_ACCURACY]:.1%}")
        if DIVERGENCE in metrics:
            parts.append(f"divergence {metrics[DIVERGENCE]:.4g}")
    elif DIVERGENCE in metrics:
        parts = [f"Held-out divergence at step {step}: {metrics[DIVERGENCE]:.4g} on {len(verdicts):,} prompt(s)"]
    else:
        return f"Drift at step {step}: {metrics[DRIFT]:.4g}"
    if "eval/environment_reward" in metrics:
        parts.append(f"reward {metrics['eval/environment_reward']:.3f}")
    if "eval/mean_turns" in metrics:
        parts.append(f"{metrics['eval/mean_turns']:.1f} turns")
    if DRIFT in metrics:
        parts.append(f"drift {metrics[DRIFT]:.4g}")
    return ", ".join(parts)


def describe_outcome(history: Sequence[Record]) -> Iterator[str]:
    """Yield a line for each held-out metric that the run has, with its value before training and its last one."""
    for metric, title, style in ((DIVERGENCE, "Held-out divergence", ".4g"), (ACCURACY, "Held-out accuracy", ".1%")):
        evaluations = [line for line in history if metric in line]
        if not evaluations:
            continue
        first = evaluations[0]
        parts = []
        if first["step"] == 0:  # not so in a folder that was given only a checkpoint
            parts.append(f"before {first[metric]:{style}}")
        if metric == ACCURACY and TEACHER_ACCURACY in first:
            parts.append(f"teacher {first[TEACHER_ACCURACY]:.1%}")
        parts.append(f"after {evaluations[-1][metric]:{style}}")
        yield f"{title}: {', '.join(parts)}"
    if drifts := [line[DRIFT] for line in history if DRIFT in line]:
        yield f"Drift from the initial student, on eval.retain: {drifts[-1]:.4g}"
