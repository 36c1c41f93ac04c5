"""Evaluation of an expression at a fixed point: exactly while it is rational, and otherwise to 180 digits.

Each node costs one bounded operation, so the work follows from the formula's length. SymPy's own evaluation simplifies
and retries, and can take minutes over a short formula.
"""

import math
import random
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import mpmath
import sympy

Value = Any  # a `Fraction`, or a real or complex number of mpmath's

_MATH = mpmath.mp.clone()  # a private context, since SymPy changes the precision of the shared one
_MATH.dps = 180
_NOISE = _MATH.mpf(10) ** -150  # relative; what is left below this when terms cancel is 0
_MAX_BITS = 100_000  # a larger power is not evaluated
_LARGEST_ARGUMENT = 10_000  # of a factorial, an exponential or a trigonometric function

# For each kind of point: the least and the greatest value of a variable, and its denominator. Negative values
# distinguish `|x|` from `x`, and integers of several sizes distinguish one floor from another.
_RANGES = [(1, 5, 101), (0, 1, 103), (-5, 0, 107), (-9, 9, 109), (-1, 1, 113), (5, 60, 127), (-60, 60, 131)]
_RANGES += [(2, 12, 1), (12, 40, 1), (200, 2000, 1), (10**5, 10**7, 1)]
KINDS_OF_POINT = len(_RANGES)

_CONSTANTS = {
    sympy.pi: +_MATH.pi,
    sympy.E: +_MATH.e,
    sympy.EulerGamma: +_MATH.euler,
    sympy.I: _MATH.j,
    sympy.oo: _MATH.inf,
    -sympy.oo: -_MATH.inf,
    sympy.zoo: _MATH.nan,
    sympy.nan: _MATH.nan,
}
_EXACT_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Abs: abs,
    sympy.Mod: lambda dividend, divisor: dividend % divisor,
    sympy.Max: max,
    sympy.Min: min,
    sympy.UnevaluatedExpr: lambda value: value,
}


class Point:
    """An assignment of pseudo-random values to unknowns, at which expressions are evaluated.

    An unknown is a variable, or anything that is not evaluated: `f(2)`, a sum, an integral, or a value that is too
    large. It has the same value wherever it occurs, and the same seed gives the same values in every process.

    Attributes:
        has_huge_value: Whether some value was too large to evaluate, and was treated as an unknown.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._range = _RANGES[seed % KINDS_OF_POINT]
        self._values: dict[Any, Fraction] = {}
        self.has_huge_value = False

    @property
    def has_unknowns(self) -> bool:
        """Whether any expression evaluated so far contained an unknown."""
        return bool(self._values)

    def value_of(self, expression: sympy.Basic) -> Value | None:
        """Return an expression's value at this point, or None if it is not defined here."""
        try:
            value = self._evaluate(expression)
        except (ArithmeticError, TypeError, ValueError):  # a division by 0, a maximum of complex numbers, a pole
            return None
        return None if _MATH.isnan(inexact(value)) else value

    def _evaluate(self, node: sympy.Basic) -> Value:
        """Evaluate an expression tree recursively, treating whatever cannot be computed as an unknown."""
        if node.is_Rational:
            return Fraction(node.p, node.q)
        if node.is_Float:
            return Fraction(str(node))
        if node in _CONSTANTS:
            return _CONSTANTS[node]
        if not node.args:
            return _MATH.j if str(node) == "i" else self._value_of_unknown(node)

        arguments = [self._evaluate(argument) for argument in node.args]
        if _is_huge(node.func, arguments):
            self.has_huge_value = True
        else:
            value = _apply(node.func, arguments)
            if value is not None:
                return value
        return self._value_of_unknown((node.func, *arguments))

    def _value_of_unknown(self, unknown: Any) -> Fraction:
        """Return an unknown's value. On first use, draw one that is not 0 and that no other unknown has."""
        minimum, maximum, denominator = self._range
        while unknown not in self._values:
            upper_bound = maximum + len(self._values)  # the range grows, so that a free value always exists
            numerator = self._random.randint(minimum * denominator, upper_bound * denominator)
            value = Fraction(numerator, denominator)
            if value and value not in self._values.values():
                self._values[unknown] = value
        return self._values[unknown]


def inexact(value: Value) -> Value:
    """Convert a `Fraction` to a high-precision mpmath number, and return any other value unchanged."""
    return _MATH.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value


def _apply(function: Any, arguments: list[Value]) -> Value | None:
    """Apply a SymPy function to evaluated arguments, exactly if possible. Return None if it is not supported."""
    if all(isinstance(argument, Fraction) for argument in arguments):
        exact_value = _apply_exactly(function, arguments)
        if exact_value is not None:
            return exact_value

    numbers = [inexact(argument) for argument in arguments]
    if function is sympy.Pow:
        return _without_noise(_power(*arguments), scale=0)
    if function in _EXACT_FUNCTIONS:
        scale = max(abs(number) for number in numbers) if function is sympy.Add else 0
        return _without_noise(_EXACT_FUNCTIONS[function](*numbers), scale)

    # Any other of SymPy's own functions is evaluated by the mpmath function of the same name.
    mpmath_name = function.__name__.replace("ceiling", "ceil")
    is_sympy_function = getattr(sympy.functions, function.__name__, None) is function
    if not is_sympy_function or not hasattr(_MATH, mpmath_name):
        return None
    scale = abs(numbers[0]) if mpmath_name in ("sin", "cos", "tan", "cot") else 0
    return _without_noise(getattr(_MATH, mpmath_name)(*numbers), scale)


def _apply_exactly(function: Any, arguments: list[Fraction]) -> Fraction | None:
    """Apply a SymPy function to rational arguments in exact arithmetic, or return None if that is not possible."""
    operand = arguments[0]
    if function in _EXACT_FUNCTIONS:
        return Fraction(_EXACT_FUNCTIONS[function](*arguments))
    if function is sympy.Pow and arguments[1].denominator == 1:
        return operand ** arguments[1].numerator
    if function is sympy.factorial and operand.denominator == 1:
        return Fraction(math.factorial(operand.numerator))
    if function in (sympy.floor, sympy.ceiling):
        return Fraction(math.floor(operand) if function is sympy.floor else math.ceil(operand))
    return None


def _power(base: Value, exponent: Value) -> Value:
    r"""Return `base ** exponent`, taking the real odd root of a negative number, so that `\sqrt[3]{-8}` is -2."""
    is_odd_root = isinstance(exponent, Fraction) and exponent.denominator in (3, 5, 7, 9)
    if is_odd_root and not base.imag and base < 0:
        sign = -1 if exponent.numerator % 2 else 1
        return sign * inexact(-base) ** inexact(exponent)
    return inexact(base) ** inexact(exponent)


def _without_noise(value: Value, scale: Value) -> Value:
    r"""Remove rounding errors from a result, so that `\sin \pi` is 0, `i^2` is real, and `\log_2 8` is exactly 3.

    `scale` is the size of the operands, for operations whose error can be large beside their result.
    """
    if not _MATH.isfinite(value):
        return value
    noise = max(abs(value), scale) * _NOISE
    if abs(value.imag) > noise:
        return value
    nearest = _MATH.nint(value.real)
    # A very large value lies within its noise of some integer, whatever it is.
    is_integer = noise < _NOISE**0.5 and abs(value.real - nearest) <= noise
    return Fraction(int(nearest)) if is_integer else value.real


def _is_huge(function: Any, arguments: list[Value]) -> bool:
    """Return whether applying a function to these arguments would give a value too costly to compute."""
    if function is sympy.Pow:
        base, exponent = arguments
        return base not in (-1, 0, 1) and abs(exponent) * _bits_of(base) > _MAX_BITS
    is_cheap = function in _EXACT_FUNCTIONS or function in (sympy.log, sympy.floor, sympy.ceiling)
    return not is_cheap and any(_LARGEST_ARGUMENT < abs(inexact(argument)) < _MATH.inf for argument in arguments)


def _bits_of(value: Value) -> int:
    """Return roughly how many bits each unit of the exponent adds to a power of this value."""
    if isinstance(value, Fraction):
        return max(value.numerator.bit_length(), value.denominator.bit_length())
    return 1 + abs(_MATH.mag(value))
