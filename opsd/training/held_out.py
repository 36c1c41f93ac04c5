"""An evaluation during training: its metrics, and each question's verdict."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from opsd.distributed import explain_memory
from opsd.evaluation import Evaluator, Reply, sample_metrics, verdict_of
from opsd.reporting import Record
from opsd.training.components import Components


def evaluate_held_out(components: Components, with_teachers: bool) -> tuple[dict[str, float], list[Record]]:
    """A served teacher is left out, as is one whose context waits for the student's samples."""
    config, models, split = components.config, components.models, components.data.held_out
    evaluator = Evaluator(components.grader, config, components.world)
    samples = config.eval.samples if config.eval_rollout.temperature else 0
    with explain_memory("eval", config):
        with components.student_at_own_pace(gathered=config.eval.gather_weights):
            replies = evaluator.replies(models.rollout_engine, "student", split.at_sharpest, len(split), samples)
        metrics = _by_source(replies, split.names, lambda own: {"accuracy": _accuracy(own), **sample_metrics(own)})
        verdicts: list[Record] = [verdict_of(reply, len(split.names) > 1) for reply in replies]
        waiting = components.method.views.after_sampling
        engines = {role: each for role, each in models.teacher_engines.items() if role not in waiting}
        if with_teachers and config.eval.teachers and engines:
            with components.world.sync_errors():
                roles = split.teacher_roles()
            if replies := evaluator.teachers_replies(engines, "teacher", split.at_sharpest, roles):
                metrics |= _by_source(replies, split.names, lambda own: {"teacher_accuracy": _accuracy(own)})
    return metrics, verdicts


def _accuracy(replies: Sequence[Reply]) -> float:
    return fmean(reply.score for reply in replies)


def _by_source(
    replies: Sequence[Reply], sources: Sequence[str], measure: Callable[[Sequence[Reply]], Mapping[str, float]]
) -> dict[str, float]:
    """Over all held-out examples, and for each source."""
    metrics = {f"eval/{name}": value for name, value in measure(replies).items()}
    for source in sources if len(sources) > 1 else ():
        if own := [reply for reply in replies if reply.source == source]:
            metrics |= {f"source/{source}/eval/{name}": value for name, value in measure(own).items()}
    return metrics
