"""The check `train.min_teacher_lead`, which ends a run before step 1 unless the teacher beats the student."""

import logging
from collections.abc import Sequence
from statistics import fmean

from opsd.config import Config
from opsd.errors import UserError
from opsd.evaluation import GradedReply, scores_of
from opsd.preprocessing import Split
from opsd.reporting import paired_lead

log = logging.getLogger(__name__)

_TO_TRAIN_ANYWAY = "To train without this check, add --train.min_teacher_lead null."


def require_measurable_lead(config: Config, held_out: Split) -> None:
    """Raise a `UserError` if `train.min_teacher_lead` is set but the first evaluation could not measure the lead.

    This needs no weights, so it runs before the models load.
    """
    if config.train.min_teacher_lead is None:
        return
    if obstacle := _obstacle_to_measuring(config, held_out):
        raise UserError(
            f"train.min_teacher_lead is set, but the teacher's lead cannot be measured: {obstacle}. {_TO_TRAIN_ANYWAY}"
        )


def _obstacle_to_measuring(config: Config, held_out: Split) -> str | None:
    """Return a phrase that says why the teacher's held-out accuracy cannot be measured, or None if it can."""
    if not len(held_out):
        return "no rows are held out. Set data.eval or data.eval_fraction"
    answered = held_out.entries["answered"]
    if not answered.any():
        return "it is a lead in accuracy, and no held-out row has an answer"
    if not config.eval.teachers:
        return "eval.teachers is false"
    if not held_out.views.choices:
        return "no objective in loss.routing learns from a row's teacher"
    for role in held_out.views.choices:
        if config.all_teachers[role].url:
            return f"{role}.url is set, and a served teacher answers no held-out questions"
        if role in held_out.views.after_sampling:
            return f"{role}.context reads the student's graded samples, so that teacher cannot answer alone"
    if not any(held_out.where(answered).teacher_roles()):
        return f"no held-out row with an answer names its teacher in `{config.data.teacher_column}`"
    return None


def require_lead(
    config: Config, student_replies: Sequence[GradedReply], teacher_replies: Sequence[GradedReply]
) -> None:
    """Raise a `UserError` unless the teacher's accuracy exceeds the student's by `train.min_teacher_lead`.

    The two sequences of replies are to the same questions, in the same order. The measured lead decides, and not its
    interval. On 20 questions the interval is about 20 points wide on each side, so it would reject most good teachers.
    """
    required_lead = config.train.min_teacher_lead
    if required_lead is None:
        return
    student_scores = scores_of(student_replies)
    teacher_scores = scores_of(teacher_replies)
    lead, margin = paired_lead(teacher_scores, student_scores)
    if lead >= required_lead:
        message = f"The teacher leads by {lead * 100:.1f} points (give or take {margin * 100:.1f}), so training starts."
        if lead <= margin:
            message += " That lead could be chance, and more held-out questions would tell."
        log.info(message)
        return
    raise UserError(
        "The teacher does not lead the student enough, so nothing was trained. "
        f"On {len(student_scores)} held-out question(s), the teacher scores {fmean(teacher_scores):.1%} and the "
        f"student {fmean(student_scores):.1%}. That is a lead of {lead * 100:.1f} points (give or take "
        f"{margin * 100:.1f}), and train.min_teacher_lead asks for {required_lead * 100:g}.\n"
        "A student learns to answer as its teacher does, so this one has little to gain and may get worse.\n"
        f"{_advice(student_replies, teacher_replies, required_lead)}\n"
        "Then train again, with the same output_dir if you like. `opsd probe`, with the same arguments, keeps both "
        f"models' replies for you to read. {_TO_TRAIN_ANYWAY}"
    )


def _advice(
    student_replies: Sequence[GradedReply], teacher_replies: Sequence[GradedReply], required_lead: float
) -> str:
    """Return advice for a teacher that does not lead enough, based on the likeliest cause that the replies show."""
    student_error_rate = fmean(1 - score for score in scores_of(student_replies))
    if student_error_rate < required_lead:
        return "The student already gets nearly all of these right. Give it harder questions."
    cut_off_share = fmean(reply.at_cap and not reply.correct for reply in teacher_replies)
    if cut_off_share > 0.5:
        return (
            f"{cut_off_share:.0%} of the teacher's replies were cut off without a right answer. Ask for short answers "
            "in teacher.prompt_template, or raise rollout.max_new_tokens (and eval.max_new_tokens, if it is set)."
        )
    remedy = "Give the teacher better evidence or rules in teacher.prompt_template, or set a stronger teacher.model."
    if not any(reply.score for reply in (*student_replies, *teacher_replies)):
        return f"Neither model scores at all, so first check that data.answer_match suits your answers. {remedy}"
    return remedy
