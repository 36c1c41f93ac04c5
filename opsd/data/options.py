"""Multiple-choice questions: finding a row's options, and working out which of them its gold answer means.

An answer can be read in four ways: as an option's letter, its text, its index from 0, or its index from 1. Where a row
allows several readings, the rest of its file decides.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from opsd.data.columns import Columns, as_text, is_blank, parse_cell
from opsd.data.names import COLUMN_NAMES, REPLY_KEYS, plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole

# The name of a column that holds one option: `a`, `opa`, `option_a` or `choice1`.
_OPTION_COLUMN = re.compile(r"(?P<stem>option_?|choice_?|op|)(?P<place>[a-z]|(?<=[a-z_])[0-9]{1,2})")
_INDEX_NUMBER = re.compile(r"[0-9]{1,2}(\.0+)?([eE]\+?0+)?")  # a small whole number, also as a table writes a float
_LABEL = r"[(\[]?{letter} ?[)\].:,、]\s*"  # the label before an option's text, such as `(A) ` or `A. `
_TURN_OFF = "if these are no options, set data.columns to {options: null}"
_WORKED_FIELDS = ("reply", "solution", *REPLY_KEYS)  # these may hold reasoning, and not just a choice

# The readings. The last three are also the fields with which `data.columns` can demand one.
_LETTER = "letter"
_TEXT = "answer_text"
_INDEX = "answer_index"
_INDEX_FROM_1 = "answer_index_from_1"


class Letter(str):
    """The letter of the right option. It can also index a list, so that a template can write `choices[answer]`."""

    def __index__(self) -> int:
        return LETTERS.index(self)


@dataclass(frozen=True)
class Options:
    """The options of one multiple-choice question, which opsd letters from A on."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the file's own labels for them, if it has any
    are_numbers: bool = False  # whether the file gives them all as numbers, and not as text

    def readings(self, answer: Any) -> dict[str, int]:
        """Return the index of the option that `answer` means under each reading that fits it.

        The readings are: as a letter or label, as an option's text, as an index from 0, and as an index from 1.
        """
        text = as_text(answer).strip()
        indices = {}

        for index, (label, option) in enumerate(zip(self.labels or LETTERS, self.texts, strict=False)):
            is_bare_label = text.strip("()[]. ").upper() == label.upper()
            leading_label = re.match(_LABEL.format(letter=re.escape(label)), text)
            is_labelled_option = leading_label is not None and text[leading_label.end() :] == option
            if is_bare_label or is_labelled_option:
                indices[_LETTER] = index

        # An exact match comes first, since options may differ in case alone.
        if text in self.texts:
            indices[_TEXT] = self.texts.index(text)
        else:
            normalized_options = [_normalize(option) for option in self.texts]
            if _normalize(text) in normalized_options:
                indices[_TEXT] = normalized_options.index(_normalize(text))

        is_files_label = bool(self.labels) and _LETTER in indices
        if _is_index_number(answer) and not is_files_label:
            number = int(float(text))
            for reading, index in ((_INDEX, number), (_INDEX_FROM_1, number - 1)):
                if 0 <= index < len(self.texts):
                    indices[reading] = index
        return indices

    def answer_as_letters(self, answer: Any, field: str, column: str, tally: Callable[[], Counter[str]]) -> Any:
        """Convert a gold answer into the letter of its option, or a list of answers into a list of letters.

        A withheld answer becomes `[]`. A worked reply, or several letters such as `AC`, is returned unchanged unless it
        can be read as one of the options.

        Args:
            field: The standard name of the answer's column. One such as `answer_index` demands that reading.
            column: The column's name in the file, for error messages.
            tally: Returns the `evidence` summed over the file's rows. It is called only for an ambiguous answer.
        """
        answers = answer if isinstance(answer, list) else [answer]
        if len(answers) == 2:  # `opsd convert` writes the letter and then the option's text
            letter_index = self.readings(answers[0]).get(_LETTER)
            if letter_index is not None and letter_index == self.readings(answers[1]).get(_TEXT):
                return Letter(LETTERS[letter_index])
        if str(answer) in ("-1", "?") and not self.readings(answer):  # how test splits withhold their answers
            return []

        valid_letters = LETTERS[: len(self.texts)]
        is_several_letters = re.fullmatch(f"(?:[{valid_letters}][, ]*){{2,26}}", str(answer))
        may_be_free_form = field in _WORKED_FIELDS or is_several_letters
        if may_be_free_form and not all(self.readings(item) for item in answers):
            return answer

        letters = [Letter(LETTERS[self._option_index(item, field, column, tally)]) for item in answers]
        return letters[0] if len(letters) == 1 else letters

    def with_texts(self, answers: Sequence[str]) -> tuple[str, ...]:
        """Return the accepted `answers`, followed by the text of each option whose letter is among them.

        A text that is itself an option's letter is left out, since a reply with that letter would pass as right.
        """
        valid_letters = list(LETTERS[: len(self.texts)])
        accepted = list(answers)
        for letter, text in zip(LETTERS, self.texts, strict=False):
            if letter in answers and text.strip("().").upper() not in valid_letters:
                accepted.append(text)
        return tuple(accepted)

    def evidence(self, answer: Any) -> list[str]:
        """Return what one row's answer shows about how its file writes answers, as keys to count over the file.

        These are the readings that fit. A number that fits either as an option's text or as an index, but not as both,
        also gives `only answer_text` or `only answer_index`.
        """
        readings = list(self.readings(answer))
        numeric_readings = [reading for reading in readings if reading in (_TEXT, _INDEX)]
        if _is_index_number(answer) and len(numeric_readings) == 1:
            readings.append(f"only {numeric_readings[0]}")
        return readings

    def _option_index(self, answer: Any, field: str, column: str, tally: Callable[[], Counter[str]]) -> int:
        """Return the index of the option that one answer means. The arguments are those of `answer_as_letters`.

        Raises:
            UserError: If the answer means no option, or if its file leaves it ambiguous.
        """
        readings = self.readings(answer)
        if field in (_TEXT, _INDEX, _INDEX_FROM_1):
            readings = {reading: index for reading, index in readings.items() if reading == field}
        elif _is_index_number(answer) or len(set(readings.values())) > 1:
            readings = _best_supported_readings(readings, tally(), answer, column)
            # If the file does not decide, a letter is a letter, and a number among textual options is an index.
            default_reading = _LETTER if isinstance(answer, str) or self.are_numbers else _INDEX
            if default_reading in readings:
                return readings[default_reading]

        if not readings:
            raise UserError(
                f"`{column}` is {answer!r:.80}, which is not the letter, index or text of any of its "
                f"{len(self.texts)} options; {_TURN_OFF}"
            )
        if len(set(readings.values())) > 1:
            raise UserError(
                f"`{column}` is {answer}, which may be an index or an option's text, and all of the file fits both; "
                f"set data.columns to {{{_INDEX}: {column}}} or {{{_TEXT}: {column}}}"
            )
        return next(iter(readings.values()))


def _best_supported_readings(
    readings: dict[str, int], row_counts: Counter[str], answer: Any, column: str
) -> dict[str, int]:
    """Narrow the `readings` of an ambiguous multiple-choice answer to those that fit the most rows of its file.

    Args:
        readings: The option's index under each reading that fits the answer.
        row_counts: `Options.evidence`, counted over the file's rows.

    Raises:
        UserError: If the file seems to count options from 1, which is never assumed, or if its numbers follow a reading
            that does not fit this answer.
    """
    best_other_count = max(row_counts[reading] for reading in (_LETTER, _TEXT, _INDEX))
    if _INDEX_FROM_1 in readings and row_counts[_INDEX_FROM_1] > best_other_count:
        raise UserError(
            f"`{column}` is {answer}, and an index counts from 0. This file's seem to count from 1; "
            f"if so, set data.columns to {{{_INDEX_FROM_1}: {column}}}"
        )
    readings = {reading: index for reading, index in readings.items() if reading != _INDEX_FROM_1}

    # The rows that allow only one of text and index show which of the two the file's numbers are.
    for reading, rival, rival_description in ((_TEXT, _INDEX, "indices"), (_INDEX, _TEXT, "their options' texts")):
        if reading in readings and row_counts[f"only {rival}"] > row_counts[f"only {reading}"]:
            del readings[reading]
            if not readings:
                raise UserError(
                    f"this file's numbers are {rival_description}, and `{column}` is {answer}, which is none"
                )

    best_count = max((row_counts[reading] for reading in readings), default=0)
    return {reading: index for reading, index in readings.items() if row_counts[reading] == best_count}


def _is_index_number(answer: Any) -> bool:
    """Return whether an answer is a whole number of one or two digits, which could be an option's index."""
    return _INDEX_NUMBER.fullmatch(as_text(answer).strip()) is not None


def consume_options(row: Columns) -> Options | None:
    """Consume a row's multiple-choice options, from one column that lists them or from a column for each.

    The result is `None` if the row has none. Ambiguous or malformed options raise a `UserError`.
    """
    if row.is_disabled("options"):
        return None
    names = [
        name for name in row.filled(COLUMN_NAMES["options"]) if _could_list_options(parse_cell(row.remaining[name]))
    ]
    if len(names) > 1 and parse_cell(row.remaining[names[0]]) != parse_cell(row.remaining[names[1]]):
        raise UserError(f"`{names[0]}` or `{names[1]}` could be the options; name one in data.columns")

    if names:
        labels, values = _read_option_list(parse_cell(row.consume(names[0], ColumnRole.OPTIONS)))
    else:
        labels = ()
        values = _consume_option_columns(row)
    while values and is_blank(values[-1]):  # a question may have fewer options than its table has room for
        values.pop()
    if not values:
        return None

    has_invalid_option = any(is_blank(value) or isinstance(value, dict | list | bytes) for value in values)
    if has_invalid_option or len(values) > len(LETTERS):
        raise UserError(f"the options should be up to {len(LETTERS)} texts, with none empty; {_TURN_OFF}")
    texts = _without_letters([as_text(value).strip() for value in values])
    are_numbers = not any(isinstance(value, str) for value in values)
    return Options(texts, labels, are_numbers)


def format_options(options: Sequence[str]) -> str:
    """Return the options as lines of the form `A. text`, to append to a question."""
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def question_lists_options(options: Sequence[str], question: str) -> bool:
    """Return whether a question already shows each option right after its letter.

    Merely mentioning the options is not enough, since the model must know their letters.
    """
    question = _normalize(question)
    return all(
        re.search(rf"(?<![a-z0-9]){letter}\W{{1,5}}{re.escape(_normalize(option))}", question)
        for letter, option in zip(LETTERS.lower(), options, strict=False)
    )


def _normalize(text: str) -> str:
    """Return text for comparison: case-folded, with single spaces, and without a final full stop."""
    return " ".join(text.casefold().split()).removesuffix(".")


def _could_list_options(value: Any) -> bool:
    """Return whether the value of a column such as `options` could be a question's options.

    A mapping could only if it has a `text` key, or keys of one character. Any other is some program's settings.
    """
    if not isinstance(value, dict):
        return True
    return "text" in value or all(len(str(key)) == 1 for key in value)


def _read_option_list(value: Any) -> tuple[tuple[str, ...], list[Any]]:
    """Return the labels, if the file gives any, and the options in a column that lists them all.

    The column may be a list, text such as `a) one, b) two`, a mapping from labels to options, or `label` and `text` as
    parallel lists or in a mapping for each option.
    """
    if isinstance(value, str):
        leading_text, *pieces = re.split(r"(?:^|(?<=[\s,;]))\(?([A-Za-z]) ?[).:]\s*", value.strip())
        letters = "".join(pieces[::2]).upper()
        if not leading_text and len(letters) > 1 and LETTERS.startswith(letters):
            return (), [text.strip(" ,;\n") for text in pieces[1::2]]

    labels: Any
    if isinstance(value, list) and all(isinstance(option, dict) and "text" in option for option in value):
        labels = [option["label"] for option in value if "label" in option]
        value = {"label": labels, "text": [option["text"] for option in value]}
    if isinstance(value, dict) and "text" not in value:
        labels = sorted(value, key=str)
        value = {"label": labels, "text": [value[label] for label in labels]}

    if isinstance(value, dict):
        labels = value.get("label") or []
        texts = value["text"]
    else:
        labels = []
        texts = value
    if not isinstance(labels, list) or not isinstance(texts, list) or len(labels) not in (0, len(texts)):
        raise UserError(f"the options should be a list, and are {value!r:.80}; {_TURN_OFF}")
    return tuple(str(label) for label in labels), list(texts)


def _consume_option_columns(row: Columns) -> list[Any]:
    """Consume a series of columns with one option each, and return their values in order, or `[]` if there is none.

    Such a series is `A`, `B`, `C`, or `option_a`, `option_b`, or `choice1`, `choice2`. A gap in it gives `None`.
    """
    series_by_stem: dict[str, dict[int, str]] = {}  # each series maps a position to its column
    for name in row.remaining:
        match = _OPTION_COLUMN.fullmatch(plain_name(name))
        if match:
            place = match["place"]
            position = int(place) if place.isdigit() else LETTERS.index(place.upper()) + 1
            series_by_stem.setdefault(match["stem"], {})[position] = name

    for stem, series in series_by_stem.items():
        start = 0 if 0 in series else 1
        if start not in series or start + 1 not in series:
            continue
        end = start
        while end in series or end + 1 in series:  # two missing positions in a row end the series
            end += 1
        # Columns `a` and `b` alone are more often the terms of a sum.
        if stem or series[start].isupper() or end > 3:
            names = [series.get(position) for position in range(start, end)]
            return [row.consume(name, ColumnRole.OPTIONS) if name else None for name in names]
    return []


def _without_letters(options: Sequence[str]) -> tuple[str, ...]:
    """Strip the labels `A.`, `B.` and so on from the options if every one has its label and some text after it."""
    bare_options = []
    for letter, option in zip(LETTERS, options, strict=False):
        label = re.match(_LABEL.format(letter=letter), option, re.IGNORECASE)
        bare_option = option[label.end() :] if label else ""
        if not bare_option:
            return tuple(options)
        bare_options.append(bare_option)
    return tuple(bare_options)
