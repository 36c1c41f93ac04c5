"""The prompts of `eval.retain`, on which `eval/drift` compares the student with its initial self."""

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

# A teacher is the initial student if it leaves these settings at their defaults. Its placement and its privileged
# context do not matter.
_MODEL_SETTINGS = {"model", "revision", "url", "dtype", "quantization", "processor", "chat_template_kwargs"}


def initial_student_role(config: Config) -> str:
    """Return the role of the teacher that is the initial student.

    That is `teachers.reference`, or `teachers.initial_student` if the settings make the reference another model. If
    they make both other models, a `UserError` is raised.
    """
    defaults = TeacherSettings().model_dump(include=_MODEL_SETTINGS)
    for role in (REFERENCE, INITIAL_STUDENT):
        settings = config.all_teachers.get(role)
        if settings and settings.model_dump(include=_MODEL_SETTINGS) == defaults:
            return role
    raise UserError(
        f"eval.retain needs the initial student, but the settings make both {REFERENCE} and {INITIAL_STUDENT} other "
        "models. Give one of them another name."
    )


def with_retained(
    data: Dataset, sources: Sequence[Source], role: str, validator: RowValidator, list_bad_rows: bool
) -> Dataset:
    """Validate the prompts of `eval.retain`, which are in `sources`, and return a copy of `data` that includes them.

    `role` names the teacher that is the initial student. Every rank must call this.
    """
    # These prompts are validated like held-out rows, but need no answer and no teacher's prompt. They are from outside
    # the task, so `eval.chat_template_kwargs` does not apply.
    config = validator.config
    eval_settings = config.eval.model_copy(update={"chat_template_kwargs": {}})
    validator = replace(
        validator,
        config=config.model_copy(update={"eval": eval_settings}),
        held_out_views=validator.held_out_views.for_held_out(with_teacher=False),
        check_held_out=lambda _: False,
        inspect=lambda *_: None,
    )
    prompts, findings = validator.scan(sources, held_out=True)

    if findings.bad_rows:
        report_bad_rows(findings.bad_rows, config, list_bad_rows)
    require_examples(prompts, "eval.retain")
    if findings.unread_columns:
        columns = ", ".join(f"`{name}`" for name in findings.unread_columns)
        log.warning(f"eval.retain: no model sees these columns: {columns}. The source's prompt_template can show them.")
    log.info(f"The drift from the initial student is measured on {len(prompts)} prompt(s) of eval.retain.")
    return replace(data, retained=Retained(prompts, validator.models[role]), skipped=data.skipped + findings.bad_rows)
