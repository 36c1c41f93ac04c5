"""The prompts of `eval.retain`, and the teacher that stands for the initial student on them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from opsd.config import Config, TeacherSettings
from opsd.data import Source
from opsd.errors import UserError
from opsd.plugins import INITIAL_STUDENT, REFERENCE
from opsd.preprocessing.dataset import Dataset, Retained, report_bad_rows, require_examples
from opsd.preprocessing.validation import RowValidator

log = logging.getLogger(__name__)

# A teacher is the initial student if it leaves these alone. Its place and its privilege do not matter.
_OF_THE_MODEL = {"model", "revision", "url", "dtype", "quantization", "processor", "chat_template_kwargs"}


def initial_student_role(config: Config) -> str:
    """Return the role of the initial student, which is the reference unless the settings make that another model."""
    unchanged = TeacherSettings().model_dump(include=_OF_THE_MODEL)
    for role in (REFERENCE, INITIAL_STUDENT):
        settings = config.all_teachers.get(role)
        if settings and settings.model_dump(include=_OF_THE_MODEL) == unchanged:
            return role
    raise UserError(
        f"eval.retain needs the initial student, but the settings make both {REFERENCE} and {INITIAL_STUDENT} other "
        "models. Give one of them another name."
    )


def with_retained(
    data: Dataset, sources: Sequence[Source], role: str, validator: RowValidator, list_bad_rows: bool
) -> Dataset:
    """Check the prompts against the student, and add them to `data`. `role` is the initial student's."""
    config = validator.config
    without_switches = config.eval.model_copy(update={"chat_template_kwargs": {}})
    validator = replace(
        validator,
        config=config.model_copy(update={"eval": without_switches}),
        held_out_views=validator.held_out_views.for_held_out(with_teacher=False),
        check_held_out=lambda _: False,
        inspect=lambda *_: None,
    )
    prompts, found = validator.scan(sources, held_out=True)
    if found.bad:
        report_bad_rows(found.bad, config, list_bad_rows)
    require_examples(prompts, "eval.retain")
    if found.unread:
        columns = ", ".join(f"`{name}`" for name in found.unread)
        log.warning(f"eval.retain: no model sees these columns: {columns}. The source's prompt_template can show them.")
    log.info(f"The drift from the initial student is measured on {len(prompts)} prompt(s) of eval.retain.")
    return replace(data, retained=Retained(prompts, validator.sides[role]), skipped=data.skipped + found.bad)
