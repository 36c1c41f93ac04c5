"""Opens the student and its teachers, and checks that each teacher can read the student's ids."""

import logging
from dataclasses import replace

from opsd.config import Config, StudentSettings, TeacherSettings
from opsd.errors import UserError
from opsd.holders.lineage import open_model
from opsd.models import PretrainedModel, by_settings, check_quantization, end_of_turn_ids, with_quantization
from opsd.plugins import STUDENT

log = logging.getLogger(__name__)


def open_student(config: Config) -> PretrainedModel:
    """Open `student.model`, without its weights."""
    settings = config.student
    student = open_model(STUDENT, settings.model, settings.processor, settings.revision, settings.chat_template_kwargs)
    student = with_quantization(student, settings.quantization)
    student.check_weight_format()
    check_quantization(student, config)
    student.check_template_kwargs(config.eval.chat_template_kwargs, "eval.chat_template_kwargs")
    return by_settings(student, config.train)


def open_teacher(role: str, student: PretrainedModel, config: Config) -> PretrainedModel:
    """Open a teacher, without its weights. One that is the student has the student's settings under its own."""
    settings = config.all_teachers[role]
    if settings.model == "self" or settings.update_rate:
        settings = _over_students(settings, student, config.student)
    known = [student.location, *(holder.location for holder in student.holders)]
    teacher = open_model(
        role, settings.model, settings.processor, settings.revision, settings.chat_template_kwargs, known=known
    )
    teacher = with_quantization(teacher, settings.quantization)
    if (teacher.source, teacher.source_revision) == (student.source, student.source_revision):
        teacher = replace(teacher, overlays=student.overlays, adapter=student.adapter)  # so that they share memory
    if not settings.url:  # a server reads the weights itself, in any format that it knows
        teacher.check_weight_format()
        check_quantization(teacher, config)
    _check_same_tokenizer(student, teacher)
    return by_settings(teacher, config.train)


def _over_students(settings: TeacherSettings, student: PretrainedModel, students: StudentSettings) -> TeacherSettings:
    """Return the settings of a `self`, `live` or `ema` teacher, with the student's filled in where it has none."""
    processors_revision = None if settings.update_rate else settings.processor.get("revision")
    filled_in = {
        "model": student.source,
        "revision": settings.revision or processors_revision or student.source_revision,
        "processor": students.processor | settings.processor,
        "chat_template_kwargs": students.chat_template_kwargs | settings.chat_template_kwargs,
        "quantization": settings.quantization or students.quantization,
    }
    return settings.model_copy(update=filled_in)


def _check_same_tokenizer(student: PretrainedModel, teacher: PretrainedModel) -> None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    # The teacher may have more tokens at the end, which the student never samples.
    last, media = max(ours.values()), _added_for_media(student, max(theirs.values()))
    pairs = ours.items() ^ {(token, number) for token, number in theirs.items() if number <= last}
    if differing := {(token, number) for token, number in pairs if number not in media}:
        token = min(token for token, _ in differing)
        raise UserError(
            f"student.model and {teacher.role}.model have different tokenizers: {token!r} is id {ours.get(token)} for "
            f"the student and {theirs.get(token)} for the teacher. The teacher reads the student's ids, so they must "
            "agree."
        )
    if tags := sorted(media - student.family.control_tokens.ids):
        named = ", ".join(student.tokenizer.convert_ids_to_tokens(tags))
        log.warning(f"The student never samples {named}, since the {teacher.role}'s tokenizer lacks them.")


def _added_for_media(student: PretrainedModel, teachers_last: int) -> set[int]:
    """A vision-language model's tokenizer is a text model's, with these ids added."""
    if not student.family.takes:
        return set()
    added = {number for number, token in student.tokenizer.added_tokens_decoder.items() if token.special}
    ends = {student.tokenizer.eos_token_id, *end_of_turn_ids(student.family)}
    return {number for number in added - ends if number > teachers_last} | set(student.family.placeholder_ids)
