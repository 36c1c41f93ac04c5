"""The `exact` and `relaxed` checks, which compare a reply with the gold answer regardless of formatting."""

import re
from collections.abc import Sequence
from fractions import Fraction

from opsd.rewards.labels import Label
from opsd.rewards.numerals import Quantity, parse_quantity, respell
from opsd.rewards.words import FONT, WORD, mark_words, without_words

RELAXED_TOLERANCE = Fraction(5, 100)

_SPECIAL_TOKEN = re.compile(r"<\|\w{1,40}\|>")
# LaTeX spacing and sizing, such as `\left` or `\,`. A line break, `\\`, is captured so that it can be kept.
_LAYOUT = re.compile(r"(\\\\)|\\(?:left|right|displaystyle|q?quad)(?![A-Za-z])|\\[!,;: ]")
# A font command and its content, such as `\textbf{yes}`.
_STYLED = re.compile(FONT + r"\{([^{}]*+)\}")
# A label after a final number, such as the `\text{ cm}^2` of `5\text{ cm}^2` or the ` (apples)` of `5 (apples)`.
_LABEL = re.compile(
    r"(?<=[\d}°]) ?\\(?:text|mbox) ?\{(?:[^{}\d^]|\^-?\d)*+\}(?:\^\{?\d\}?)?$|(?<=\d) \((?=[a-z. -]{2})[a-z. -]++\)$"
)
# A text in emphasis or math delimiters, such as `**5**`, `$5$` or `\(5\)`, or a letter in brackets, `(b)`.
_WRAPPED = re.compile(r"(\*{1,3}|_{1,2}|`{1,3}|\${1,2})(.+)\1|\\[(\[](.+)\\[)\]]|\(([a-z])\)")
# A space that changes nothing: one beside punctuation, as in `x + 1`, or before a unit, as in `5 cm`.
_LOOSE_SPACE = re.compile(r"(?<!\w) | (?!\w)|(?<=\d) (?=[a-z])")
_ASSIGNMENT = re.compile(r"^[a-z] ?= ?")
_MAX_WRAPPERS = 4


def is_correct(reply: str, answers: Sequence[str], relaxed: bool) -> bool:
    """Return whether a reply equals one of the gold answers.

    Text is compared without case, markup or a final full stop, and numbers are compared by value. With `relaxed`, a
    number may be off by 5%, unless it or the gold answer is a fraction. An empty reply is never correct.
    """
    normalized_reply = _normalize(reply)
    if not normalized_reply:
        return False
    return any(_matches(normalized_reply, _normalize(answer), relaxed) for answer in answers)


def without_markup(text: str) -> str:
    """Remove special tokens such as `<|im_end|>`, and LaTeX's spacing and font commands."""
    return _unstyled(_without_layout(text))


def _without_layout(text: str) -> str:
    """Remove special tokens, unify the spelling of symbols, and replace LaTeX's spacing commands with spaces."""
    text = respell(_SPECIAL_TOKEN.sub("", text))
    return _LAYOUT.sub(lambda layout: layout[1] or " ", text)


def _unstyled(text: str) -> str:
    r"""Replace font commands such as `\textbf{yes}` with their content, up to two levels deep."""
    return _STYLED.sub(r"\1", _STYLED.sub(r"\1", text))


def _normalize(text: str) -> str:
    """Normalise an answer's case and spacing, and peel off full stops and wrappers such as `**` or `$`."""
    text = " ".join(_without_layout(text).casefold().split())
    for _ in range(_MAX_WRAPPERS):
        text = text.removesuffix(".").rstrip() or text
        wrapped = _WRAPPED.fullmatch(text) or _WRAPPED.fullmatch(_unstyled(text).strip())
        if not wrapped:
            break
        content = wrapped[2] or wrapped[3] or wrapped[4]  # one group for each kind of wrapper
        text = content.strip()
    return text


def _matches(reply: str, answer: str, relaxed: bool) -> bool:
    """Return whether two normalised answers are equal, either whole or as values with compatible units."""
    if ("=" in reply) != ("=" in answer):  # so that `x = 5` matches `5`
        reply = _ASSIGNMENT.sub("", reply)
        answer = _ASSIGNMENT.sub("", answer)
    if _same_value(reply, answer, relaxed):
        return True
    reply_value, reply_label = _value_and_label(reply)
    gold_value, gold_label = _value_and_label(answer)
    return gold_label.accepts(reply_label) and _same_value(reply_value, gold_value, relaxed)


def _value_and_label(text: str) -> tuple[str, Label]:
    r"""Split an answer into its value and its trailing label, such as a unit in `\text{}` or a word in brackets.

    A scale, as in `5\text{ million}`, stays with the value.
    """
    label = _LABEL.search(text)
    if not label:
        return text, Label.from_words([])
    # Units are recognised only after a number and a space, so the label gets a placeholder 1 and that space.
    spaced_label = re.sub(r"\{ ?", "{ ", label[0], count=1)
    marked = mark_words("1" + spaced_label)
    scale = without_words(marked).removeprefix("1").strip(" .")
    return text[: label.start()] + scale, Label.from_words(WORD.findall(marked))


def _same_value(reply: str, answer: str, relaxed: bool) -> bool:
    """Return whether two answers are equal: by value if both are numbers, and otherwise as text.

    With `relaxed`, two numbers that are not written as fractions may differ by 5% of the gold value. A currency,
    percent or degree sign may be missing from either number, but two different signs do not match.
    """
    reply_number = _quantity(reply)
    gold_number = _quantity(answer)
    if reply_number and gold_number:
        if reply_number.mark and gold_number.mark and reply_number.mark != gold_number.mark:
            return False
        is_tolerant = relaxed and reply_number.is_decimal and gold_number.is_decimal
        tolerance = RELAXED_TOLERANCE if is_tolerant else 0
        return abs(reply_number.value - gold_number.value) <= tolerance * abs(gold_number.value)
    if reply_number or gold_number:  # spaces count here: `1, 200` is not `1,200`
        return _unstyled(reply).split() == _unstyled(answer).split()
    return _compact(reply) == _compact(answer)


def _quantity(text: str) -> Quantity | None:
    """Parse a text that is one number, ignoring font commands, and return None if it is anything else."""
    return parse_quantity(_unstyled(text).strip())


def _compact(text: str) -> str:
    """Remove the fonts, spaces and braces that do not change an answer, so that `x^{2} + 1` becomes `x^2+1`."""
    text = " ".join(_unstyled(text).split())
    text = re.sub(r"([\^_])\{(\w)\}", r"\1\2", text)
    return _LOOSE_SPACE.sub("", text)
