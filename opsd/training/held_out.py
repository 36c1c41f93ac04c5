"""Evaluation during training: the held-out metrics, each question's verdict, and the drift."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opsd.distributed import explain_memory
from opsd.evaluation import (
    DriftMeter,
    Evaluator,
    GradedReply,
    reply_metrics,
    student_metrics,
    teacher_metrics,
    verdict_record,
)
from opsd.preprocessing import Split
from opsd.reporting import Record
from opsd.rollout import RolloutEngine
from opsd.step import Pipeline


@dataclass(frozen=True)
class HeldOutResult:
    """The outcome of one evaluation on the held-out questions."""

    metrics: dict[str, float] = field(default_factory=dict)
    verdicts: Sequence[Record] = ()  # of the student's replies to all questions
    teacher_replies: Sequence[GradedReply] = ()  # empty if no teacher was measured
    paired_student_replies: Sequence[GradedReply] = ()  # to the questions of `teacher_replies`, in their order


def evaluate_held_out(pipeline: Pipeline, with_teachers: bool) -> HeldOutResult:
    """Score the student on the held-out questions, by accuracy and by its divergence from the teachers.

    With `with_teachers`, and unless `eval.teachers` is off, each question's teacher answers too. Every rank must call
    it.
    """
    config = pipeline.config
    models = pipeline.models
    split = pipeline.data.held_out
    if not len(split):
        return HeldOutResult()
    evaluator = Evaluator(pipeline.grader, config, pipeline.world, pipeline.environments)
    samples = config.eval.samples if config.eval_rollout.temperature else 0
    teacher_replies: dict[int, GradedReply] = {}
    with explain_memory("eval", config):
        with models.student_outside_lockstep(pipeline.engine, gathered=config.eval.gather_weights):
            # A context changes only a teacher's view, and may take long over its images.
            example_at = split.without_row_contexts().at_largest_image_budget
            replies = evaluator.replies(models.rollout_engine, "student", example_at, len(split), samples)
        if roles := pipeline.data.scoring_teachers:
            with models.student_outside_lockstep(pipeline.engine, gathered=False):
                meter = models.divergence_meter(roles, config, pipeline.world)
                replies = meter.with_divergences(replies, split.at_largest_image_budget)
        if with_teachers and config.eval.teachers:
            teacher_replies = _ask_teachers(evaluator, split, models.teacher_engines, replies)

    several_sources = len(split.names) > 1
    metrics = reply_metrics(replies, student_metrics, several_sources)
    metrics |= reply_metrics(list(teacher_replies.values()), teacher_metrics, several_sources)
    return HeldOutResult(
        metrics=metrics,
        verdicts=[verdict_record(reply, several_sources) for reply in replies],
        teacher_replies=list(teacher_replies.values()),
        paired_student_replies=[replies[index] for index in teacher_replies],
    )


def measure_drift(meter: DriftMeter, pipeline: Pipeline) -> dict[str, float]:
    """Return `eval/drift`, the KL from the initial student to the current one. Every rank must call it."""
    with (
        explain_memory("eval", pipeline.config),
        pipeline.models.student_outside_lockstep(pipeline.engine, gathered=False),
    ):
        return meter.metrics()


def _ask_teachers(
    evaluator: Evaluator,
    split: Split,
    teacher_engines: Mapping[str, RolloutEngine],
    student_replies: Sequence[GradedReply],
) -> dict[int, GradedReply]:
    """Have each question that has a gold answer answered by its teacher, and return the replies by question index.

    A served teacher is left out, as is one whose context needs the student's samples.
    """
    roles_needing_samples = split.views.after_sampling
    engines = {role: engine for role, engine in teacher_engines.items() if role not in roles_needing_samples}
    if not engines:
        return {}
    with evaluator.world.sync_errors():
        row_roles = split.teacher_roles()
    # A question without a gold answer has no score, and gets no teacher.
    roles = [None if reply.score is None else role for role, reply in zip(row_roles, student_replies, strict=True)]
    asked_indices = [index for index, role in enumerate(roles) if role in engines]
    replies = evaluator.teachers_replies(engines, "teacher", split.at_largest_image_budget, roles)
    return dict(zip(asked_indices, replies, strict=True))
