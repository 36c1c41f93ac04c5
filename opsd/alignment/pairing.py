"""The comparison of a teacher's tokenizer with the student's, and the construction of the `Bridge` between them."""

import logging
import string
from typing import Any, NamedTuple

import torch

from opsd.alignment.bridges import Bridge, Renumbering, Translation
from opsd.alignment.retokenizing import Retokenizer
from opsd.alignment.spellings import STOP, scheme_of, spell_pair
from opsd.alignment.token_map import TokenMap
from opsd.errors import UserError, as_user_error, blame
from opsd.models import PretrainedModel, end_of_turn_ids

log = logging.getLogger(__name__)

LoadedModel = tuple[PretrainedModel, Any]  # with its transformers model, whose weights may be on the meta device

_TRIAL_TEXT = f"The chart's  12 bars\nshow {string.ascii_letters} {string.digits} {string.punctuation}"
_CONTINUATION_BYTES = frozenset(chr(byte) for byte in range(0x80, 0xC0))  # of UTF-8, as `Spellings` writes them
_MAX_LOGGED_STOP_IDS = 4


class _StopIds(NamedTuple):
    """The ids with which a model can end a reply.

    The two kinds are kept apart, because a base model often has its instruct model's chat template without ever having
    learnt the token with which that template ends a turn.
    """

    end_of_turn: tuple[int, ...]  # from the chat template; the one that follows ordinary text comes first
    eos: tuple[int, ...]

    @classmethod
    def from_model(cls, pretrained: PretrainedModel, model: Any) -> "_StopIds":
        """Look up a model's stop ids. `model` is its transformers model."""
        end_of_turn = tuple(end_of_turn_ids(pretrained.family))
        eos = tuple(sorted(pretrained.eos_ids(model)))
        return cls(end_of_turn, eos)

    @property
    def all(self) -> list[int]:
        """The ids of both kinds without duplicates, end-of-turn ids first."""
        return list(dict.fromkeys([*self.end_of_turn, *self.eos]))

    def matches(self, other: "_StopIds") -> bool:
        """Return whether two models have the same end-of-turn ids and the same EOS ids, in any order."""
        return set(self.end_of_turn) == set(other.end_of_turn) and set(self.eos) == set(other.eos)


def check_tokenizer_pair(student: PretrainedModel, teacher: PretrainedModel) -> None:
    """Raise a `UserError` if a teacher's tokens cannot be aligned with the student's. No weights are needed.

    A teacher with another vocabulary passes if both tokenizers are byte-level or SentencePiece ones, and if both can
    encode plain ASCII text without changing a byte.
    """
    if shares_ids(student, teacher):
        _warn_of_unsampled_tokens(student, teacher)
        return
    if _renumbered_ids(student, teacher):
        return

    problem = f"student.model and {teacher.role}.model have different tokenizers, which cannot be aligned"
    for model in (student, teacher):
        with blame(f"{problem}. As for the {model.role}", ","):
            scheme_of(model.tokenizer)

    student_spellings, teacher_spellings = spell_pair(student.family, teacher.family)
    # Each of these encodes text with the tokenizer of its role.
    retokenizers = {
        student.role: Retokenizer(teacher_spellings, student_spellings, student.family),
        teacher.role: Retokenizer(student_spellings, teacher_spellings, teacher.family),
    }
    # The student never samples a character that it has no token for, so the teacher need not encode one.
    text = "".join(character for character in _TRIAL_TEXT if character in student_spellings.ids)
    for role, retokenizer in retokenizers.items():
        with as_user_error(f"{problem}. The {role}'s fails on plain ASCII text"):
            ids = retokenizer.encode_exactly(text)
        if ids is None:
            raise UserError(f"{problem}. The {role}'s tokens do not spell out plain ASCII text, byte for byte.")

    has_byte_fallback = teacher_spellings.ids.keys() >= _CONTINUATION_BYTES
    if not has_byte_fallback:
        log.warning(
            f"The {teacher.role}'s tokenizer cannot fall back on bytes, so the student's tokens have no loss where "
            "they hold a letter that it lacks."
        )


def shares_ids(student: PretrainedModel, teacher: PretrainedModel) -> bool:
    """Return whether a teacher can take the student's token ids unchanged.

    The vocabularies may differ only in the student's media tokens, and in further tokens of the teacher's that ordinary
    text is never split into.
    """
    student_vocab = student.tokenizer.get_vocab()
    teacher_vocab = teacher.tokenizer.get_vocab()
    last_student_id = max(student_vocab.values())
    media_ids = _media_token_ids(student, max(teacher_vocab.values()))

    teacher_entries = {(token, token_id) for token, token_id in teacher_vocab.items() if token_id <= last_student_id}
    differing_entries = student_vocab.items() ^ teacher_entries
    if any(token_id not in media_ids for _, token_id in differing_entries):
        return False
    return not _splits_text_into_any(teacher, teacher_vocab.keys() - student_vocab.keys())


def build_bridge(student: LoadedModel, teacher: LoadedModel, merges_stop_ids: bool, device: torch.device) -> Bridge:
    """Build the bridge from the student's token ids to a teacher's, and log how the two differ.

    Args:
        student: The student, with its transformers model.
        teacher: The same for a teacher that has passed `check_tokenizer_pair`.
        merges_stop_ids: Whether the loss should count the two models' stop ids as one token if they differ. With
            another vocabulary it always does.
        device: The device on which the loss runs.
    """
    student_model, _ = student
    teacher_model, _ = teacher
    role = teacher_model.role
    student_stops = _StopIds.from_model(*student)
    teacher_stops = _StopIds.from_model(*teacher)

    renumbering = None
    if not shares_ids(student_model, teacher_model):
        teacher_ids = _renumbered_ids(student_model, teacher_model)
        if not teacher_ids:
            log.info(f"The {role} has another vocabulary, so its tokens are aligned with the student's by their bytes.")
            return _translating_bridge(student_model, teacher_model, student_stops, teacher_stops, device)
        log.info(f"The {role} has the student's tokens under other ids.")
        renumbering = Renumbering(teacher_ids, torch.tensor(teacher_ids).to(device))
        teacher_stops = _StopIds(
            end_of_turn=renumbering.student_ids(teacher_stops.end_of_turn),
            eos=renumbering.student_ids(teacher_stops.eos),
        )

    # From here on, both models' stop ids are in the student's numbering.
    width = min(len(student_model.tokenizer), student_model.head_width, teacher_model.head_width)
    all_stop_ids = {*student_stops.all, *teacher_stops.all}
    stop_class = tuple(sorted(token_id for token_id in all_stop_ids if token_id < width))
    if student_stops.matches(teacher_stops) or len(stop_class) < 2 or not merges_stop_ids:
        return Bridge(renumbering=renumbering)
    _log_stop_class(student_model, role, stop_class)
    return Bridge(stop_class, renumbering)


def _log_stop_class(student: PretrainedModel, role: str, stop_class: tuple[int, ...]) -> None:
    """Tell the user which stop tokens the loss counts as one for the teacher with this role."""
    tokens = ", ".join(student.tokenizer.convert_ids_to_tokens(stop_class[:_MAX_LOGGED_STOP_IDS]))
    omitted_count = len(stop_class) - _MAX_LOGGED_STOP_IDS
    if omitted_count > 0:
        tokens += f" and {omitted_count} more"
    log.info(f"The student and the {role} stop with different ids, so the loss counts these as one: {tokens}.")


def _translating_bridge(
    student: PretrainedModel,
    teacher: PretrainedModel,
    student_stops: _StopIds,
    teacher_stops: _StopIds,
    device: torch.device,
) -> Bridge:
    """Build the bridge for a teacher that has another vocabulary, which matches the two models' tokens by bytes."""
    student_spellings, teacher_spellings = spell_pair(
        student.family, teacher.family, student_stops.all, teacher_stops.all
    )
    translation = Translation(
        Retokenizer(student_spellings, teacher_spellings, teacher.family),
        TokenMap(student_spellings, teacher_spellings, device),
    )
    stop_ids = tuple(token_id for token_id, spelling in enumerate(student_spellings.by_id) if spelling == STOP)
    stop_class = stop_ids if len(stop_ids) > 1 else ()  # a single stop id needs no merging
    return Bridge(stop_class, translation=translation)


def _renumbered_ids(student: PretrainedModel, teacher: PretrainedModel) -> list[int]:
    """Return the teacher's id for each of the student's ids, if the two have the same tokens under other ids.

    The list has one entry for each row of the narrower LM head. It is empty if the tokens are not the same, or if the
    heads do not have rows for all of them.
    """
    student_vocab = student.tokenizer.get_vocab()
    teacher_vocab = teacher.tokenizer.get_vocab()
    if student_vocab.keys() - teacher_vocab.keys():
        return []
    if _splits_text_into_any(teacher, teacher_vocab.keys() - student_vocab.keys()):
        return []

    width = min(student.head_width, teacher.head_width)
    teacher_id_of = {}
    for token, student_id in student_vocab.items():
        if student_id < student.head_width:
            teacher_id_of[student_id] = teacher_vocab[token]
    if max(teacher_id_of) >= width or max(teacher_id_of.values()) >= teacher.head_width:
        return []

    # The rows that only pad the two heads are paired in order, as they would be if the ids were the same.
    spare_teacher_ids = iter(sorted(set(range(teacher.head_width)) - set(teacher_id_of.values())))
    teacher_ids = []
    for student_id in range(width):
        if student_id in teacher_id_of:
            teacher_ids.append(teacher_id_of[student_id])
        else:
            teacher_ids.append(next(spare_teacher_ids))
    return teacher_ids


def _splits_text_into_any(model: PretrainedModel, tokens: set[str]) -> bool:
    """Return whether a model's tokenizer can produce any of these tokens from ordinary text, ignoring added tokens."""
    subword_model = model.tokenizer.backend_tokenizer.model
    ordinary_tokens = tokens - model.tokenizer.get_added_vocab().keys()
    for token in ordinary_tokens:
        pieces = [piece.value for piece in subword_model.tokenize(token)]
        if pieces == [token]:
            return True
    return False


def _media_token_ids(student: PretrainedModel, last_teacher_id: int) -> set[int]:
    """Return the ids that a vision-language student's tokenizer adds to those of a text model, or none for a text one.

    They are its media placeholders, and its special tokens beyond the teacher's vocabulary that do not end a reply.
    """
    if not student.family.modalities:
        return set()
    special_ids = {token_id for token_id, token in student.tokenizer.added_tokens_decoder.items() if token.special}
    stop_ids = {student.tokenizer.eos_token_id, *end_of_turn_ids(student.family)}
    beyond_teacher = {token_id for token_id in special_ids - stop_ids if token_id > last_teacher_id}
    return beyond_teacher | set(student.family.placeholder_ids)


def _warn_of_unsampled_tokens(student: PretrainedModel, teacher: PretrainedModel) -> None:
    """Warn of special tokens that the student could sample, but will not because the teacher's tokenizer lacks them."""
    last_teacher_id = max(teacher.tokenizer.get_vocab().values())
    unsampled_ids = sorted(_media_token_ids(student, last_teacher_id) - student.family.control_tokens.ids)
    if unsampled_ids:
        tokens = ", ".join(student.tokenizer.convert_ids_to_tokens(unsampled_ids))
        log.warning(f"The student never samples {tokens}, since the {teacher.role}'s tokenizer lacks them.")
