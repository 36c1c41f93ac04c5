"""The console's lines about one evaluation, and about all of a run's evaluations at its end."""

from collections.abc import Iterator, Mapping, Sequence

from opsd.reporting.intervals import describe_share
from opsd.reporting.records import Record
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, TEACHER_ACCURACY


def describe_evaluation(step: int, metrics: Mapping[str, float], verdicts: Sequence[Record]) -> str:
    """Summarise an evaluation in one console line, led by its accuracy, or else its divergence, or else its drift.

    `verdicts` has one record for each held-out prompt. Only those whose row has a gold answer have a `score`.
    """
    if ACCURACY in metrics:
        graded_count = sum("score" in verdict for verdict in verdicts)
        accuracy = describe_share(metrics[ACCURACY], graded_count)
        parts = [f"Held-out accuracy at step {step}: {accuracy} on {graded_count:,} question(s)"]
        sampling_metrics = [name for name in metrics if name.startswith(("eval/mean@", "eval/pass@"))]
        parts += [f"{name.removeprefix('eval/')} {metrics[name]:.1%}" for name in sampling_metrics]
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
    """Yield a console line for each held-out metric of a run, with its value before training and its last value.

    `history` holds the lines of metrics.jsonl.
    """
    for metric, title, style in ((DIVERGENCE, "Held-out divergence", ".4g"), (ACCURACY, "Held-out accuracy", ".1%")):
        evaluations = [line for line in history if metric in line]
        if not evaluations:
            continue
        first_line = evaluations[0]
        parts = []
        if first_line["step"] == 0:  # a folder that was started from a lone checkpoint has no step 0
            parts.append(f"before {first_line[metric]:{style}}")
        if metric == ACCURACY and TEACHER_ACCURACY in first_line:
            parts.append(f"teacher {first_line[TEACHER_ACCURACY]:.1%}")
        last_line = evaluations[-1]
        parts.append(f"after {last_line[metric]:{style}}")
        yield f"{title}: " + ", ".join(parts)

    drifts = [line[DRIFT] for line in history if DRIFT in line]
    if drifts:
        yield f"Drift from the initial student, on eval.retain: {drifts[-1]:.4g}"
