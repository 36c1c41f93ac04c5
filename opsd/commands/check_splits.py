"""The part of `opsd check` that shows how the student and a teacher with another tokenizer split the same text."""

import logging
from collections.abc import Mapping, Sequence

import torch

from opsd.alignment import Bridge, build_bridge
from opsd.config import Config
from opsd.models import PretrainedModel, demonstration_ids, end_of_turn_ids
from opsd.setup import require_servable_ids
from opsd.types import Completion, Example

log = logging.getLogger(__name__)

_SHOWN_TOKENS = 60
# It stands in for a reply that is missing or short, and has what tokenizers most often differ in.
_MADE_UP_REPLY = "In 2024, the naïve estimate was 3,456.7 km²:\n\n    total = unbelievably_large(42)  # 答案 🙂"
_SHORTEST_REPLY = 8  # tokens


def show_splits(
    example: Example, student: PretrainedModel, teachers: Mapping[str, PretrainedModel], config: Config
) -> None:
    """Print one reply as the student's tokens and as those of each teacher that has another tokenizer.

    Each teacher's `Bridge`, which relates its tokens to the student's, is built as in a run, so the same errors show
    here.
    """
    student_side = student, student.skeleton(torch.float32)
    ids = _reply_ids_to_show(example, student)
    for role, teacher in teachers.items():
        teacher_side = teacher, teacher.skeleton(torch.float32)
        bridge = build_bridge(student_side, teacher_side, config.loss.merge_stop_ids, torch.device("cpu"))
        require_servable_ids(config, role, bridge)
        if bridge.translation:
            _show_split(ids, student, teacher, role, bridge)


def _reply_ids_to_show(example: Example, student: PretrainedModel) -> Completion:
    """Return the student's ids for the start of the example's demonstration, or for a made-up reply if it is short."""
    ids = demonstration_ids(student.family, example) if example.demonstration else ()
    if len(ids) >= _SHORTEST_REPLY:
        return ids[:_SHOWN_TOKENS]
    stop_ids = end_of_turn_ids(student.family) or [student.tokenizer.eos_token_id]
    text_ids = student.tokenizer.encode(_MADE_UP_REPLY, add_special_tokens=False)
    if stop_ids[0] is None:
        return tuple(text_ids)
    return (*text_ids, stop_ids[0])


def _show_split(ids: Completion, student: PretrainedModel, teacher: PretrainedModel, role: str, bridge: Bridge) -> None:
    """Print the student's `ids`, the teacher's tokens for the same text, and how many of their boundaries coincide."""
    assert bridge.translation
    retokenizer = bridge.translation.retokenizer
    alignment = retokenizer.align(ids)
    teacher_ids = alignment.teacher_ids.tolist()
    student_tokens = _format_tokens(ids, retokenizer.student.by_id, student)
    teacher_tokens = _format_tokens(teacher_ids, retokenizer.teacher.by_id, teacher)
    log.info(
        f"\nHow the two split a sample. {alignment.is_exact.mean():.0%} of the student's tokens begin where one of the "
        f"{role}'s does.\nThe student's {len(ids)} tokens: {student_tokens}\n"
        f"The {role}'s {len(teacher_ids)} tokens: {teacher_tokens}"
    )


def _format_tokens(ids: Sequence[int], spellings: Sequence[str], model: PretrainedModel) -> str:
    """Format tokens between bars, as in `|In| 2024|`. A byte that is only part of a character is escaped.

    `spellings` has each id's bytes, as a Latin-1 string.
    """
    added_tokens = model.tokenizer.added_tokens_decoder
    texts = []
    for token_id in ids:
        if token_id in added_tokens:
            texts.append(added_tokens[token_id].content)
        else:
            token_bytes = spellings[token_id].encode("latin-1")
            texts.append(token_bytes.decode(errors="backslashreplace"))
    return "".join(f"|{text}" for text in texts).replace("\n", "\\n") + "|"
