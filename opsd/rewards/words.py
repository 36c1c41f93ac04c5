"""Separation of an answer's words from its formulas, so that `5 cm` has a unit and `5 h r` has two variables.

The result is a "marked" text, such as `5 ⟦cm⟧`. It has each word between `⟦` and `⟧`, and nothing but formulas and
punctuation outside them. Start at `mark_words`.
"""

import re

from opsd.rewards.labels import is_unit
from opsd.rewards.numerals import respell
from opsd.rewards.rewriting import rewriter

WORD = re.compile(r"⟦([^⟧]*)⟧")
# A formula with its delimiters: `$$x$$`, `\[x\]`, `\(x\)`, `$x$` or an environment. As in Markdown, a dollar sign
# before a digit closes no formula, so `$5 and $6` is two prices.
MATH_SPAN = r"""\$\$[^$]{1,2000}+\$\$ | \\\[.{1,2000}?\\\] | \\\(.{1,2000}?\\\)
    | (?<!\\)\$(?:\\.|[^$\\]){1,2000}+\$(?!\d) | \\begin\b.{1,2000}?\\end\b"""
SENTENCE_WORDS = (
    "the|is|are|was|were|be|has|have|had|we|he|she|it|they|there|this|that|so|thus|therefore|hence|let|gets?|gives?"
)

_UNIT_LETTER = "[mgshlLNJWVAKCFT]"
# What `as_latex` converts: a formula, the space of `5 m`, the sign of `$5`, and the exclamation of `is 5!`.
_IN_PLAIN_TEXT = re.compile(
    rf"""(?P<span> {MATH_SPAN} )
       | (?P<before_unit> (?<=[\d$)])\ (?={_UNIT_LETTER}\b)(?![^m]\^) | (?<=\d)(?=m[²³]) )
       | (?P<price> (?<!\\)\$(?=\ ?[-.\d]) )
       | (?<=[a-z]\ )(?P<exclaimed>\d++)!(?=\s*+$|\s++[A-Z])""",
    re.VERBOSE | re.DOTALL,
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*+>>")  # such as GSM8K's `<<2+3=5>>`
# The opening or the closing delimiter of a formula, such as `$$` or `\)`.
_DELIMITER = re.compile(r"^(?:\$\$?|\\[(\[])|(?:(?<!\\)\$\$?|\\[)\]])$")
# An environment of several equations, such as `\begin{aligned} x &= 1 \\ y &= 2 \end{aligned}`.
_ALIGNED = re.compile(r"\\begin\{(align|aligned|gather|gathered)\*?\}(?P<lines>.{1,2000}?)\\end\{\1\*?\}", re.DOTALL)
# A font command, such as `\text` or `\mathbf`. `_STYLED` adds its content, as in `\text{ apples}`.
FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox) ?"
_STYLED = re.compile(FONT + r"\{((?:[^{}]|\{[^{}]*+\})*+)\}")
# A unit in a font command, such as `\text{s}^2`.
_STYLED_UNIT = FONT + r"\{[^{}\d]++\}(?:\^\{?\d\}?)?"
# A word such as `marbles` or `t-shirts`, and a short unit such as `cm^2` or `m/s`.
_LABEL_WORD = r"(?:[a-z]-)?[A-Za-z]{2,}+(?:-[a-z]{3,}+)*+"
_LABEL_UNIT = r"(?:[cdmk]?[mg]|ft|in|yd|mi|[sL])(?:/[a-z]++)?(?:\^\{?\d\}?)?"
_OTHER_SCRIPT = r"[\u0590-\u1dff\u3040-\u9fff\uac00-\ud7af]"  # from Hebrew and Arabic to Chinese and Korean
_ACCENTED = r"À-ÖØ-öø-ĥĨ-ɏ\u1e00-\u1eff"  # without ħ, which is a constant
# From here on, a `~` stands where a space was put on purpose, as before a unit.
_unify_spelling = rewriter(
    # Powers, roots and halves in plain text: `x**2`, `x^-1`, `2 to the power of 3`, `square root of 2`, `2 and a half`.
    (r"(?<=[\w)])\*\*(?=[\d(]|-\d|[a-z]\b)", "^"),
    (r"\^ ?(-\d+)", r"^{\1}"),
    (r"(?<=\d) to the power of (\d++(?:\.\d+)?)", r"^{\1}"),
    (r"square root of (\d++(?:\.\d+)?)", r"\\sqrt{\1}"),
    (r"(?<=\d) and a half\b", r"\\frac{1}{2}"),
    # Tags such as `<answer>`, if they are closed. Otherwise the text may be an inequality, such as `a<bcd>e`.
    (r"<([A-Za-z_]{3,20})>(?=(?s:.*)</\1>)|</[A-Za-z_]{1,20}>", " "),
    # Check marks and emoji.
    (r"[\u2705\u2713\u2714\ufe0f\U0001f300-\U0001faff]", " "),
    # Markdown's `**` and backticks, special tokens such as `<|im_end|>`, and sizing such as `\left` or `\Bigl`.
    (r"\*\*|`|<\|\w{1,40}\|>|\\displaystyle|\\!|\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?", ""),
    # LaTeX's small spaces, such as `\,`.
    (r"(?<!\\)\\[,;: ]", "~"),
    # Old font switches such as `\bf`, and a `\text{}` around a command, as in `\text{\pi}`.
    (r"\\(?:bf|rm|it)\b|\\text(?:bf|it)? ?\{(?=\\)([^{}]*+)\}", r"\1"),
    (r"\\math(?:bf|it) ?\{([A-Za-z])\}", r" \1"),  # `\mathbf{m}` is a vector, and never a unit
    # Units with unusual spellings: `Rs. 5`, `5 Å`, `5 Ω`, `5\text{ k}\Omega` and `5 μm`.
    (r"\bRs\.? ?(?=\d)", "₹"),
    (r"\\AA|Å", r"\\text{ angstrom}"),
    (r"(?<=\d)(?: *+~[ ~]*+\\Omega| ?Ω)", "⟦Ω⟧"),
    (rf"{FONT}\{{[ ~]*+k(?: ?\\Omega\}}|\}} ?\\Omega)", "⟦kΩ⟧"),
    (rf"(?<=\d)[ ~]*+(?:\\mu[ ~]*+{FONT}\{{[ ~]*+([A-Za-z])\}}|μ(m)\b)", r"⟦μ\1\2⟧"),
    # `p.m.` becomes `pm`, and `5^{\text{th}}` becomes `5th`.
    (r"(?i)(?<![a-z\\])([ap])\. ?m\b\.?", r" \1m"),
    (rf"\^\{{?(?:{FONT}\{{)?(st|nd|rd|th)\}}+", r"\1"),
    # A final label in brackets, as in `36 (marbles)`.
    (rf"(?<=\d) +\(((?:{_LABEL_WORD}\.? )*{_LABEL_WORD}\.?|{_LABEL_UNIT})\)(?=[ .]*$)", r"\\text{ \1}"),
    # A fraction of units, such as `\frac{\text{m}}{\text{s}}`, is written with a slash.
    (rf"\\frac\{{({_STYLED_UNIT})\}}\{{({_STYLED_UNIT})\}}", r"\1/\2"),
)
# A run of letters, such as `apples` or `it's`, in the group `letters`. Commands such as `\frac` and words that are
# marked already are matched outside the group, so that they are skipped.
_LETTERS = re.compile(
    rf"""\\(?:begin|end|operatorname)\ ?\{{\w*\}}(?:\{{[lcr|]*\}})? | \\[A-Za-z]+ | ⟦[^⟧]*+⟧  # passed over
      | (?P<letters> (?:(?!\d){_OTHER_SCRIPT})++
                   | [A-Za-z{_ACCENTED}\u0400-\u04ff]++ (?:['\u2019-][a-z]{{2,}}+|['\u2019][st]\b)*+ )""",
    re.VERBOSE,
)
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|sqrt|log|ln|exp|pi|inf|infinity")
# Two-letter words that are more likely English than a product of variables.
_SHORT_WORDS = re.compile(r"(?i:or|is|it|of|on|no|so|to|we|he|if|up|go|sq)|[Ii]n|[Aa][nst]|[Bb][ey]")
# Letters that spell no word, and so are a product of variables: `abc`, `uvw`, or any without a vowel.
_PRODUCT = re.compile(r"ab[^aeiou]+|ac?[xyz]+|uvw|[^aeiouy]+|[^aeiou]*[xz][^aeiou]*")
# A formula without variables, such as `3.5`, `\frac{1}{2}` or `2\pi`.
_CONSTANT = r"-?(?:[\d.,/(){} ~°]|\^\{?+[-+]?+|\\(?:frac|sqrt|pi|times|cdot)){0,80}(?:[\d})°]|\\pi)"
# A short unit, as in `= 5~m`, `12cm` or `3rd`. These letters could be variables, so they count as a unit only between a
# constant and the end of its measure.
_SHORT_UNIT = re.compile(
    rf"""(?P<before> (?:^|[=;:≈⟧$\n]|\\approx|\ x\ |,\ )[\ ~]*+ {_CONSTANT} )
        (?: \ *+~[\ ~]*+(?={_UNIT_LETTER}\b) | (?<=°)\ *+(?=[CF]\b)  # a letter
          | [\ ~]++(?=(?:mg|ms|hr|mi|yd|in|kWh?|kJ|k?Pa|[KMGT]B)s?\b)  # without the space, these are products
          | [\ ~]*+(?=(?:[cmk]m|kg|ft|m[lL]|lbs?|oz|hrs|[mk]ph|Hz|(?i:[ap]m))\b)
          | (?=(?:(?<=1)st|(?<=2)nd|(?<=3)rd|th)\b) )
        (?P<unit>[A-Za-z]++)
        (?= [\ ~]*+ (?: $ | [\^,;.)=⟦\n\d] | \\approx | (?:x|\\times)\ *+\d
                      | (?:/|\\cdot|-)\ *+[~⟦] | /(?:[hms]|hr|kg|[a-z]{{3,}})\b | -m\b ) )""",
    re.VERBOSE,
)
_tidy_around_words = rewriter(
    # The power of a unit, as in `⟦cm⟧^2` and `⟦cm⟧2`, becomes the word `⟦^2⟧`.
    (r"⟧[ ~]*\^(?:\{ ?(-?\d) ?\}|(-?\d))", r"⟧⟦^\1\2⟧"),
    (r"(⟦[cmk]?m⟧)([23])(?![\d ])", r"\1⟦^\2⟧"),
    # `⟦m⟧/s` becomes `⟦m⟧⟦per⟧⟦s⟧`, `⟦sq⟧. ft` becomes `⟦sq⟧⟦ft⟧`, and `2/⟦hour⟧` becomes `2⟦per⟧⟦hour⟧`.
    (r"⟧[ ~]*/[ ~]*⟦?([A-Za-z]++)⟧?", r"⟧⟦per⟧⟦\1⟧"),
    (r"⟦sq⟧\.? *+([ck]?m|ft|yd|mi)\b", r"⟦sq⟧⟦\1⟧"),
    (r"(?<=\d)/(?=⟦)", "⟦per⟧"),
    # The second unit of a product, as in `⟦N⟧-m` and `⟦kg⟧~m`.
    (r"⟧[ ~]*(?:-|\\cdot|·)[ ~]*(?:⟦([A-Za-z]++)⟧|([ms])\b)", r"⟧⟦\1\2⟧"),
    (rf"⟧ *~[ ~]*({_UNIT_LETTER})\b", r"⟧⟦\1⟧"),
    # The colon of `⟦Area⟧: 5` and the dot of `⟦sq⟧. ⟦ft⟧` are dropped, as are the brackets of `5 (⟦apples⟧)`.
    (r"⟧(?::|\.(?= *+(?:⟦[a-z]|\))))|(?<=⟦\w\w)⟧\.(?= +\d)", "⟧"),
    (r"(?<![A-Za-z_}])\(((?:[ ~]*⟦[^⟧]*⟧)++)[ ~]*\)", r" \1"),
    # The `in` of `5 in total` is no inch.
    (r"⟦in⟧(?= *+(?:a |⟦(?!per⟧|and⟧|or⟧|by⟧)[A-Za-z]))", "⟦within⟧"),
    (r"⟦negative⟧[ ~]*", "-"),
)
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
# A word of scale after a number, such as the ` ⟦million⟧` of `5 ⟦million⟧`.
_SCALE = re.compile(rf"(?i)(?<=[\d}}])[ ~]*⟦({'|'.join(_POWERS_OF_TEN)})⟧")
# Evidence that a marked text is prose, such as `⟦is⟧`, a full stop after words, or a chain of equations.
_SENTENCE = re.compile(
    rf"""⟦(?:{SENTENCE_WORDS}|it's)⟧ | ⟦\w*[是为以得有]\w*⟧
       | ^[a-z\ ]*+⟦[^\d\n]*+\d.*\.\Z | {_OTHER_SCRIPT}⟧\.\Z | [.!?]\s+⟦  # ends in a full stop, or goes on after one
       | \\(?:Rightarrow|implies) | ^[^=\n_]*[\d+][^=\n]*+=.*+\n.*=  # works from one equation to the next""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_MAX_WORDS_IN_AN_ANSWER = 8
_MAX_CONSECUTIVE_UNITS = 5


def as_latex(text: str) -> str:
    """Convert plain text, which may contain formulas between delimiters, to LaTeX as it would stand in a box.

    Outside a formula, the space of `5 m` sets off a unit, so it becomes `~`. Inside one it means nothing, and `m` is a
    variable.
    """

    def convert(match: re.Match[str]) -> str:
        """Return the LaTeX for one match of `_IN_PLAIN_TEXT`."""
        if match["span"]:
            formula = _DELIMITER.sub("", match["span"])
            return " ".join(formula.split())
        if match["exclaimed"]:  # "It is 5!" is not a factorial
            return match["exclaimed"] + "."
        if match["price"]:
            return r"\$"
        return "~"

    return _IN_PLAIN_TEXT.sub(convert, _CALCULATOR_NOTE.sub("", text))


def mark_words(latex: str) -> str:
    r"""Put each word of a LaTeX answer between `⟦` and `⟧`, so that `5\text{ cm}` becomes `5 ⟦cm⟧`.

    Symbols get one spelling, and fonts, layout and math delimiters are removed. Any `$` in the result is a currency.
    """
    text = _ALIGNED.sub(_as_plain_lines, latex)
    text = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", " ", text)  # math delimiters, such as `$` and `\(`
    text = respell(text)
    text = _unify_spelling(text)
    text = _STYLED.sub(_mark_styled, text)
    text = _LETTERS.sub(_mark_bare, text)
    text = _mark_short_units(text)
    return text.replace("~", " ").strip()


def without_words(marked: str) -> str:
    """Replace each `⟦word⟧` of a marked text with a space, which leaves its formulas and punctuation."""
    return WORD.sub(" ", marked).strip()


def is_prose(marked: str) -> bool:
    """Return whether a marked text is a sentence, and not a bare answer such as `3 hours 10 minutes`."""
    return bool(_SENTENCE.search(marked)) or marked.count("⟦") > _MAX_WORDS_IN_AN_ANSWER


def _as_plain_lines(environment: re.Match[str]) -> str:
    """Return the equations of a matched `aligned` environment, one a line and without alignment marks."""
    return environment["lines"].replace("&", "").replace("\\\\", "\n")


def _mark_styled(styled: re.Match[str]) -> str:
    r"""Return the content of a matched font command, such as `\text{}`, with each word marked as `⟦word⟧`.

    A lone letter counts as a word only if a space sets it off, as in `\text{ m}`.
    """
    content = _STYLED.sub(r"\1", styled[1])  # unwraps a nested font command
    content = re.sub("^-(?=[a-z]{3})", "", content)  # the hyphen of `5\text{-year}` is not a minus

    def mark(match: re.Match[str]) -> str:
        """Return a matched run of letters as `⟦word⟧` if it is a word, and otherwise as a variable or a function."""
        letters = match["letters"]
        if not letters or _FUNCTIONS.fullmatch(letters):
            return match[0]
        is_set_off = match.start() == 1 and content[0] in " ~"
        stands_alone = is_set_off and (is_unit(letters) or content == f" {letters} ")
        is_word = len(letters) > 1 or not letters.isascii() or stands_alone
        return f"⟦{letters}⟧" if is_word else f"~{letters}"

    marked = _LETTERS.sub(mark, content)
    is_subscript_or_superscript = styled.string.endswith(("_", "^"), 0, styled.start())
    return f"{{{marked}}}" if is_subscript_or_superscript else f" {marked}"


def _mark_bare(match: re.Match[str]) -> str:
    r"""Return a matched run of letters outside `\text{}` as `⟦word⟧` if it is a word, and otherwise unchanged."""
    letters = match["letters"]
    if not letters or _FUNCTIONS.fullmatch(letters):
        return match[0]
    before = match.string[max(match.start() - 3, 0) : match.start()]
    after = match.string[match.end() : match.end() + 3]
    return f"⟦{letters}⟧" if _is_word(letters, before, after) else letters


def _is_word(letters: str, before: str, after: str) -> bool:
    r"""Return whether letters outside `\text{}` are a word, and not a product such as `abc`, `2mgh` or `ax + by`.

    `before` and `after` are the three characters on each side. The first rule that applies decides.
    """
    if not letters.isascii() or letters in ("and", "or"):
        return True
    if before.endswith(("{", "_", "^")) or re.match(r"[_(]|-\d", after):  # `x_max`, `gcd(` or `ab-1`
        return False
    touches_operator = re.search(r"[+*] ?\Z", before) or re.match(r" ?[+*]", after)
    if len(letters) <= 3 and touches_operator:
        return False
    if len(letters) > 2 and is_unit(letters):
        return True
    if re.search(r"[\d})]\Z", before) or after.startswith("^"):  # `2mgh` or `ab^2`
        return False
    if _is_short_foreign_word(letters, before, after):
        return True
    if _SHORT_WORDS.fullmatch(letters):
        if re.search(r"[-=] ?\Z", before):  # `v = at`
            return False
        return after.startswith((" ", ",", ".", ":")) or not before.strip()
    if re.fullmatch("[A-Z]{2,}s", letters):  # `DVDs`
        return True
    if letters.isupper():  # a name such as `BCA`, whose order counts
        return len(letters) > 2 and not re.search(r"\d \Z", before)
    return len(letters) > 2 and letters[1:].islower() and not _PRODUCT.fullmatch(letters.lower())


def _is_short_foreign_word(letters: str, before: str, after: str) -> bool:
    """Return whether two letters stand where no product would, as `La` and `es` do in `La suma es 42`."""
    if len(letters) != 2:
        return False
    opens_sentence = letters.istitle() and not before and re.match(r" [^\W\d]{2}", after)
    leads_to_number = letters.islower() and re.search(r"[^\W\d] \Z", before) and re.match(r" \$?\d", after)
    return bool(opens_sentence or leads_to_number)


def _mark_short_units(text: str) -> str:
    """Mark the short units that follow numbers, such as the `cm` of `12cm`, and write scales as powers of ten.

    The rules repeat until nothing changes, since marking one unit can expose the next, as in `5 m/s^2`.
    """
    for _ in range(_MAX_CONSECUTIVE_UNITS):
        previous = text
        text = _SCALE.sub(_as_power, text)
        text = _SHORT_UNIT.sub(r"\g<before> ⟦\g<unit>⟧", text)
        text = _tidy_around_words(text)
        if text == previous:
            break
    return text


def _as_power(scale: re.Match[str]) -> str:
    r"""Rewrite a matched word such as `million` as `\times 10^{+6}`. The plus sign records that it was a word."""
    exponent = _POWERS_OF_TEN[scale[1].lower()]
    return rf"\times 10^{{+{exponent}}}"
