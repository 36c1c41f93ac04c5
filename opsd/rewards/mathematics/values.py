"""Numerical comparison of two SymPy expressions, by evaluating both at fixed pseudo-random points.

This replaces math-verify's `simplify`, whose time has no bound, and its tolerance, which is absolute.
"""

from collections import Counter
from collections.abc import Iterator
from decimal import MAX_PREC, Context, Decimal
from fractions import Fraction

import sympy

from opsd.rewards.mathematics.evaluation import KINDS_OF_POINT, Point, Value, inexact
from opsd.rewards.mathematics.parsing import ROUNDED_PLACES

_DIGITS = 120  # to which irrational values must agree; rational ones must be equal
# Different expressions with these functions can agree at most points, so each kind of point is tried this often.
_ROUNDS = {sympy.Abs: 4, sympy.Max: 8, sympy.Min: 8, sympy.floor: 60, sympy.ceiling: 60, sympy.Mod: 60}


def same_value(gold: sympy.Expr, reply: sympy.Expr) -> bool:
    """Return whether two expressions are equal: they agree at some test point, and differ at none.

    Points at which either is undefined are skipped. A long decimal equals any constant that rounds to it.
    """
    has_long_decimal = gold.is_Float or reply.is_Float
    if has_long_decimal and not (gold.free_symbols or reply.free_symbols):
        return _rounds_to(gold, reply) or _rounds_to(reply, gold)

    is_complex = any(symbol.name == "i" for symbol in gold.free_symbols | reply.free_symbols)
    gold, reply = _without_common_terms(gold, reply)
    agree_somewhere = False
    for point, gold_value, reply_value in _values_at_points(gold, reply):
        if _is_equal(gold_value, reply_value):
            agree_somewhere = True
            continue
        # Outside the domain of both, as for a root of a negative number, they may take different branches.
        is_outside_domain = gold_value.imag and reply_value.imag and not is_complex
        if not (is_outside_domain or point.has_huge_value):
            return False
    return agree_somewhere


def constant_ratio(gold: sympy.Expr, reply: sympy.Expr) -> Value | None:
    """Return `gold / reply` if it is the same at all test points where neither is 0, and otherwise None."""
    ratios = []
    for _, gold_value, reply_value in _values_at_points(gold, reply):
        if isinstance(gold_value, Fraction) != isinstance(reply_value, Fraction):
            gold_value = inexact(gold_value)
            reply_value = inexact(reply_value)
        if gold_value and reply_value:
            ratios.append(gold_value / reply_value)
    is_constant = len(ratios) > 1 and all(_is_equal(ratios[0], ratio) for ratio in ratios)
    return ratios[0] if is_constant else None


def are_far_apart(exact: sympy.Expr, rounded: sympy.Expr) -> bool:
    """Return whether two constants differ by over 5%, and by more than rounding to `rounded` can explain."""
    point = Point(0)
    exact_value = point.value_of(exact)
    rounded_value = point.value_of(rounded)
    if exact_value is None or rounded_value is None or point.has_unknowns:
        return False
    error = abs(inexact(exact_value) - inexact(rounded_value))
    last_place = 1 / rounded.q if rounded.is_Rational else 0
    return bool(error > max(abs(inexact(rounded_value)) / 20, last_place / 2))


def _without_common_terms(gold: sympy.Expr, reply: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """Remove the terms that two sums share, so that a huge one cannot hide a difference, as in `e^{1000} + 1`."""
    gold_terms = Counter(sympy.Add.make_args(gold))
    reply_terms = Counter(sympy.Add.make_args(reply))
    if gold.has(sympy.zoo, sympy.nan):
        return gold, reply
    gold_rest = sympy.Add(*(gold_terms - reply_terms).elements(), evaluate=False)
    reply_rest = sympy.Add(*(reply_terms - gold_terms).elements(), evaluate=False)
    return gold_rest, reply_rest


def _values_at_points(gold: sympy.Expr, reply: sympy.Expr) -> Iterator[tuple[Point, Value, Value]]:
    """Yield each test point at which both expressions are defined, with their two values there.

    Expressions without unknowns are evaluated only once.
    """
    rounds = [count for function, count in _ROUNDS.items() if gold.has(function) or reply.has(function)]
    for seed in range(KINDS_OF_POINT * max(rounds, default=1)):
        point = Point(seed)
        gold_value = point.value_of(gold)
        reply_value = point.value_of(reply)
        if gold_value is not None and reply_value is not None:
            yield point, gold_value, reply_value
        if not point.has_unknowns:
            return


def _is_equal(first: Value, second: Value) -> bool:
    """Return whether two evaluated values are equal: exactly if both are rational, and else to `_DIGITS` digits."""
    if isinstance(first, Fraction) and isinstance(second, Fraction):
        return first == second
    first = inexact(first)
    second = inexact(second)
    return bool(first == second or abs(first - second) * 10**_DIGITS < min(abs(first), abs(second)))


def _rounds_to(exact: sympy.Expr, decimal: sympy.Expr) -> bool:
    """Return whether `decimal` is a long decimal that gives the constant `exact` to its last place.

    The error must also be within a thousandth of the decimal's size, so that a tiny value does not match 0.000000.
    """
    point = Point(0)
    value = point.value_of(exact)
    if not decimal.is_Float or value is None or point.has_unknowns:
        return False

    written_value = Decimal(str(decimal)).normalize(Context(prec=MAX_PREC))
    places = max(ROUNDED_PLACES, -int(written_value.as_tuple().exponent))
    # A longer decimal may be truncated rather than rounded, so it may be off by almost a whole last place.
    last_place_error = Fraction("0.5001" if places == ROUNDED_PLACES else "0.9999")
    tolerance = last_place_error / 10**places
    size = abs(Fraction(written_value))
    if places > 12 and not exact.is_Float:  # a float that a program printed ends in noise
        tolerance = max(tolerance, size / 10**15)

    error = abs(inexact(value) - inexact(Fraction(written_value)))
    return bool(error <= inexact(min(tolerance, size / 1000)))
