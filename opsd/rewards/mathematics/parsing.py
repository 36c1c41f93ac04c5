"""Parsing of LaTeX with math-verify's parser, corrected where it would drop or guess part of a formula."""

import functools
import re
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex

from opsd.rewards.mathematics.nesting import deepest_nesting
from opsd.rewards.rewriting import rewriter

ROUNDED_PLACES = 6  # a decimal with this many places or more may be a rounded value, as in math-verify
# The parser's time grows steeply with each of these, so a formula beyond them is compared as text.
_MAX_CHARACTERS = 1000
_MAX_NESTING = 12
_MAX_VERTICAL_BARS = 20

# The library's removal of units is off. It would drop the last `h` of `2 \pi r h`, and all that follows a `\text`.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_prepare_for_parser = rewriter(
    (r"(\.\d{6,})(?:\\[lc]?dots|\.\.\.|…)", r"\1"),  # these dots only say that the decimal is cut off
    # What the parser would drop. The prime of `f'` becomes a subscript, `f_{p}`, dots become a symbol, and the power of
    # `x^T` is bracketed so that it is not taken for a transpose.
    (r"\\prime ?", "'"),
    (r"\^\{('+)\}|\^?('+)", r"_{\1\2}"),
    ("'", "p"),
    (r"\\[lc]?dots[bc]?|\.\.\.|…", r"\\square "),
    (r"\^T|\^\{T\}", "^{(T)}"),
    # What it would misread: `dx` as a differential, `tr` as a trace, and the mixed number `1 1/2`.
    (r"(?<![\\A-Za-z])([A-Za-z]*)d(?= ?[A-Za-z\\])(?<!\\d)", r"\1{d}"),
    (r"(?<![\\A-Za-z])tr", "t r"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?<!\\mathbb\{)C", "c"),  # a constant of integration, in either case
    # What it does not know: `sin` without a backslash, `\sqrt(2)`, `e_1`, `\frac\pi2`, `5.`, and several symbols.
    (r"(?<![\\A-Za-z])((?:arc)?(?:sin|cos|tan|cot|csc)h?|log|ln|exp|pi)(?![A-Za-z])", r"\\\1"),
    (r"(?:\\sqrt|√) ?(?=\()", "sqrt"),
    (r"(?<![\\A-Za-z])([Ee])(?=_)", r"\\text{\1}"),
    (r"(\\[dt]?frac) ?(\\[a-z]++) ?(\d)", r"\1{\2}{\3}"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\backslash", r"\\setminus"),
    (r"(?<=\d)\.(?!\d)", ""),
    ("μ", r"\\mu "),
    ("Ω", r"\\Omega "),
    ("∞", r"\\infty "),
    ("·", r"\\cdot "),
    ("°", r"^{\\circ}"),
)
# A repeating decimal, such as `0.1\overline{6}`. The groups are its whole part, fixed digits and repeated digits.
_REPEATING = re.compile(r"(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?\{(\d+)\}")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")


class _Parser(_Latex2Sympy):
    """latex2sympy's parser, changed to keep numbers exact and to raise where it would guess."""

    def parse_number(self, text: str) -> sympy.Number:
        """Parse a number as an exact `Rational`, or as a `Float` if it has so many places that it may be rounded."""
        if re.fullmatch(rf"\d*\.\d{{{ROUNDED_PLACES},}}", text):
            return sympy.Float(text, dps=len(text) + 15)
        return sympy.Rational(Fraction(text))

    def convert_atom(self, atom: Any) -> Any:
        """Convert an atom as the library does, but reject a number with a base, such as `101_2`."""
        if atom.number_subexpr() and atom.number_subexpr().subexpr():
            raise ValueError("the library would ignore this number's base")
        return super().convert_atom(atom)

    def convert_postfix_list(self, factors: list[Any], start: int = 0) -> Any:
        """Multiply factors that stand side by side. The library would add two numbers, making `2(3)` equal 5."""
        spellings = [factor.getText() for factor in factors]
        values = [self.convert_postfix(factor) for factor in factors]
        leading_pair = " ".join(spellings[:2])
        is_mixed_number = len(factors) > 1 and re.fullmatch(r"\d+ \\frac\{\d+\}\{\d+\}", leading_pair)
        if is_mixed_number:
            values[:2] = [values[0] + values[1]]
        if re.search(r"(?:^| )(?:[\d.]+|[A-Za-z]) [\d.]+(?: |$)", " ".join(spellings)):
            raise ValueError("neither `2 3` nor `7 R 2` is a product")
        is_matrix = any(value.is_Matrix for value in values)
        multiply = self.mat_mul_flat if is_matrix else self.mul_flat
        return functools.reduce(multiply, values)


@functools.lru_cache(maxsize=1024)
def parse_formula(latex: str) -> Any:
    """Parse a LaTeX formula into a SymPy object. Return None if it is too complex, or any of it cannot be parsed."""
    if len(latex) > _MAX_CHARACTERS or deepest_nesting(latex) > _MAX_NESTING or latex.count("|") > _MAX_VERTICAL_BARS:
        return None
    latex = _REPEATING.sub(_as_fraction, latex)
    latex = _prepare_for_parser(latex)
    parser = _Parser(is_real=True, convert_degrees=bool(_TRIGONOMETRY.search(latex)), config=_CONVERSION)
    try:
        return parser.parse(normalize_latex(latex, _NORMALIZATION))
    except Exception:  # the parser's syntax errors have no class of their own
        return None


def _as_fraction(decimal: re.Match[str]) -> str:
    r"""Rewrite a matched repeating decimal, such as `0.1\overline{6}`, as an exact LaTeX fraction."""
    whole_digits, fixed_digits, repeated_digits = decimal.groups()
    numerator = int(whole_digits + fixed_digits + repeated_digits) - int(whole_digits + fixed_digits or "0")
    denominator = "9" * len(repeated_digits) + "0" * len(fixed_digits)
    return rf"(\frac{{{numerator}}}{{{denominator}}})"
