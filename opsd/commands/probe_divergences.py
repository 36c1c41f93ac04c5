"""`opsd probe` on rows without gold answers: the divergence of the teacher and of each control from the student."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from opsd.commands.eval_setup import EvalSetup
from opsd.evaluation import GradedReply
from opsd.plugins import STUDENT
from opsd.reporting import TokenSum, paired_token_lead
from opsd.step import Models
from opsd.teacher import Teacher
from opsd.types import Example

Divergences = Mapping[str, Sequence[TokenSum]]  # for each of the probe's conditions, one sum for each example

_NEGLIGIBLE = 1e-3  # nats a token
_CANNOT_TELL = (
    "A divergence cannot tell a better teacher from a worse one. Read its replies in probe/teacher.jsonl, or give a "
    "few dozen rows an answer and probe again."
)


def measure_controls(
    setup: EvalSetup, models: Models, replies: Sequence[GradedReply], blanked: Callable[[Example], Example]
) -> Divergences:
    """Measure the divergence from the student of the teacher and of each control that applies, on the same replies.

    Args:
        setup: The probe's examples and settings.
        models: The loaded models.
        replies: The student's replies, which already have their divergence from the teacher.
        blanked: A function that replaces the media in an example's student prompt with white images.
    """
    split = setup.split
    meter = models.divergence_meter(setup.teachers, setup.config, setup.world)
    completions = [reply.episode or reply.ids for reply in replies]

    def unprivileged(index: int) -> Example:
        """Return an example in which the teacher sees only the student's prompt."""
        example = split.at_largest_image_budget(index)
        return replace(example, teacher=example.student)

    def against_blank_image(index: int) -> Example:
        """Return an example whose teacher is the student itself, shown blank media."""
        example = split.at_largest_image_budget(index)
        return replace(example, teacher=blanked(example).student, teacher_role=STUDENT)

    means = {"teacher": {index: reply.divergence or 0.0 for index, reply in enumerate(replies)}}
    if setup.data.privileged:
        means["teacher_without_privilege"] = meter.measure(unprivileged, completions)
    if setup.data.lendable and len(split) > 1:
        shuffled_split = split.with_shuffled_privilege(setup.teachers)
        means["teacher_with_shuffled_privilege"] = meter.measure(shuffled_split.at_largest_image_budget, completions)
    if any(split[index].student.media for index in range(len(split))):
        student = meter.student
        # Both sides take the same template here, so that the picture is all that differs.
        self_meter = replace(meter, family=student.family, teachers={STUDENT: Teacher(student, student.head)})
        means["student_on_blank_image"] = self_meter.measure(against_blank_image, completions)

    # Conditions are compared example by example, so a reply that any of them could not score is left out of all.
    lengths = {}
    for index, reply in enumerate(replies):
        if reply.divergence is not None and all(index in by_example for by_example in means.values()):
            lengths[index] = len(reply.ids)
    sums = {}
    for condition, by_example in means.items():
        sums[condition] = [TokenSum(by_example[index] * length, length) for index, length in lengths.items()]
    return sums


def mean_and_margin(sums: Sequence[TokenSum]) -> tuple[float, float | None]:
    """Return the mean over all tokens, and the half-width of its 95% interval, which is None with too few replies."""
    zeros = [TokenSum(0, reply_sum.tokens) for reply_sum in sums]
    return paired_token_lead(sums, zeros)


def describe_divergence(sums: Sequence[TokenSum]) -> str:
    """Format the mean divergence per token, with its 95% margin if there is one."""
    mean, margin = mean_and_margin(sums)
    return f"{mean:.3g}" if margin is None else f"{mean:.3g} (give or take {margin:.2g})"


def divergence_verdict(divergences: Divergences, starting_kl: float) -> str:
    """Return the probe's verdict for rows without gold answers, as a few sentences with the conclusion first.

    `starting_kl` is the larger of the forward and the reverse KL between teacher and student.
    """
    if starting_kl < _NEGLIGIBLE:
        return (
            "this teacher has next to nothing to teach, since it predicts what the student does. Their divergence is "
            f"{describe_divergence(divergences['teacher'])}. Try a stronger teacher or privilege."
        )
    sentences = [
        "this teacher differs from the student, but without answers nothing shows that it is better.",
        f"Their divergence is {describe_divergence(divergences['teacher'])}, which is what training would reduce.",
    ]
    if unprivileged := divergences.get("teacher_without_privilege"):
        if _is_significantly_larger(divergences["teacher"], unprivileged):
            unprivileged_mean, _ = mean_and_margin(unprivileged)
            sentences.append(f"The privilege adds to it: without that, it is {unprivileged_mean:.3g}.")
        else:
            sentences.append("It is not measurably less without the privilege, so it may be the model's own.")
    if shuffled := divergences.get("teacher_with_shuffled_privilege"):
        unshuffled = divergences["teacher"]
        if _is_significantly_larger(unshuffled, shuffled) or _is_significantly_larger(shuffled, unshuffled):
            sentences.append("It changes with another row's privilege, so the teacher reads the content.")
        else:
            sentences.append(
                "It is about the same with another row's privilege, so it may come from the prompt's form, and not "
                "from its content."
            )
    blank = divergences.get("student_on_blank_image")
    if blank and mean_and_margin(blank)[0] < _NEGLIGIBLE:
        sentences.append("The student predicts almost the same on a blank image, so it is hardly using the picture.")
    return " ".join([*sentences, _CANNOT_TELL])


def _is_significantly_larger(first: Sequence[TokenSum], second: Sequence[TokenSum]) -> bool:
    """Return whether the first divergence is above the second by more than the 95% interval."""
    lead, margin = paired_token_lead(first, second)
    return margin is not None and lead > margin
