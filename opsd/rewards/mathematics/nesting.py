"""Bracket nesting in a formula, for finding what stands outside all brackets."""

import itertools
import re

# An opening or a closing bracket of any kind, including `\begin` with `\end`, and `\langle` with `\rangle`.
_BRACKET = re.compile(r"(?P<opening>[(\[{]|\\begin\b|\\langle)|[)\]}]|\\end\b|\\rangle")


def mask_brackets(formula: str) -> str:
    """Replace each character inside a formula's outermost brackets with `#`, so `f(1, 2), 3` becomes `f(####), 3`.

    Positions stay the same, so a match in the result gives a position in the formula.
    """
    pieces = []
    depth = 0
    position = 0  # the formula up to here is in `pieces`
    for bracket in _BRACKET.finditer(formula):
        if bracket["opening"]:
            if not depth:
                pieces.append(formula[position : bracket.end()])
                position = bracket.end()
            depth += 1
        elif depth:
            depth -= 1
            if not depth:
                pieces.append("#" * (bracket.start() - position))
                position = bracket.start()
    return "".join(pieces) + formula[position:]


def deepest_nesting(formula: str) -> int:
    """Return the greatest number of brackets that are open at once in a formula."""
    depth_changes = (1 if bracket["opening"] else -1 for bracket in _BRACKET.finditer(formula))
    return max(itertools.accumulate(depth_changes, initial=0))


def split_outside_brackets(formula: str, separator: re.Pattern[str]) -> list[str]:
    """Split a formula at each separator that stands outside all brackets, and strip the pieces.

    If the pattern has a group, the separators are kept between the pieces, as in `re.split`.
    """
    pieces = []
    start = 0
    for match in separator.finditer(mask_brackets(formula)):
        pieces.append(formula[start : match.start()].strip())
        if separator.groups:
            pieces.append(match[0])
        start = match.end()
    return [*pieces, formula[start:].strip()]
