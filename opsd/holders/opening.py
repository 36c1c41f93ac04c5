"""Opening of a run's student and teachers, with the checks that need no weights."""

from dataclasses import replace

from opsd.alignment import check_tokenizer_pair
from opsd.config import Config, StudentSettings, TeacherSettings
from opsd.holders.lineage import open_model
from opsd.models import PretrainedModel, check_quantization, choose_path_by_settings, with_quantization
from opsd.plugins import STUDENT


def open_student(config: Config) -> PretrainedModel:
    """Open `student.model` without loading its weights, and validate its format, quantization and template options."""
    settings = config.student
    student = open_model(STUDENT, settings.model, settings.processor, settings.revision, settings.chat_template_kwargs)
    student = with_quantization(student, settings.quantization)
    student.check_weight_format()
    check_quantization(student, config)
    student.check_template_kwargs(config.eval.chat_template_kwargs, "eval.chat_template_kwargs")
    return choose_path_by_settings(student, config.train)


def open_teacher(role: str, student: PretrainedModel, config: Config) -> PretrainedModel:
    """Open the teacher with `role` without loading its weights, and check that it can score the student's samples.

    A `self`, `live` or `ema` teacher inherits the student's settings wherever it has none of its own.
    """
    settings = config.all_teachers[role]
    if settings.model == "self" or settings.update_rate:
        settings = _inherit_student_settings(settings, student, config.student)
    student_locations = [student.location, *(holder.location for holder in student.holders)]
    teacher = open_model(
        role,
        settings.model,
        settings.processor,
        settings.revision,
        settings.chat_template_kwargs,
        known=student_locations,
    )
    teacher = with_quantization(teacher, settings.quantization)
    if (teacher.source, teacher.source_revision) == (student.source, student.source_revision):
        teacher = replace(teacher, overlays=student.overlays, adapter=student.adapter)  # so that they share memory
    if not settings.url:  # a server reads the weights itself, in any format that it knows
        teacher.check_weight_format()
        check_quantization(teacher, config)
    check_tokenizer_pair(student, teacher)
    return choose_path_by_settings(teacher, config.train)


def _inherit_student_settings(
    settings: TeacherSettings, student: PretrainedModel, student_settings: StudentSettings
) -> TeacherSettings:
    """Return the settings of a `self`, `live` or `ema` teacher, with the student's filled in where it has none."""
    processor_revision = None if settings.update_rate else settings.processor.get("revision")
    filled_in = {
        "model": student.source,
        "revision": settings.revision or processor_revision or student.source_revision,
        "processor": student_settings.processor | settings.processor,
        "chat_template_kwargs": student_settings.chat_template_kwargs | settings.chat_template_kwargs,
        "quantization": settings.quantization or student_settings.quantization,
    }
    return settings.model_copy(update=filled_in)
