"""Decides what held-out rows are measured by: their answers, their teachers, or both."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from opsd.config import Config
from opsd.data import Source
from opsd.distributed import World
from opsd.errors import UserError, blame
from opsd.method import Method, views_of_own_teachers
from opsd.models import PretrainedModel, needs_whole_prompt
from opsd.preprocessing.split import Split
from opsd.rewards import Grader
from opsd.teacher import TeacherViews, cannot_be_served
from opsd.types import Example

log = logging.getLogger(__name__)


def held_out_views(
    method: Method, sources: Sequence[Source], grader: Grader, config: Config, world: World
) -> TeacherViews:
    """Choose the teachers that the rows of `data.eval` are shown to.

    Rows without answers have no other measure, so they get their teacher even in a run that does not learn from it.
    """
    views = method.views
    if not sources or (views.choices and config.eval.teachers):
        return views.for_held_out(config.eval.teachers)
    needs_teacher = config.eval.divergence
    if needs_teacher == "auto":
        needs_teacher = any(world.all_gather(_any_lacks_an_answer(sources, grader, world)))
    if needs_teacher and not views.choices:
        with world.sync_errors():
            views = views_of_own_teachers(config)
    return views.for_held_out(bool(needs_teacher))


def _any_lacks_an_answer(sources: Sequence[Source], grader: Grader, world: World) -> bool:
    """Look through this rank's share of the rows. A bad one is left for the check of the rows to report."""
    for source in sources:
        for row in world.shard(range(len(source))):
            with suppress(UserError):
                if any(map(grader.missing_answer, source.examples(row))):
                    return True
    return False


@dataclass(frozen=True)
class HeldOutRules:
    """A held-out example needs an answer, or a teacher that can score the student's reply."""

    sides: Mapping[str, PretrainedModel]  # by role
    waiting: Collection[str]  # the teachers whose contexts read a step's samples
    grader: Grader
    config: Config
    trains: bool

    def check(self, example: Example) -> bool:
        """Return whether an example has an answer, and refuse one that nothing can measure."""
        missing = self.grader.missing_answer(example)
        if missing and (obstacle := self._obstacle_to_divergence(example)):
            raise UserError(f"{missing}. Its teacher cannot measure it instead, since {obstacle}")
        return not missing

    def check_share(self, held_out: Split) -> None:
        """Check the examples without answers that `data.eval_fraction` has chosen among the training rows."""
        examples = held_out.without_row_contexts()
        for index in np.flatnonzero(~held_out.entries["answered"]):
            example = examples[int(index)]
            with blame(f"data.eval_fraction holds out {example.origin}"):
                self.check(example)

    def scoring_teachers(self, held_out: Split) -> frozenset[str]:
        """Return the roles of the teachers from which `eval/divergence` is measured. Without any, it is not."""
        setting = self.config.eval.divergence
        is_wanted = setting
        if setting == "auto":
            is_wanted = (self.trains and self.config.eval.teachers) or not held_out.entries["answered"].all()
        if not (is_wanted and len(held_out)):
            return frozenset()
        roles = frozenset(role for role in held_out.teacher_roles() if role and role not in self.waiting)
        if setting is True and not roles:
            obstacle = self._obstacle_to_divergence(held_out.without_row_contexts()[0])
            raise UserError(f"eval.divergence is true, but no teacher can score the held-out rows, since {obstacle}.")
        return roles

    def _obstacle_to_divergence(self, example: Example) -> str | None:
        config = self.config
        role = example.teacher_role
        if config.eval.divergence is False:
            return "eval.divergence is false"
        if role is None and config.data.eval_fraction:
            return "no objective in loss.routing reads a row's teacher. Give the held-out rows as data.eval"
        if role is None:
            return f"the row names none in `{config.data.teacher_column}`"
        if role in self.waiting:
            return f"{role}.context reads the student's graded samples"
        if config.all_teachers[role].url and needs_whole_prompt(self.sides[role].family, example.teacher):
            return cannot_be_served(role)
        return None


def announce_measures(held_out: Split, scoring_teachers: Collection[str], unread: Collection[str]) -> None:
    """Say what the held-out examples will be measured by, so that an overlooked answer column shows at the start.

    `unread` names the columns that nothing reads.
    """
    config = held_out.config
    answered = held_out.entries["answered"]
    if answered.all():
        also = ", and by their divergence from the teacher" if scoring_teachers else ""
        log.info(f"The {len(held_out)} held-out example(s) are measured by their accuracy{also}.")
        return
    if answered.any():
        message = (
            f"{np.count_nonzero(~answered)} of the {len(held_out)} held-out examples have no answer, first "
            f"{held_out.origin(int(answered.argmin()))}. They count in the divergence from the teacher, and the "
            "accuracy is that of the others."
        )
    else:
        message = (
            f"The {len(held_out)} held-out example(s) have no answers, so they are measured by their divergence from "
            "the teacher, and there is no accuracy."
        )
    if unread:
        columns = ", ".join(f"`{name}`" for name in unread)
        message += f" If the answers are in {columns}, name that column in data.columns, as {{answer: COLUMN}}."
    expects_answers = answered.any() or "answer_match" in config.data.model_dump(exclude_defaults=True)
    log.log(logging.WARNING if unread or expects_answers else logging.INFO, message)
    if answered.any():
        return
    if config.eval.samples:
        log.warning("eval.samples is not used: without answers, samples cannot be graded.")
    for role in sorted(role for role in scoring_teachers if config.all_teachers[role].update_rate):
        log.warning(
            f"{role} follows the student, so the divergence also falls where the teacher unlearns its privilege. Read "
            "the replies in verdicts/ before you trust the best checkpoint."
        )
