"""Opens the student and its teacher, and checks that the teacher can read the student's ids."""

from dataclasses import replace

from opsd.config import Config
from opsd.errors import UserError
from opsd.models.pretrained import PretrainedModel


def open_pretrained(config: Config) -> tuple[PretrainedModel, PretrainedModel]:
    ours, theirs = config.student, config.teacher
    student = PretrainedModel.open("student", ours.model, ours.processor, ours.revision, ours.chat_template_kwargs)
    student.check_template_kwargs(config.eval.chat_template_kwargs, "eval.chat_template_kwargs")
    if not config.loss.routing.needs_teacher:
        return student, replace(student, role="teacher")
    name, processor, revision, kwargs = theirs.model, theirs.processor, theirs.revision, theirs.chat_template_kwargs
    if name == "self" or theirs.update_rate:
        revision = revision or (None if theirs.update_rate else processor.get("revision")) or student.revision
        name, processor, kwargs = student.name, ours.processor | processor, ours.chat_template_kwargs | kwargs
    teacher = PretrainedModel.open("teacher", name, processor, revision, kwargs)
    _check_same_tokenizer(student, teacher)
    return student, teacher


def _check_same_tokenizer(student: PretrainedModel, teacher: PretrainedModel) -> None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    # The teacher may have more tokens at the end, which the student never samples.
    last = max(ours.values())
    if differing := ours.items() ^ {(token, number) for token, number in theirs.items() if number <= last}:
        token = min(token for token, _ in differing)
        raise UserError(
            f"student.model and teacher.model have different tokenizers: {token!r} is id {ours.get(token)} for the "
            f"student and {theirs.get(token)} for the teacher. The teacher reads the student's ids, so they must agree."
        )
