"""Comparison of what a program printed with what a test expects."""

import math
import re
from decimal import Decimal

from opsd.rewards.code.suites import Judge, Spacing

# A number such as `-1.5` or `2e9`. With a leading zero, as in `0011`, a word is a string of bits or a time instead.
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]{1,3})?")
_FILLED_LINE = re.compile(r"\S[^\n]*+")  # a line that is not blank, from its first word
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-6
_FEWEST_ROUNDED_PLACES = 3


def same_output(output: str, expected: str, judge: Judge) -> bool:
    """Return whether a program's output matches the expected text, under a judge's rules.

    The outputs are compared word by word, with numbers compared by value. `judge.spacing` decides how much of the white
    space has to match too.
    """
    expected_words = expected.split()
    words = output.split(maxsplit=len(expected_words))  # a flood of words must not fill this process's memory
    if len(words) != len(expected_words):
        return False
    for word, expected_word in zip(words, expected_words, strict=True):
        if word != expected_word and not _same_number(word, expected_word, judge.tolerant):
            return False

    if judge.spacing is Spacing.NONE:
        return True
    if _words_by_line(output) != _words_by_line(expected):
        return False
    return judge.spacing is Spacing.LINES or _same_spacing(output.strip(), expected.strip())


def _same_number(word: str, expected: str, tolerant: bool) -> bool:
    """Return whether two words are numbers of equal value, or with `tolerant`, of nearly equal value."""
    if not _NUMBER.fullmatch(word) or not _NUMBER.fullmatch(expected):
        return False
    return Decimal(word) == Decimal(expected) or (tolerant and _is_close(float(word), expected))


def _is_close(value: float, expected: str) -> bool:
    """Return whether a value is close enough to an expected number, given how many decimal places that has.

    An integer must match almost exactly. A decimal with three places or more may be the rounded value or within the
    tolerance, while a shorter one must be both.
    """
    expected_value = float(expected)
    if not abs(expected_value) < 2**53 and "." not in expected:  # floats cannot tell such integers apart
        return False
    if not math.isfinite(expected_value):
        return False
    error = abs(value - expected_value)
    places = -int(Decimal(expected).as_tuple().exponent)
    if places <= 0:  # an integer that is off by one is wrong, however large it is
        return error <= _ABSOLUTE_TOLERANCE
    rounds_to_expected = error <= 0.5 * 10.0**-places
    is_near = error <= _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(expected_value)
    if places < _FEWEST_ROUNDED_PLACES:  # likewise a price that is off by a cent
        return rounds_to_expected and is_near
    return rounds_to_expected or is_near


def _words_by_line(text: str) -> list[int]:
    """Return the number of words on each line that is not blank."""
    return [len(line.split()) for line in _FILLED_LINE.findall(text)]


def _same_spacing(output: str, expected: str) -> bool:
    """Return whether two outputs with the same words on their lines also have the same white space.

    Space around a line is ignored, and so is the spacing within a line of numbers.
    """
    if output.count("\n") != expected.count("\n"):
        return False
    for line, expected_line in zip(output.split("\n"), expected.split("\n"), strict=True):
        line = line.strip()
        expected_line = expected_line.strip()
        if line == expected_line:
            continue
        is_line_of_numbers = line and expected_line and all(_NUMBER.fullmatch(word) for word in line.split())
        if not is_line_of_numbers:
            return False
    return True
