"""Comparison of two LaTeX formulas.

math-verify takes their tuples, intervals and sets apart. Importing this module patches it to call `_same_object` for
each pair of objects that it then compares.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
from math_verify import grader, verify
from sympy.core.relational import Relational

from opsd.rewards.mathematics.nesting import split_outside_brackets
from opsd.rewards.mathematics.parsing import parse_formula
from opsd.rewards.mathematics.values import constant_ratio, same_value

Item = TypeVar("Item")

# The start of a number in scientific notation, such as the `1.5e` of `1.5e-3`.
_E_NOTATION = re.compile(r"(?<![\w.])(\d++\.?\d*+)e(?=[-+]?\d{1,3}(?![\w.]))")
# A number such as `2e-1`, which could also mean twice Euler's number, minus 1.
_MAYBE_EULER = re.compile(r"(?<![\w.])\de[-+]\d(?!\d)")
_CLOCK_TIME = re.compile(r"(?:[01]?\d|2[0-4]) ?: ?[0-5]\d")
_COLON = re.compile(":")

_library_equal = grader.sympy_expr_eq


def same_formula(gold: str, reply: str) -> bool:
    """Return whether two LaTeX formulas are equal. One that cannot be parsed equals only its own spelling."""
    if compact(gold) == compact(reply):
        return True

    # The parser treats a colon as division, which is right only for a ratio of two terms.
    gold_terms = split_outside_brackets(gold, _COLON)
    reply_terms = split_outside_brackets(reply, _COLON)
    are_times = _CLOCK_TIME.fullmatch(gold) and _CLOCK_TIME.fullmatch(reply)
    if are_times or max(len(gold_terms), len(reply_terms)) > 2:
        return match_in_order(gold_terms, reply_terms, same_formula)

    # The parser takes the `e` of `2e-1` for Euler's number. That is accepted only if it makes the formula equal to one
    # that has no such ambiguity. Otherwise a capital `E` forces scientific notation.
    is_one_ambiguous = bool(_MAYBE_EULER.search(gold)) != bool(_MAYBE_EULER.search(reply))
    if is_one_ambiguous and _verify(gold, reply):
        return True
    return _verify(_E_NOTATION.sub(r"\1E", gold), _E_NOTATION.sub(r"\1E", reply))


def compact(formula: str) -> str:
    """Normalise a LaTeX formula for comparison as text, by removing insignificant spaces and braces."""
    formula = re.sub(r"\\([lgn]e)(?:q|qslant)?(?![a-z])", r"\\\1q ", formula)  # `\le` and `\leqslant` become `\leq`
    formula = re.sub(r"\\mid(?![a-z])", "|", formula)
    formula = re.sub(r"(?<![\d\s])\s+|\s+(?![\d\s])", "", formula.strip())  # all spaces but those between digits
    return re.sub(r"([\^_])\{(\w)\}(?!\d)", r"\1\2", formula)  # `x^{2}` becomes `x^2`


def match_in_order(gold: Sequence[Item], reply: Sequence[Item], are_equal: Callable[[Item, Item], bool]) -> bool:
    """Return whether two sequences have the same length, and `are_equal` holds for the items at each position."""
    return len(gold) == len(reply) and all(map(are_equal, gold, reply))


def match_in_any_order(gold: Sequence[Item], reply: Sequence[Item], are_equal: Callable[[Item, Item], bool]) -> bool:
    """Return whether the items of two sequences can be paired off as equal, so `1, 1, 2` is not `1, 2, 2`."""
    if len(gold) != len(reply):
        return False
    unpaired = list(reply)
    for gold_item in gold:
        for index, reply_item in enumerate(unpaired):
            if are_equal(gold_item, reply_item):
                del unpaired[index]
                break
        else:
            return False
    return True


def _verify(gold: str, reply: str) -> bool:
    """Parse two LaTeX formulas and compare them with math-verify. Return False if either cannot be parsed."""
    gold_form = parse_formula(gold)
    reply_form = parse_formula(reply)
    if gold_form is None or reply_form is None:
        return False
    return bool(verify(gold_form, reply_form, timeout_seconds=None))


def _same_object(gold: Any, reply: Any, *settings: Any) -> bool:
    """Return whether two SymPy objects are equal, as a replacement for math-verify's `sympy_expr_eq`.

    It handles the kinds that the library would round, sort, simplify or solve: matrices, expressions, relations and
    sets. Other kinds go to the library's own function, with `settings`.
    """

    def are_equal(first: Any, second: Any) -> bool:
        """Compare two pieces of the objects under the same settings."""
        return _same_object(first, second, *settings)

    def are_both(kind: Any) -> bool:
        """Return whether the gold object and the reply's are both instances of a SymPy class."""
        return isinstance(gold, kind) and isinstance(reply, kind)

    if gold.is_Matrix and reply.is_Matrix:
        gold_matrix = sympy.Matrix(gold.doit(deep=False))
        reply_matrix = sympy.Matrix(reply.doit(deep=False))
        if gold_matrix.shape != reply_matrix.shape:
            return False
        return match_in_order(gold_matrix.flat(), reply_matrix.flat(), are_equal)
    if gold.is_Matrix or reply.is_Matrix:
        return False
    if are_both(sympy.Expr):
        return same_value(gold, reply)
    if are_both(Relational):
        return _same_relation(gold, reply, are_equal)
    if are_both(sympy.FiniteSet) or are_both(sympy.And):
        return match_in_any_order(gold.args, reply.args, are_equal)
    if are_both(sympy.Set) and not are_both(sympy.Interval):
        return _same_set(gold, reply, are_equal) or _same_set(gold.doit(), reply.doit(), are_equal)
    if isinstance(gold, sympy.FiniteSet | sympy.Expr) != isinstance(reply, sympy.FiniteSet | sympy.Expr):
        return False  # a set is no pair, and an equation is not its right side
    return bool(_library_equal(gold, reply, *settings))


def _same_set(gold: sympy.Set, reply: sympy.Set, are_equal: Callable[[Any, Any], bool]) -> bool:
    """Return whether two sets, such as unions of intervals, are equal piece by piece.

    math-verify would subtract each from the other, which takes seconds for a long union.
    """
    if isinstance(gold, sympy.Interval) and isinstance(reply, sympy.Interval):
        return are_equal(gold, reply)
    pair_off = match_in_order if isinstance(gold, sympy.Complement) else match_in_any_order
    return gold.func == reply.func and pair_off(gold.args, reply.args, are_equal)


def _same_relation(gold: Relational, reply: Relational, are_equal: Callable[[Any, Any], bool]) -> bool:
    """Return whether two equations or inequalities are the same, up to moved terms and a constant factor."""
    for oriented_reply in (reply, reply.reversed):
        if gold.rel_op == oriented_reply.rel_op and match_in_order(gold.args, oriented_reply.args, are_equal):
            return True

    if not (gold.free_symbols and all(isinstance(side, sympy.Expr) for side in gold.args + reply.args)):
        return False
    if gold.rel_op in ("==", "!="):
        gold_numerator, _ = _difference(gold).as_numer_denom()
        reply_numerator, _ = _difference(reply).as_numer_denom()
        return gold.rel_op == reply.rel_op and constant_ratio(gold_numerator, reply_numerator) is not None

    ratio = constant_ratio(_difference(gold), _difference(reply))
    if ratio is None or ratio.imag:
        return False
    oriented_reply = reply if ratio > 0 else reply.reversed  # a negative factor flips an inequality
    return bool(gold.rel_op == oriented_reply.rel_op)


def _difference(relation: Relational) -> sympy.Expr:
    """Return a relation's left side minus its right side, without letting SymPy simplify it."""
    return sympy.Add(relation.lhs, sympy.Mul(-1, relation.rhs, evaluate=False), evaluate=False)


# math-verify has no setting for how values are compared, but it calls this function for each pair of them.
grader.sympy_expr_eq = _same_object
