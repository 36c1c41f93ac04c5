"""Multiple choice: finds a row's options, and which of them its answer means."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from opsd.data.columns import Columns, as_text, is_blank, parsed
from opsd.data.names import NAMES, REPLY_KEYS, plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole

_ONE_OPTION = re.compile(r"(?P<stem>option_?|choice_?|op|)(?P<place>[a-z]|(?<=[a-z_])[0-9]{1,2})")
_NUMBER = re.compile(r"[0-9]{1,2}(\.0+)?([eE]\+?0+)?")
_LABEL = r"[(\[]?{letter} ?[)\].:,、]\s*"
_TURN_OFF = "if these are no options, set data.columns to {options: null}"
_WORKED = ("reply", "solution", *REPLY_KEYS)  # may hold reasoning, and not just a choice
# The ways to read an answer, each by the name of the field that asks for it.
_LETTER, _TEXT, _INDEX, _FROM_1 = "letter", "answer_text", "answer_index", "answer_index_from_1"


class Letter(str):
    """A row's answer. It also indexes the options, for a template's `choices[answer]`."""

    def __index__(self) -> int:
        return LETTERS.index(self)


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the file's own, where it gives some
    are_numbers: bool = False  # and not text

    def readings(self, answer: Any) -> dict[str, int]:
        """The option that `answer` means, in each way that it can be read."""
        text, count = as_text(answer).strip(), len(self.texts)
        found = {}
        for place, (label, option) in enumerate(zip(self.labels or LETTERS, self.texts, strict=False)):
            lettered = re.match(_LABEL.format(letter=re.escape(label)), text)
            if text.strip("()[]. ").upper() == label.upper() or (lettered and text[lettered.end() :] == option):
                found[_LETTER] = place
        for same in (str, _plain):  # options may differ in case alone
            if _TEXT not in found and same(text) in (options := list(map(same, self.texts))):
                found[_TEXT] = options.index(same(text))
        if _NUMBER.fullmatch(text) and not (self.labels and _LETTER in found):
            number = int(float(text))
            found |= {way: place for way, place in ((_INDEX, number), (_FROM_1, number - 1)) if 0 <= place < count}
        return found

    def letters(self, answer: Any, field: str, column: str, tally: Callable[[], Counter[str]]) -> Any:
        """`field` is what the answer's column stands for. `tally` counts the file's rows that each reading fits."""
        given = answer if isinstance(answer, list) else [answer]
        if len(given) == 2 and self.readings(given[0]).get(_LETTER, -1) == self.readings(given[1]).get(_TEXT):
            return Letter(LETTERS[self.readings(given[0])[_LETTER]])  # as `opsd convert` writes it
        if str(answer) in ("-1", "?") and not self.readings(answer):  # how test splits withhold their answers
            return []
        is_several = re.fullmatch(f"(?:[{LETTERS[: len(self.texts)]}][, ]*){{2,26}}", str(answer))
        if (field in _WORKED or is_several) and not all(map(self.readings, given)):
            return answer
        letters = [Letter(LETTERS[self._place(each, field, column, tally)]) for each in given]
        return letters[0] if len(letters) == 1 else letters

    def with_texts(self, answers: Sequence[str]) -> tuple[str, ...]:
        """Each letter's option is accepted too, unless its text is another option's letter."""
        texts = (text for letter, text in zip(LETTERS, self.texts, strict=False) if letter in answers)
        return (*answers, *(text for text in texts if text.strip("().").upper() not in [*LETTERS[: len(self.texts)]]))

    def evidence(self, answer: Any) -> list[str]:
        """What a row adds to its file's tally: the readings that fit, and whether a number fits one of two alone."""
        ways = self.readings(answer).keys()
        alone = ways & {_TEXT, _INDEX} if _NUMBER.fullmatch(as_text(answer).strip()) else set()
        return [*ways, *(f"only {way}" for way in alone if len(alone) == 1)]

    def _place(self, answer: Any, field: str, column: str, tally: Callable[[], Counter[str]]) -> int:
        readings = self.readings(answer)
        if field in (_TEXT, _INDEX, _FROM_1):
            readings = {way: place for way, place in readings.items() if way == field}
        elif _NUMBER.fullmatch(as_text(answer).strip()) or len(set(readings.values())) > 1:
            fits = tally()
            if _FROM_1 in readings and fits[_FROM_1] > max(fits[way] for way in (_LETTER, _TEXT, _INDEX)):
                raise UserError(
                    f"`{column}` is {answer}, and an index counts from 0. This file's seem to count from 1; "
                    f"if so, set data.columns to {{{_FROM_1}: {column}}}"
                )
            readings.pop(_FROM_1, None)
            for way, other, words in ((_TEXT, _INDEX, "indices"), (_INDEX, _TEXT, "their options' texts")):
                if way in readings and fits[f"only {other}"] > fits[f"only {way}"]:
                    del readings[way]
                    if not readings:
                        raise UserError(f"this file's numbers are {words}, and `{column}` is {answer}, which is none")
            readings = {way: at for way, at in readings.items() if fits[way] == max(map(fits.__getitem__, readings))}
            # Where the file does not tell, a letter is a letter, and a number beside texts an index.
            if (usual := _LETTER if isinstance(answer, str) or self.are_numbers else _INDEX) in readings:
                return readings[usual]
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


def take_options(row: Columns) -> Options | None:
    """From one column that lists them, or from a column for each."""
    if row.is_off("options"):
        return None
    names = [name for name in row.among(NAMES["options"]) if _could_list_options(parsed(row.left[name]))]
    if len(names) > 1 and parsed(row.left[names[0]]) != parsed(row.left[names[1]]):
        raise UserError(f"`{names[0]}` or `{names[1]}` could be the options; name one in data.columns")
    labels, given = _listed(parsed(row.take(names[0], ColumnRole.OPTIONS))) if names else ((), _take_apart(row))
    while given and is_blank(given[-1]):
        given.pop()
    if any(is_blank(each) or isinstance(each, dict | list | bytes) for each in given) or len(given) > len(LETTERS):
        raise UserError(f"the options should be up to {len(LETTERS)} texts, with none empty; {_TURN_OFF}")
    texts = _without_letters([as_text(each).strip() for each in given])
    return Options(texts, labels, not any(isinstance(each, str) for each in given)) if given else None


def lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def is_listed(options: Sequence[str], question: str) -> bool:
    """Whether the question shows each option after its letter. Merely mentioning them does not give the letters."""
    question = _plain(question)
    return all(
        re.search(rf"(?<![a-z0-9]){letter}\W{{1,5}}{re.escape(_plain(option))}", question)
        for letter, option in zip(LETTERS.lower(), options, strict=False)
    )


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _could_list_options(value: Any) -> bool:
    """A mapping lists options only if it has `text` or one-letter keys. Any other is some program's settings."""
    return not isinstance(value, dict) or "text" in value or all(len(str(key)) == 1 for key in value)


def _listed(value: Any) -> tuple[tuple[str, ...], list[Any]]:
    """The file's own labels, if it has any, and the options."""
    if isinstance(value, str):
        first, *pieces = re.split(r"(?:^|(?<=[\s,;]))\(?([A-Za-z]) ?[).:]\s*", value.strip())
        if not first and len(pieces) > 2 and LETTERS.startswith("".join(pieces[::2]).upper()):
            return (), [piece.strip(" ,;\n") for piece in pieces[1::2]]
    if isinstance(value, list) and all(isinstance(each, dict) and "text" in each for each in value):
        value = {key: [each[key] for each in value if key in each] for key in ("label", "text")}
    if isinstance(value, dict) and "text" not in value:
        value = {"label": sorted(value, key=str), "text": [value[key] for key in sorted(value, key=str)]}
    labels, texts = (value.get("label") or [], value["text"]) if isinstance(value, dict) else ([], value)
    if not isinstance(labels, list) or not isinstance(texts, list) or len(labels) not in (0, len(texts)):
        raise UserError(f"the options should be a list, and are {value!r:.80}; {_TURN_OFF}")
    return tuple(map(str, labels)), list(texts)


def _take_apart(row: Columns) -> list[Any]:
    """`A`, `B`, `C`; `option_a`, `option_b`; `choice1`, `choice2`."""
    by_stem: dict[str, dict[int, str]] = {}
    for name in row.left:
        if match := _ONE_OPTION.fullmatch(plain_name(name)):
            place = int(match["place"]) if match["place"].isdigit() else LETTERS.index(match["place"].upper()) + 1
            by_stem.setdefault(match["stem"], {})[place] = name
    for stem, names in by_stem.items():
        first = 0 if 0 in names else 1
        end = next(place for place in range(first, 101) if place not in names and place + 1 not in names)
        # `a` and `b` alone are more often a sum's terms.
        if {first, first + 1} <= names.keys() and (stem or names[first].isupper() or end > 3):
            return [
                row.take(names[place], ColumnRole.OPTIONS) if place in names else None for place in range(first, end)
            ]
    return []


def _without_letters(options: Sequence[str]) -> tuple[str, ...]:
    labels = [
        re.match(_LABEL.format(letter=letter), each, re.I) for letter, each in zip(LETTERS, options, strict=False)
    ]
    bare = tuple(label.string[label.end() :] if label else "" for label in labels)
    return bare if all(bare) else tuple(options)
