"""Labels, which are the words that accompany a value, such as its unit, and the comparison of two labels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

# Each line holds the spellings of one unit, in the singular.
_MEASURES = """
    mm millimeter millimetre
    cm centimeter centimetre 厘米
    dm decimeter decimetre
    m meter metre 米
    km kilometer kilometre 千米 公里
    inch in
    ft foot feet
    yd yard
    mi mile
    acre
    hectare
    mg milligram
    g gm gram 克
    kg kilogram kilo 千克
    oz ounce
    lb pound
    ton tonne
    ml milliliter millilitre
    l liter litre
    gal gallon
    ms millisecond
    s sec second 秒
    min minute 分钟
    h hr hour 小时
    day
    wk week
    month
    yr year
    degree deg 度
    rad radian
    percent pct percentage
    n newton
    j joule
    w watt
    v volt
    a amp ampere
    k kelvin
    hz hertz
    ohm ω
    kiloohm kω
    mol mole
    pa pascal
    kpa
    atm
    kj kilojoule
    kw kilowatt
    cal calorie
    ev
    micrometer micrometre micron μm
    nm nanometer nanometre
    am
    pm
"""
# Other words with several spellings. Unlike a measure, one of these may be left out: `$8 per hour` is `8 dollars`.
_SYNONYMS = """
    dollar $ usd
    euro €
    cent ¢
    celsius c
    fahrenheit f
    ^2 square sq
    ^3 cubic cu
"""
_COMPOUNDS = {"mph": ["mi", "per", "h"], "kph": ["km", "per", "h"], "kmph": ["km", "per", "h"]}
# Words that do not affect a value, and are ignored.
_FILLERS = """
    the an of on at to by is are be it each total exactly about approximately approx around roughly only unit answer
    st nd rd th o'clock within all altogether remaining
"""
# Words that change a value: `at least 5`, `5 dozen` and `March 5` are not 5.
_QUALIFIERS = """
    not or minus except least most than over under above below squared cubed factorial root twice half halves thirds
    fourths fifths tenth hundredth thousandth dozen hundred thousand million billion trillion bc bce
    january february march april may june july august september october november december
"""


def _by_spelling(table: str) -> dict[str, str]:
    """Map each spelling in a table to the first one on its line, which is the canonical spelling."""
    rows = [line.split() for line in table.strip().splitlines()]
    return {spelling: row[0] for row in rows for spelling in row}


_MEASURE_NAMES = _by_spelling(_MEASURES)
_CANONICAL_NAMES = _MEASURE_NAMES | _by_spelling(_SYNONYMS)
_FILLER_WORDS = frozenset(_FILLERS.split())
_QUALIFIER_WORDS = frozenset(_QUALIFIERS.split())
_TIMES_OF_DAY = frozenset({"am", "pm"})


@dataclass(frozen=True)
class Label:
    """The words that accompany a value, in canonical spelling."""

    unit: tuple[str, ...]  # in one spelling and order, such as ("m", "per", "s", "^2")
    words: frozenset[str]  # all of the words, including the unit's

    @classmethod
    def from_words(cls, words: Iterable[str]) -> Self:
        """Build the label of a value from its words, so that `mph` and `miles per hour` give the same one."""
        names = []
        for word in words:
            parts = _COMPOUNDS.get(word.casefold(), [word])
            names += [canonical_name(part) for part in parts]

        # Put each power after its unit, and write a negative one with "per".
        phrase = " ".join(name for name in names if name not in _FILLER_WORDS)
        phrase = re.sub(r"(?<=\S) cubed\b", " ^3", phrase)
        phrase = re.sub(r"(?<=\S) squared\b", " ^2", phrase)
        phrase = re.sub(r"(^|per )(\^\d) (\S+)", r"\1\3 \2", phrase)  # "square feet": `^2 ft` becomes `ft ^2`
        phrase = re.sub(r"(\S+) \^-(\d)", r"per \1 ^\2", phrase)  # `s ^-2` becomes `per s ^2`
        names = phrase.replace(" ^1", "").split()

        unit = [name for name in names if name in _MEASURE_NAMES or name == "per" or name.startswith("^")]
        has_measure = bool(unit) and unit[0] in _MEASURE_NAMES
        return cls(tuple(unit) if has_measure else (), frozenset(names))

    def accepts(self, reply: "Label") -> bool:
        """Return whether a reply's label is compatible with this gold label.

        Either may leave out words of the other, but they may not contradict each other. Qualifiers such as "least" must
        be in both, and a reply must repeat the gold answer's "am" or "pm".
        """
        if self.unit and reply.unit and self.unit != reply.unit:
            return False
        unshared_qualifiers = (self.words ^ reply.words) & _QUALIFIER_WORDS
        omitted_times_of_day = (self.words - reply.words) & _TIMES_OF_DAY
        if unshared_qualifiers or omitted_times_of_day:
            return False
        return self.words <= reply.words or reply.words <= self.words


def is_unit(word: str) -> bool:
    """Return whether a word is a known unit, or a part of one such as `square`."""
    return canonical_name(word) in _CANONICAL_NAMES or word.casefold() in _COMPOUNDS or word.startswith("^")


def is_qualifier(word: str) -> bool:
    """Return whether a word changes the value that it accompanies, as "least", "dozen" and "March" do."""
    return canonical_name(word) in _QUALIFIER_WORDS


def canonical_name(word: str) -> str:
    """Return a word's canonical spelling: lower case, singular, and for a known unit its standard name."""
    word = word.casefold()
    if len(word) > 2 and word not in _CANONICAL_NAMES and word not in _QUALIFIER_WORDS:
        word = re.sub(r"(?:(?<=[sxo])|(?<=[cs]h))es$|(?<!s)s$", "", word)  # the plural of `boxes` or `apples`
        word = re.sub(r"ie$", "y", word)  # what that leaves of `pennies`
    return _CANONICAL_NAMES.get(word, word)
