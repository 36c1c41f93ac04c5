"""Extraction of the last formula or number from prose, together with its unit and qualifiers.

The input is marked text, in which each word stands between `⟦` and `⟧`. See `words.py`.
"""

import itertools
import re

from opsd.rewards.labels import canonical_name, is_qualifier, is_unit
from opsd.rewards.numerals import CURRENCY, find_numbers, parse_quantity
from opsd.rewards.words import WORD, without_words

_CUT = "\0"  # stands where the text is to be split
# In a sentence, these qualifiers only repeat the question, as in "She needs at least 7 buses" or "He bakes 5 dozen".
_QUESTION_QUALIFIERS = ("least", "most", "dozen")
_JOINERS = ("and", "or", "by", "per", "remainder", "minus", "或", "和")
# A clause such as `After 3 hours, `. Its comma ends the clause, and does not separate the items of a list.
_OPENING_CLAUSE = re.compile(r"(?i)⟦(?:since|if|after|when|because|for|with|given|as|in|at)⟧(?:⟦[^⟧]*⟧|[^,⟦])*+, ")
# What may end a formula: a word, including `a` and `I`, the end of a sentence or a line, or `\implies`.
_BREAK = re.compile(
    r"""⟦[^⟧]*+⟧ | (?<!\S)(?:[aI](?=\ ⟦)|a(?=\ \$?\d))  # a word
      | [.?:](?=\s|$) | (?<=⟧)! | \n | \\(?:Rightarrow|implies)""",
    re.VERBOSE,
)
# Evidence of a formula: a digit, a LaTeX command, or short variables around an operator, as in `a + b`.
_FORMULA = re.compile(r"\d|\\[a-z]|(?<![A-Za-z])[A-Za-z]{1,2} ?[-+=<>^/] ?[A-Za-z]{1,2}(?![A-Za-z])")
# A last statement whose value is one letter, such as `⟦is⟧ (B).`
_CLOSING_LETTER = re.compile(r"⟦is⟧ *+\(?([A-Za-z])\)?[ .]*+$")
# Leftovers of the sentence before and after a formula, such as `⟦hours⟧, ` and `, ⟦and⟧`.
_LOOSE_START = re.compile(r"^(?:(?:⟦[^⟧]*+⟧ *+)*+[,;]|\s|⟦(?:and|or|by|per)⟧)+")
_LOOSE_END = re.compile(r"(?:[\s,;]|⟦(?:and|or|by|per|over|under|above|than|not|may)⟧){1,20}+$")
# The arithmetic before a result, such as `60g * 4/5 = ` in `60g * 4/5 = 48`. Its units or names would make it look like
# an equation.
_WORKING = re.compile(r"^.*(?:\* ?\$?\d|\d ?⟦|\d ?[ck][mg]\b)[^=]*+= *+(?=[^=]*+$)")
# The words right after a number, such as ` ⟦square⟧ ⟦feet⟧`.
_WORDS_AHEAD = re.compile(r"°?(?: *⟦[^⟧]*+⟧)*+")
_BETWEEN_MEASURES = re.compile(r" *(?:⟦(?:and|by)⟧|x|\\times)? *")


def last_formula(marked: str) -> str | None:
    """Return the last formula in marked prose, with its units and qualifiers, or None if there is none.

    `2 or 3`, `3 hours 10 minutes` and `not 5` each count as one formula.
    """
    closing_letter = _CLOSING_LETTER.search(marked)
    if closing_letter:
        return closing_letter[1]

    text = re.sub(r"⟦or⟧(?: *⟦[^⟧]*⟧)++", "⟦or⟧", marked)  # `2 or maybe 3` becomes `2 or 3`
    text = _OPENING_CLAUSE.sub(lambda clause: f"{clause[0]}⟦then⟧", text)  # the added word forces a cut there
    pieces = _BREAK.sub(_keep_or_cut, text).split(_CUT)
    formulas = [piece for piece in pieces if _FORMULA.search(without_words(piece))]
    if not formulas:
        return None

    formula = _LOOSE_START.sub("", formulas[-1])
    formula = _LOOSE_END.sub("", formula)
    is_list = re.search(", |⟦and⟧|⟦or⟧", formula)
    return formula if is_list else _WORKING.sub("", formula)


def last_number(marked: str) -> str | None:
    r"""Return the last number in a marked text, with its unit in `\text{}`, or None if there is no number.

    Earlier numbers are included if they are part of the same amount, as in `3 hours 10 minutes`, or are rival guesses,
    as in `3 or 4`.
    """
    words_blanked = WORD.sub(lambda word: "·" * len(word[0]), marked)  # positions stay the same
    numbers = find_numbers(words_blanked)
    if not numbers:
        return None
    result = _with_unit(marked, numbers[-1])
    for later, earlier in itertools.pairwise(reversed(numbers)):
        between = marked[earlier.end() : later.start()]
        if between.strip() == "⟦or⟧" and _is_other_guess(marked, earlier, later):
            result = f"{earlier[0]} or {result}"
        elif _unit_after(marked, later) and _continues_measure(marked, earlier, between):
            result = f"{_with_unit(marked, earlier)} {result}"
        else:
            break
    return result


def _keep_or_cut(boundary: re.Match[str]) -> str:
    """Return a matched word unchanged if it can be part of a formula, as a unit or "or" can, and else `_CUT`."""
    marked_word = WORD.fullmatch(boundary[0])
    if not marked_word:
        return _CUT
    word = marked_word[1]
    if word in _QUESTION_QUALIFIERS:
        return _CUT
    is_part_of_formula = word in _JOINERS or is_unit(word) or is_qualifier(word)
    return boundary[0] if is_part_of_formula else _CUT


def _with_unit(marked: str, number: re.Match[str]) -> str:
    r"""Write a number of a marked text without its currency and with the unit that follows it, as `5\text{ m/s}`."""
    digits = re.sub(f"{CURRENCY} ?", "", number[0])
    unit_names = [canonical_name(word) for word in _unit_after(marked, number)]
    unit = " ".join(unit_names).replace(" per ", "/")
    unit = re.sub(r"^(\^\d) (\w+)", r"\2\1", unit)  # "square feet" is `^2 ft` here, and becomes `ft^2`
    return rf"{digits}\text{{ {unit}}}" if unit else digits


def _unit_after(marked: str, number: re.Match[str]) -> list[str]:
    """Return the words of the known unit that follows a number in a marked text, or an empty list.

    Other words are ignored, since in a sentence they need not describe the number.
    """
    words_ahead = _WORDS_AHEAD.match(marked, number.end())
    words = WORD.findall(words_ahead[0]) if words_ahead else []
    unit = list(itertools.takewhile(lambda word: is_unit(word) or word in ("per", "squared"), words))
    if unit and unit[-1] == "per":  # as in `5 dollars per ticket`
        unit.pop()
    return unit


def _continues_measure(marked: str, earlier: re.Match[str], between: str) -> bool:
    """Return whether only a unit separates two numbers, as in `3 hours and 10 minutes` or `4 ft x 12 ft`.

    `between` is the marked text from the number `earlier` to the next one. A lone "in" counts as the preposition.
    """
    unit = _unit_after(marked, earlier)
    remainder = WORD.sub("", between, count=len(unit))
    return bool(unit) and unit != ["in"] and bool(_BETWEEN_MEASURES.fullmatch(remainder))


def _is_other_guess(marked: str, earlier: re.Match[str], later: re.Match[str]) -> bool:
    """Return whether two numbers joined by "or" are different guesses, as in `3 or 4`.

    `1/2 or 0.5` and `0.5 or 50%` give one value in two forms, so they are not.
    """
    earlier_quantity = parse_quantity(earlier[0])
    later_quantity = parse_quantity(later[0])
    is_percentage = marked.startswith("%", later.end())
    if not earlier_quantity or not later_quantity or is_percentage:
        return False
    return earlier_quantity.value != later_quantity.value
