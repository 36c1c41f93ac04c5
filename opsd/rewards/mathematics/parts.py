"""Splitting of an answer into its values, each with its name and its label, so that all of them are compared.

The input is marked text, in which each word stands between `⟦` and `⟧`. Start at `parse_answer`.
"""

import re
from dataclasses import dataclass, replace

from opsd.rewards.labels import Label
from opsd.rewards.mathematics.nesting import mask_brackets, split_outside_brackets
from opsd.rewards.rewriting import rewriter
from opsd.rewards.words import WORD, without_words

_unify_spelling = rewriter(
    # Emphasis, quotes and punctuation around the answer, as in `**5**.`
    (r"""^[\s*_"“]+|(?:[\s*_”,;]|(?<!\.)\.|(?<!\d)")+$""", ""),
    # The brackets of `5 (⟦or⟧ 6)` and `3 (⟦mod⟧ 7)` are dropped.
    (r"\( *(⟦(?:or|mod)⟧[^()]*+)\)", r" \1"),
    # One spelling for each separator and operator: `, ⟦or⟧ ⟦about⟧` becomes `≈`, and `3 x 4` becomes `3 \times 4`.
    (r",? *(?:⟦or⟧ *)?⟦(?:about|approximately)⟧|\\approx|\\simeq", "≈"),
    (r"(?<=\d) x (?=[\d$.])|(?<=\d)x(?=\d)", r" \\times "),
    (r"⟦或者?⟧", "⟦or⟧"),
    (r"⟦[和且]⟧|\\(?:land|wedge)\b", "⟦and⟧"),
    (r"⟦minus⟧", "-"),
    # `3:00 ⟦pm⟧` is `3 ⟦pm⟧`.
    (r"(?<=\d):00(?= *⟦[apAP][mM]⟧)", ""),
    # Signs that act as labels become words: `\pmod{7}`, the option letter of `(A) 5`, and those of `30° 15'` and
    # `5' 3"`.
    (r"\\[pb]?mod(?![a-z]) ?(?:\{([^{}]*+)\})?", r"⟦mod⟧\1"),
    (r"^\(? *([A-E]) *[.)] *(?=\d|\\frac)", r"⟦\1⟧"),
    (r"° *(?=\d)", "⟦degree⟧"),
    (r"(?<=\d) ?(?:''|\"|″)", "⟦inch⟧"),
    (r"(?<=\d) ?['\u2032]", "⟦ft⟧"),
)
# A number with thousands separators, such as `1,200` or `1 200 000`.
_GROUPED_DIGITS = re.compile(r"(?<![\d.,^_])[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!,?\d)")
# What separates the items of a list, such as a comma, `⟦and⟧`, or the `x` of `4 ⟦ft⟧ x 12 ⟦ft⟧`.
_SEPARATOR = re.compile(
    r"""[,;、] | ⟦(?:and|or|if|when|for|where)⟧
      | (?<=⟧)\ *(?:x|\\times|\*)(?=\ *[\d$])  # between two measures
      | (?:\\q?quad|\n|\\\\|⟦at⟧)(?=\s*[A-Za-z][\w{}]*\ *(?:=|\\equiv))  # before the next named value""",
    re.VERBOSE,
)
# What separates a name from its value: `=`, `\equiv` or `\in`, but not the `=` of `<=`.
_EQUALS = re.compile(r"(?<![<>!:])==?|\\equiv|\\in(?![a-z])|∈")
_INEQUALITY = re.compile(r"[<>≤≥≠]|\\(?:[lg]eq?(?:slant)?|[lg]t|neq?)(?![a-z])")
_ABOUT = re.compile("≈")
_COMMA = re.compile("[,;]")
# A run of words, such as `⟦square⟧ ⟦feet⟧`. The group keeps the runs when a text is split at them.
_WORDS = re.compile(r"((?:⟦[^⟧]*+⟧\s*)++)")
_CURRENCY = re.compile(r"[$€£¥₹₩¢]")
# A sign that ends a value and acts as its unit: `%`, `°`, or the base of `101_2`.
_SIGN_OF_UNIT = re.compile(r"(?P<percent>%)$|(?P<degree>°)$|(?<=\d)_\{? ?(?P<base>\d+) ?\}?$")
# A Greek variable such as `\theta`, or a letter that is not part of a LaTeX command.
_VARIABLE = re.compile(r"\\(?:alpha|beta|theta|phi|lambda|mu|[oO]mega|rho|sigma|tau)|(?<![\\A-Za-z])[A-Za-z]")


@dataclass(frozen=True)
class AnswerPart:
    r"""One value of an answer, with what accompanies it.

    The examples are for `x = 2/\sqrt{2} = \sqrt{2} cm ≈ 1.41 cm`.

    Attributes:
        value: The value as LaTeX, `\sqrt{2}`. It is empty if the part has only words.
        words: The unit and any other words, `cm`.
        left_side: What the value is equated to, `x`.
        calculation: The step before the value, if it has no variables or words, `2/\sqrt{2}`.
        approximation: The rounded value, `1.41 cm`.
    """

    value: str
    words: tuple[str, ...]
    left_side: str = ""
    calculation: str = ""
    approximation: "AnswerPart | None" = None

    @property
    def label(self) -> Label:
        """The part's words in canonical form, for comparing units."""
        return Label.from_words(self.words)


@dataclass(frozen=True)
class ParsedAnswer:
    """A whole answer, as a list of values and the way in which they are joined."""

    parts: list[AnswerPart]
    joiner: str  # "and" or "or", if the parts have either between them
    is_ordered: bool  # as `5 remainder 2` and `1, 2; 3, 4` are
    is_set: bool  # in braces


def parse_answer(marked: str) -> ParsedAnswer:
    """Split a marked answer, such as `x = 1 ⟦or⟧ x = 2`, into its parts.

    A part without a name inherits that of the part before it, as in `x = 1, 2`.
    """
    marked = _unify_spelling(marked)
    marked = _without_digit_groups(marked)

    # Unwrap a set, `\{1, 2\}`, or a system of equations in brackets, `(x = 1, y = 2)`.
    is_set = bool(re.fullmatch(r"\\\{#{2,}\}|\{#+\}", mask_brackets(marked)))
    is_bracketed_system = re.fullmatch(r"[(\[]#+[)\]]", mask_brackets(marked)) and "=" in mask_brackets(marked[1:-1])
    if is_set or is_bracketed_system:
        marked = marked.removeprefix("\\")[1:-1].removesuffix("\\")

    parts: list[AnswerPart] = []
    has_compound_item = False  # such as `3 hours 10 minutes`
    for item in split_outside_brackets(marked, _SEPARATOR):
        item = re.sub(r"\\q?quad|\s+", " ", item).strip()
        for signed_item in _expand_plus_minus(item):
            earlier_left_side = parts[-1].left_side if parts else ""
            item_parts = _parse_item(signed_item, earlier_left_side)
            if len(item_parts) > 1:
                has_compound_item = True
            parts += item_parts
    parts = _with_solutions_as_tuples(parts)

    joiner = next((word for word in ("or", "and") if f"⟦{word}⟧" in marked), "")
    has_rows_and_columns = {",", ";"} <= set(mask_brackets(marked))
    is_table = has_rows_and_columns and not any(part.left_side for part in parts)
    return ParsedAnswer(parts, joiner, is_ordered=has_compound_item or is_table, is_set=is_set)


def coordinates_of(part: AnswerPart) -> list[AnswerPart]:
    """Split a tuple such as `(1, 2)` or `(x, y) = (1, 2)` into a part for each coordinate. A non-tuple gives none."""
    values = _tuple_items(part.value)
    names = _tuple_items(part.left_side)
    if len(names) != len(values):
        names = [""] * len(values)
    return [replace(part, left_side=name, value=value) for name, value in zip(names, values, strict=True)]


def has_variable(formula: str) -> bool:
    """Return whether a LaTeX formula contains a Latin or Greek letter that is a variable."""
    return bool(_VARIABLE.search(formula))


def is_name(left_side: str) -> bool:
    """Return whether an equation's left side only names a value, as `x_1` and `f(2)` do, unlike `x + y` or `y^2`."""
    return has_variable(left_side) and not re.search(r"[-+]", mask_brackets(left_side)) and not has_number(left_side)


def has_number(left_side: str) -> bool:
    """Return whether a formula has a number other than a subscript, a function's argument or an inverse's -1."""
    # Removes the `_1` of `x_1`, the `^{-1}` of `f^{-1}` and the `(2)` of `f(2)`.
    remainder = re.sub(r"_(?:\{[^{}]*\}|\w)|\^\{-1\}|(?<=[A-Za-z}]) ?\([^()]*\)$", "", left_side)
    return bool(re.search(r"\d", remainder))


def is_inequality(formula: str) -> bool:
    r"""Return whether a formula has a sign such as `<`, `\geq` or `\neq` outside its brackets."""
    return bool(_INEQUALITY.search(mask_brackets(formula)))


def _tuple_items(formula: str) -> list[str]:
    """Return the items of a formula such as `(1, 2)`, or an empty list if it is not wholly in parentheses."""
    is_bracketed = re.fullmatch(r"\(#+\)", mask_brackets(formula))
    return split_outside_brackets(formula[1:-1], _COMMA) if is_bracketed else []


def _with_solutions_as_tuples(parts: list[AnswerPart]) -> list[AnswerPart]:
    """Group the parts of `x = 1, y = 2 or x = 3, y = 4` into one tuple per solution, such as `(x, y) = (1, 2)`.

    Parts that do not repeat the same names in the same order, or that have words, are returned unchanged.
    """
    names = [part.left_side for part in parts]
    name_count = len(set(names))
    if not 1 < name_count < len(parts) or any(part.words for part in parts):
        return parts
    solution_names = names[:name_count]
    if names != solution_names * (len(parts) // name_count):
        return parts

    joined_names = ", ".join(solution_names)
    solutions = []
    for start in range(0, len(parts), name_count):
        joined_values = ", ".join(part.value for part in parts[start : start + name_count])
        solutions.append(AnswerPart(value=f"({joined_values})", words=(), left_side=f"({joined_names})"))
    return solutions


def _without_digit_groups(text: str) -> str:
    """Remove the separator of `1,200`, except in a tuple, an interval or a set, where it divides two numbers."""
    # LaTeX's plain braces only group, as in `\frac{1,200}{7}`, so they do not count as a list's brackets.
    masked_text = mask_brackets(re.sub(r"(?<!\\)[{}]", " ", text))

    def join(number: re.Match[str]) -> str:
        """Return a matched number without its separators, unless it stands inside a list's brackets."""
        is_in_list = masked_text[number.start()] == "#"
        return number[0] if is_in_list else re.sub("[, ]", "", number[0])

    return _GROUPED_DIGITS.sub(join, text)


def _expand_plus_minus(item: str) -> list[str]:
    """Expand an item with a plus-minus sign, such as `1 ± 2`, to its two values. Any other item stays alone."""
    plus_minus = r"\\pm(?![a-z])|±"
    minus_plus = r"\\mp(?![a-z])|∓"
    with_upper_signs = re.sub(minus_plus, "-", re.sub(plus_minus, "+", item))
    with_lower_signs = re.sub(minus_plus, "+", re.sub(plus_minus, "-", item))
    if with_upper_signs == with_lower_signs:
        return [item]
    return [with_upper_signs, with_lower_signs]


def _parse_item(item: str, earlier_left_side: str) -> list[AnswerPart]:
    r"""Parse one item of an answer's list, such as `x = \sqrt{2} ≈ 1.41`, into parts.

    An item has several parts if it has several measures, as `3 hours 10 minutes` does. If it has no left side of its
    own, it gets `earlier_left_side`.
    """
    equated = [item] if is_inequality(item) else split_outside_brackets(item, _EQUALS)
    *sides, result = equated
    exact, *approximations = split_outside_brackets(result, _ABOUT)
    if approximations and not sides:
        exact_formula = without_words(exact)
        if is_name(exact_formula) or not exact_formula:  # in `x ≈ 3`, the approximation is the only value
            sides = [exact]
            exact = approximations.pop(0)

    measures = _split_measures(exact)
    if not measures:
        return []
    if sides:
        parts = [_with_sides(measure, sides) for measure in measures]
    else:
        parts = [replace(measure, left_side=earlier_left_side) for measure in measures]

    rounded_parts = _split_measures(approximations[-1]) if approximations else []
    if len(parts) == len(rounded_parts) == 1:
        return [_with_approximation(parts[0], rounded_parts[0])]
    return parts + rounded_parts


def _with_approximation(exact: AnswerPart, rounded: AnswerPart) -> AnswerPart:
    r"""Attach a rounded value to an exact one, which inherits its unit if it has none, as in `\sqrt{2} ≈ 1.41 cm`.

    Percent is not inherited, since `1/3 ≈ 33%` does not mean a third of a percent.
    """
    shares_unit = not exact.words and "percent" not in rounded.words
    return replace(exact, words=rounded.words if shares_unit else exact.words, approximation=rounded)


def _with_sides(part: AnswerPart, sides: list[str]) -> AnswerPart:
    """Complete a part from `sides`, the marked expressions before its last `=`.

    For the 7 of `x = y = 3 + 4 = 7`, the left side is `x=y` and the calculation is `3 + 4`. Earlier steps are dropped.
    Words before the first `=`, as in `Area = 7`, join the part's words.
    """
    formulas = []
    for side in sides:
        pieces = split_outside_brackets(side, _WORDS)  # formulas and runs of words, alternating
        formulas.append(_as_formula(" ".join(pieces[::2])))
    first_formula, *later_formulas = formulas

    # Of the later sides, only a lone variable, such as `y` or `y_1`, is a further name of the value.
    names = [formula for formula in later_formulas if re.fullmatch(r"[A-Za-z](?:_\S+)?", formula)]
    is_arithmetic = not (has_variable(first_formula) or has_variable(part.value))
    heading = [] if re.search(r"\d", sides[0]) else WORD.findall(mask_brackets(sides[0]))
    is_calculation = not (has_variable(sides[-1]) or WORD.search(sides[-1]))
    return AnswerPart(
        value=part.value,
        words=(*heading, *part.words),
        left_side="" if is_arithmetic else "=".join([first_formula, *names]),
        calculation=sides[-1] if is_calculation else "",
    )


def _split_measures(text: str) -> list[AnswerPart]:
    """Split a marked text such as `3 ⟦hours⟧ 10 ⟦minutes⟧` into parts, each a formula with the words after it.

    Words before the first formula go to that formula. A text of words alone gives one part with no value.
    """
    pieces = split_outside_brackets(text, _WORDS)  # formulas and runs of words, alternating
    formulas = pieces[::2]
    word_runs = [tuple(WORD.findall(piece)) for piece in pieces[1::2]]
    word_runs.append(())  # no words follow the last formula

    parts: list[AnswerPart] = []
    pending_words: tuple[str, ...] = ()
    for formula, following_words in zip(formulas, word_runs, strict=True):
        pending_words += following_words
        if formula:
            parts.append(_build_measure(formula, pending_words))
            pending_words = ()
    if pending_words:
        parts.append(AnswerPart("", pending_words))
    return parts


def _build_measure(formula: str, words: tuple[str, ...]) -> AnswerPart:
    r"""Build a part from a formula and its words, moving a currency, `%`, `°` or a number's base to the words.

    A trigonometric formula keeps its final sign, which belongs to the argument, as in `\sin 30°`.
    """
    signs = _CURRENCY.findall(formula)
    formula = _CURRENCY.sub("", formula).strip()
    sign = _SIGN_OF_UNIT.search(formula)
    if sign and not re.search("sin|cos|tan|cot|sec|csc", formula):
        if sign["base"]:
            signs.append(f"base{sign['base']}")
        else:
            signs.append(str(sign.lastgroup))  # "percent" or "degree"
        formula = formula[: sign.start()]
    return AnswerPart(_as_formula(formula), (*signs, *words))


def _as_formula(marked: str) -> str:
    r"""Convert the marked words that remain in a formula, as in `v_{⟦max⟧}`, to `\text{}` for the LaTeX parser."""
    return WORD.sub(r"\\text{\1}", marked).strip()
