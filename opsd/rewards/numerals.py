"""Parsing of numbers as replies write them: with signs, currencies, separators, fractions and powers of ten."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from opsd.rewards.rewriting import rewriter

_MAX_CHARACTERS = 2000  # a longer number is compared as text, since converting it takes quadratic time
_PLAIN_CHARACTERS = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width forms
    | {ord(dash): "-" for dash in "\N{MINUS SIGN}\N{EN DASH}"}
    | {ord("\N{FRACTION SLASH}"): "/", ord("\N{IDEOGRAPHIC FULL STOP}"): ". "}
    | {ord(sign): " " + "/".join(unicodedata.normalize("NFKC", sign)[::2]) for sign in "¼½¾⅓⅔⅕⅙⅛⅜⅝⅞"}  # ½ to 1/2
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_unify_spelling = rewriter(
    # Thousands separators, as in `1{,}000` and `1,\!000`, become a comma.
    (r"(?<=\d)(?:\{,\}|, ?\\! ?|,?\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
    # Fractions and roots get one command and full braces: `\dfrac12` becomes `\frac{1}{2}`, and `√2` becomes
    # `\sqrt{2}`.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\{[^{}]{1,40}\}|\w) ?(\w)", r"\\frac\1{\2}"),
    (r"\\frac ?(\w) ?(?=\{)", r"\\frac{\1}"),
    (r"\\sqrt ?(\w)", r"\\sqrt{\1}"),
    (r"√ ?(\d++(?:\.\d+)?|\w)", r"\\sqrt{\1}"),
    # Symbols: `^\circ` becomes `°`, `\%` becomes `%`, and `π` becomes `\pi`.
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (r"\\([$%])", r"\1"),
    ("π", r"\\pi "),
    ("\N{MULTIPLICATION SIGN}", r"\\times "),
)

# An unsigned decimal, such as `1,200.5`, `42` or `.5`.
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|\.\d++)"
CURRENCY = "[$€£¥₹₩]"
# A number with its sign and currency. The three forms are `1\frac{1}{2}`, `1 1/2`, and digits with an optional power,
# as in `1.5`, `1.5e3` or `1.5 \times 10^{3}`.
_NUMBER = rf"""
    (?P<sign>[-+])? (?:(?P<currency>{CURRENCY})\ ?(?P<late_sign>-)?)?
    (?: (?:(?P<whole>\d++)\ ?)? \\frac\{{\ ?(?P<above>-?{_DIGITS})\ ?\}}\ ?\{{\ ?(?P<below>-?{_DIGITS})\ ?\}}
      | (?:(?P<whole_before>\d++)\ (?=\d\d?/))? (?P<left>{_DIGITS})\ ?/\ ?(?P<right>-?{_DIGITS})
      | (?P<digits>{_DIGITS})
        (?: [eE](?P<exponent>[-+]?\d{{1,3}})(?!\d)
          | \ ?(?:\\times|\\cdot|[x*])\ *10\^\{{?(?P<power>[-+]?\d{{1,3}})(?!\d)\}}? )? )
"""
# A number and the sign after it, if any, such as `50%`, `30°` or `5 €`.
_QUANTITY = re.compile(rf"{_NUMBER} \ ?(?P<mark>[%°]|{CURRENCY})?", re.VERBOSE)
# A group in braces, nested at most once, such as `{\sqrt{2}}`.
_BRACED = r"\{(?:[^{}]|\{[^{}]{0,40}\}){0,80}\}"
# A superscript or a subscript, such as `^2` or `_{10}`.
_SCRIPT = rf"[\^_](?:{_BRACED}|\(-?\d+\)|-?\d++)"
# A number in running text, in the group `found`: `42`, `(1, 2)`, `3:45`, `x < 2`, `2\sqrt{3}` or `5k`. The first line
# consumes what only looks like part of a number, such as the digits of `x^2` or `H2O` and the minus of `a-1`.
_IN_TEXT = re.compile(
    rf"""
    (?<=[A-Za-z}}]){_SCRIPT} | (?<=[A-Za-z])\d++ | (?<=[A-Za-z\d)])[-+] | (?<=[A-Za-z\d.])\.  # not of a number
    | (?P<found>
        \(\ ?-?[\d.]++(?:,(?!\d{{3}}\b)\ ?-?[\d.]++)+\ ?\)  # a pair
      | \d++(?::\d++)+  # a time or a ratio
      | (?:(?<![\w<\\/])[A-Za-z]\ ?(?:[<>]=?|[≤≥≠]|\\[lgn]eq?\b)\ ?)?  # a bound
        (?: {_NUMBER} | -?\\frac{_BRACED}{_BRACED} | -?\\sqrt{_BRACED} )
        (?: \^(?:{_BRACED}|-?\d++) | \ ?\\pi\b | \ ?\\sqrt{_BRACED} | \ ?/\ ?\d++ | \ ?\\times\ 10\^\{{\+\d+\}} )*+
        (?: (?:[abknxyzKMB]|bn)(?![A-Za-z\d]) )?+ )  # a variable, or the k of 5k
    """,
    re.VERBOSE,
)


class Quantity(NamedTuple):
    """A number's exact value, and how it was written."""

    value: Fraction
    mark: str  # a currency, a percent or degree sign, or nothing
    is_decimal: bool  # false for a fraction, which could as well be a date or a season such as 2019/20


def plain_characters(text: str) -> str:
    """Replace full-width forms, dashes and fraction characters with ASCII."""
    return text.translate(_PLAIN_CHARACTERS)


def respell(text: str) -> str:
    """Rewrite what Unicode and LaTeX can spell in several ways to one form, such as `x²` to `x^{2}`."""
    text = plain_characters(text)
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    return _unify_spelling(text)


def parse_quantity(text: str) -> Quantity | None:
    """Parse a text that is exactly one number, such as `-$1,200.50` or `1 1/2`, and return None for any other.

    The text must have been through `respell`. A zero denominator also gives None.
    """
    if len(text) > _MAX_CHARACTERS:
        return None
    number = _QUANTITY.fullmatch(text)
    if not number:
        return None

    is_decimal = bool(number["digits"])
    if is_decimal:
        exponent = int(number["exponent"] or number["power"] or 0)
        value = _exact_value(number["digits"]) * Fraction(10) ** exponent
    else:
        # Each part has one group for the `\frac` form and one for the form with a slash.
        denominator = _exact_value(number["below"] or number["right"])
        if not denominator:
            return None
        whole_part = int(number["whole"] or number["whole_before"] or 0)
        numerator = _exact_value(number["above"] or number["left"])
        value = whole_part + numerator / denominator

    if "-" in (number["sign"], number["late_sign"]):
        value = -value
    mark = number["mark"] or number["currency"] or ""
    return Quantity(value, mark, is_decimal)


def find_numbers(text: str) -> list[re.Match[str]]:
    """Find the numbers in a text that has been through `respell`.

    Each match includes whatever changes the number's meaning, so `7/2` and `x < 2` are matched whole and not as 2.
    """
    return [match for match in _IN_TEXT.finditer(text) if match["found"]]


def _exact_value(digits: str) -> Fraction:
    """Convert a decimal such as `1,200.5` to an exact fraction."""
    return Fraction(Decimal(digits.replace(",", "")))
