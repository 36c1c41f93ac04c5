"""An evaluation during training: its metrics, and each question's verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from opsd.distributed import Engine, explain_memory
from opsd.evaluation import Evaluator, Reply, sample_metrics, verdict_of
from opsd.preprocessing import Split
from opsd.reporting import Record
from opsd.rollout import RolloutEngine
from opsd.step import Models


@dataclass(frozen=True)
class HeldOutResult:
    metrics: dict[str, float]
    verdicts: list[Record]  # of the student's replies to all questions
    teacher_replies: Sequence[Reply]  # empty if no teacher was measured
    paired_student_replies: Sequence[Reply]  # to the questions of `teacher_replies`, in their order


def evaluate_held_out(
    evaluator: Evaluator, split: Split, models: Models, engine: Engine, with_teachers: bool
) -> HeldOutResult:
    """Score the student on the held-out questions, and with `with_teachers` each question's teacher too."""
    config = evaluator.config
    samples = config.eval.samples if config.eval_rollout.temperature else 0
    teacher_replies: dict[int, Reply] = {}
    with explain_memory("eval", config):
        with models.student_at_own_pace(engine, gathered=config.eval.gather_weights):
            replies = evaluator.replies(models.rollout_engine, "student", split.at_sharpest, len(split), samples)
        if with_teachers and config.eval.teachers:
            teacher_replies = _ask_teachers(evaluator, split, models.teacher_engines)
    metrics = _by_source(replies, split.names, _student_metrics)
    if teacher_replies:
        metrics |= _by_source(list(teacher_replies.values()), split.names, _teacher_metrics)
    return HeldOutResult(
        metrics=metrics,
        verdicts=[verdict_of(reply, len(split.names) > 1) for reply in replies],
        teacher_replies=list(teacher_replies.values()),
        paired_student_replies=[replies[index] for index in teacher_replies],
    )


def _ask_teachers(evaluator: Evaluator, split: Split, teacher_engines: Mapping[str, RolloutEngine]) -> dict[int, Reply]:
    """Map each question's index to its teacher's reply.

    A served teacher is left out, as is one whose context waits for the student's samples.
    """
    waiting = split.views.after_sampling
    engines = {role: engine for role, engine in teacher_engines.items() if role not in waiting}
    if not engines:
        return {}
    with evaluator.world.sync_errors():
        roles = split.teacher_roles()
    answered = [index for index, role in enumerate(roles) if role in engines]
    replies = evaluator.teachers_replies(engines, "teacher", split.at_sharpest, roles)
    return dict(zip(answered, replies, strict=True))


def _student_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    return {"accuracy": fmean(reply.score for reply in replies), **sample_metrics(replies)}


def _teacher_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    return {"teacher_accuracy": fmean(reply.score for reply in replies)}


def _by_source(
    replies: Sequence[Reply], sources: Sequence[str], measure: Callable[[Sequence[Reply]], Mapping[str, float]]
) -> dict[str, float]:
    """Measure all held-out examples together, and each source alone if there are several."""
    metrics = {f"eval/{name}": value for name, value in measure(replies).items()}
    for source in sources if len(sources) > 1 else ():
        if source_replies := [reply for reply in replies if reply.source == source]:
            metrics |= {f"source/{source}/eval/{name}": value for name, value in measure(source_replies).items()}
    return metrics
