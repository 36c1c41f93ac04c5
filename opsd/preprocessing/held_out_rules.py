"""How held-out examples are measured: by accuracy on their gold answers, by divergence from a teacher, or both."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from opsd.config import Config
from opsd.data import Source
from opsd.distributed import World
from opsd.errors import UserError, blame
from opsd.method import Method, primary_teacher_views
from opsd.models import PretrainedModel, server_would_encode_differently
from opsd.preprocessing.split import Split
from opsd.rewards import Grader
from opsd.teacher import TeacherViews, unservable_row_message
from opsd.types import Example

log = logging.getLogger(__name__)


def held_out_views(
    method: Method, sources: Sequence[Source], grader: Grader, config: Config, world: World
) -> TeacherViews:
    """Decide whether the rows of `data.eval` get a teacher's prompt, and return the object that builds such prompts.

    They get one to measure the teacher's accuracy, or the divergence from it. Rows without gold answers have no other
    measure, so they get one even in a run that does not train against a teacher. Every rank must call this.
    """
    views = method.views
    trains_with_row_teachers = bool(views.choices)
    if not sources or (trains_with_row_teachers and config.eval.teachers):
        return views.for_held_out(config.eval.teachers)

    needs_teacher = config.eval.divergence
    if needs_teacher == "auto":
        needs_teacher = any(world.all_gather(_any_lacks_an_answer(sources, grader, world)))
    if needs_teacher and not trains_with_row_teachers:
        with world.sync_errors():
            views = primary_teacher_views(config)
    return views.for_held_out(bool(needs_teacher))


def _any_lacks_an_answer(sources: Sequence[Source], grader: Grader, world: World) -> bool:
    """Return whether any row in this rank's share lacks a gold answer. Bad rows are left for validation to report."""
    for source in sources:
        for row in world.shard(range(len(source))):
            with suppress(UserError):
                if any(grader.missing_answer(example) for example in source.examples(row)):
                    return True
    return False


@dataclass(frozen=True)
class HeldOutRules:
    """Checks that each held-out example can be measured: it needs a gold answer, or a teacher that can score a reply.

    Attributes:
        models: The student and the teachers, by role.
        sample_dependent_roles: The teachers whose context is built from a training step's samples, and which therefore
            cannot score a held-out reply.
        trains: Whether the command trains, as opposed to only evaluating.
    """

    models: Mapping[str, PretrainedModel]
    sample_dependent_roles: Collection[str]
    grader: Grader
    config: Config
    trains: bool

    def check(self, example: Example) -> bool:
        """Return whether a held-out example has a gold answer.

        Raises:
            UserError: If it has none, and its divergence from a teacher cannot be measured either.
        """
        missing_answer = self.grader.missing_answer(example)
        if not missing_answer:
            return True
        obstacle = self._obstacle_to_divergence(example)
        if obstacle:
            raise UserError(f"{missing_answer}. Its teacher cannot measure it instead, since {obstacle}")
        return False

    def check_share(self, held_out: Split) -> None:
        """Raise a `UserError` if `data.eval_fraction` has held out an example that nothing can measure.

        These examples were validated as training rows, which need no gold answer, so those without one are checked
        here.
        """
        examples = held_out.without_row_contexts()
        for index in np.flatnonzero(~held_out.entries["answered"]):
            example = examples[int(index)]
            with blame(f"data.eval_fraction holds out {example.origin}"):
                self.check(example)

    def scoring_teachers(self, held_out: Split) -> frozenset[str]:
        """Return the roles of the teachers from which `eval/divergence` is measured, or an empty set if it is not.

        Raises:
            UserError: If `eval.divergence` is true, but no teacher can score the held-out examples.
        """
        setting = self.config.eval.divergence
        if setting == "auto":
            evaluates_teachers = self.trains and self.config.eval.teachers
            needs_divergence = evaluates_teachers or not held_out.entries["answered"].all()
        else:
            needs_divergence = setting
        if not needs_divergence or not len(held_out):
            return frozenset()

        roles = frozenset(role for role in held_out.teacher_roles() if role and role not in self.sample_dependent_roles)
        if setting is True and not roles:
            obstacle = self._obstacle_to_divergence(held_out.without_row_contexts()[0])
            raise UserError(f"eval.divergence is true, but no teacher can score the held-out rows, since {obstacle}.")
        return roles

    def _obstacle_to_divergence(self, example: Example) -> str | None:
        """Return why an example's teacher cannot score the student's held-out reply, or `None` if it can."""
        config = self.config
        role = example.teacher_role
        if config.eval.divergence is False:
            return "eval.divergence is false"
        if role is None and config.data.eval_fraction:
            return "no objective in loss.routing reads a row's teacher. Give the held-out rows as data.eval"
        if role is None:
            return f"the row names none in `{config.data.teacher_column}`"
        if role in self.sample_dependent_roles:
            return f"{role}.context reads the student's graded samples"
        if config.all_teachers[role].url and server_would_encode_differently(self.models[role].family, example.teacher):
            return unservable_row_message(role)
        return None


def log_held_out_measures(held_out: Split, scoring_teachers: Collection[str], unused_columns: Collection[str]) -> None:
    """Log whether held-out examples will be measured by accuracy or by divergence from `scoring_teachers`.

    If gold answers are missing and seem to be expected, or may be in one of the `unused_columns`, this is a warning, so
    that an overlooked answer column shows at the start of a run.
    """
    config = held_out.config
    has_answer = held_out.entries["answered"]
    if has_answer.all():
        divergence_note = ", and by their divergence from the teacher" if scoring_teachers else ""
        log.info(f"The {len(held_out)} held-out example(s) are measured by their accuracy{divergence_note}.")
        return

    if has_answer.any():
        first_origin = held_out.origin(int(has_answer.argmin()))
        message = (
            f"{np.count_nonzero(~has_answer)} of the {len(held_out)} held-out examples have no answer, first "
            f"{first_origin}. They count in the divergence from the teacher, and the accuracy is that of the others."
        )
    else:
        message = (
            f"The {len(held_out)} held-out example(s) have no answers, so they are measured by their divergence from "
            "the teacher, and there is no accuracy."
        )
    if unused_columns:
        columns = ", ".join(f"`{name}`" for name in unused_columns)
        message += f" If the answers are in {columns}, name that column in data.columns, as {{answer: COLUMN}}."
    expects_answers = has_answer.any() or "answer_match" in config.data.model_dump(exclude_defaults=True)
    level = logging.WARNING if unused_columns or expects_answers else logging.INFO
    log.log(level, message)

    if not has_answer.any():
        _warn_of_divergence_alone(scoring_teachers, config)


def _warn_of_divergence_alone(scoring_teachers: Collection[str], config: Config) -> None:
    """Warn of the settings that are useless or misleading when no held-out example has a gold answer."""
    if config.eval.samples:
        log.warning("eval.samples is not used: without answers, samples cannot be graded.")
    for role in sorted(scoring_teachers):
        if config.all_teachers[role].update_rate:
            log.warning(
                f"{role} follows the student, so the divergence also falls where the teacher unlearns its privilege. "
                "Read the replies in verdicts/ before you trust the best checkpoint."
            )
