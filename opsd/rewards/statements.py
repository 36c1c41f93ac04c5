"""Extraction of the answer that a reply states in words, without the remark that may follow it.

In "The answer is 5, because 2 + 3 = 5", the statement is `5` and the rest is a remark.
"""

import re

from opsd.rewards.words import MATH_SPAN, SENTENCE_WORDS

_MAX_CHARACTERS = 4000  # how much text is examined after a statement's opening
_MAX_STATEMENTS = 20  # only the last statements of a reply are tried

# The words that announce an answer: `the answer is `, `**Answer:** ` or a heading `## Final answer`, but not
# `if the answer is`.
_OPENING = re.compile(
    r"""(?: (?<!\bif\ the\ )(?<!whether\ the\ )(?<!suppose\ the\ )(?<!assume\ the\ )(?<!might\ think\ the\ )
            \b(?:answers?|ans)\b (?:\ to\ th\w+\ (?:question|problem))?
            (?: \ (?:is|are|(?:would|should|must|will)\ be)\b | [*_]*+\ ?[:=→] | \ -\  )
          | ^[#*_\ ]*+(?:final\ )?answer[*_\ ]*+$
          | 答案[是为:] )
        (?: [\s:*] | ^>\  )*+""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# LaTeX between math delimiters or in braces, such as `$x + 1$` or `{1, 2}`.
_FORMULA = re.compile(rf"{MATH_SPAN} | \{{[^{{}}]*+\}}", re.VERBOSE | re.DOTALL)
# A bulleted list. With hyphens it needs two lines, since one alone could be a minus sign.
_BULLETS = re.compile(r"(?:[-•] .*+\n?){2,}+|• .*+")
# A word that opens a sentence, such as `She `. Words such as `about` lead straight to a value, and do not count.
_FIRST_WORD = re.compile(r"(?!about|approximately|exactly)[A-Za-z][a-z']+ ")
# A sentence: four words or more, as in `Tom buys five apples`, or any text with a word such as `is` or `the`.
_SENTENCE = re.compile(rf"{_FIRST_WORD.pattern}(?:\S++ ){{2}}|.*\b(?i:{SENTENCE_WORDS})\b")
# What follows "the answer is" without giving one, such as `indeed correct` or `as follows`.
_VERDICT = re.compile(r"\W*$|(?:indeed |also )?(?:correct|right|as follows|consistent|reasonable)\b")
# Arithmetic up to its equals sign, such as `3 + 4 =`.
_CALCULATION = re.compile(r"\d ?(?:[-+*/x\N{MULTIPLICATION SIGN}]|\\times|\\cdot) ?\$?\d[^=]*+=")
# A change of mind that leads to another number, such as `. Wait, it is 6`.
_RETRACTION = re.compile(r"[.!?\n]\s*+(?:but )?(?:wait|actually|oops|no,|correction).*\d", re.IGNORECASE)
# An admission of error, such as `that was wrong` or `I made a mistake`.
_ADMISSION = re.compile(r"(?i)\b(?:(?:that|this)(?: is| was|'s) (?:wrong|incorrect)|I forgot|I made a mistake)")
# An operation that ends a statement, and the result that follows it: ` of 50` and `, which is 10` in
# `20% of 50, which is 10`.
_OPERATION = re.compile(r" (?:times|plus|minus|divided by|of|[-+*x\N{MULTIPLICATION SIGN}]) \$?\d[^=]*+$")
_RESULT_AHEAD = re.compile(r",? which (?:is|equals|gives) [-$*\\(]*+\d[\d.,/]*+[a-z$*)\\ ]*+(?:[.!\n]|$)")
# A result and the circumstance after it, as in `72 clips in May`, `5 more than Tom` and `$64 for the 16 glasses`.
_CIRCUMSTANCE = re.compile(
    r"""(?P<result> \d\** (?:\ (?!(?:and|or)\b)[a-z]++\**){0,3}? )
        (?: (?<!\d)\ (?: in\ [A-Z][a-z] | than\ (?:[A-Z][a-z]|the\b|his\b|her\b) | not\ [a-z]{2} | (?<=left\ )over\b )
          | \ (?:for|in|on|over)\ (?:the|his|her|their|all)\ \d++\ [a-z]
          | (?<=\*\*)(?<!\b1\*\*)\ (?:for|in|after|over)\ \d++\ [a-z] )
        [A-Za-z'\ ]*+$""",
    re.VERBOSE,
)
# A sentence with one result, such as `Tom needs 7 dozen.`, but not `At least 5.` or `Maximum value 5, minimum value 3.`
_REPORTS_ONE_RESULT = re.compile(
    r"""(?!At\ |Up\ ) (?![^\d]*+\d.*(?:[,;]|\ and)\ .*\d)
        [A-Z][a-z']++\ [A-Za-z']++\ (?: (?:[A-Za-z']++\ ){2} | .*\.\**$ )""",
    re.VERBOSE,
)

# The words that bring in a second guess, such as the `or` of `or 6` and the `it could be` of `it could be 6`.
_HEDGE = r"""(?i: (?:but\ )? (?:or|maybe|perhaps|possibly|alternatively|(?:it\ )?(?:could|might|may)(?:\ also)?\ be)\b )
    (?= [\ ,]*+ (?:[a-z']++\ ){0,3} (?:[-\d$\#\\(]|[b-zA-HJ-Z]\b) )"""
# A hedge with the punctuation before it, such as the `. Maybe` of `5. Maybe 6`.
_SECOND_GUESS = re.compile(rf"[.,;]\s++{_HEDGE}", re.VERBOSE)
# What always starts a remark: the end of a line or a sentence, a reason such as `, because`, or a dash.
_CLEAR_REMARK = rf"""
    (?: \n
      | (?<![AaPp]\.[Mm])(?<!\bsq)(?<!\bRs)(?<!\bMr)(?<!\bMrs)(?<!\.) \.[*_]*+(?=\s)  # not the dot of an abbreviation
      | (?:(?<=[AaPp]\.[Mm])\.|!)\ (?=[A-Z]) | (?<=\*\*)!
      | ,?\ (?:because|since|which|i\.e\.) | ,?(?:因为|即)
      | \ ?— | \ --?\ (?=[A-Za-z]{{2,}}+\ [a-z\d]) )
    (?!\s*+{_HEDGE})
"""
# A clause such as `, so` or ` for the`, which starts a remark only after a formula. In a sentence such as
# `The cost of the 3 pens is 6`, the answer is still to come.
_CLAUSE = rf"""
      (?: [,;:]\ (?:and\ |but\ )? | \ (?:and|but)\ (?!the\b) ) (?!{_HEDGE})
      (?: {SENTENCE_WORDS} | not | each | an?\ (?!half\b)[a-z]{{3,}} | by | in | to | at | [a-z]{{2,}}(?:ing|ed) )\b
    | [,;]?\ (?: as | so | after | given | using | obtained | found | rounded | from
               | (?P<link>for|when|where|each|every)(?![^\n.]*\b(?P=link)\b)  # but not in `3 for Tom and 5 for Ann`
               | an?\ (?:hour|day|week|month|year|piece) | with(?!\ (?:a\ )?remainder)
               | (?!to\ the\ power)(?:in|of|to|if|on|at|over)
                 \ (?:{SENTENCE_WORDS}|all|each|every|both|his|her|their) )\b
"""
_REMARK_AFTER_SENTENCE = re.compile(_CLEAR_REMARK, re.VERBOSE)
_REMARK_AFTER_FORMULA = re.compile(f"{_CLEAR_REMARK} | {_CLAUSE}", re.VERBOSE)

# Brackets that end a phrase, such as the ` (3 times 19)` of `57 (3 times 19).`
_BRACKET = re.compile(r" ?[(\[](?P<content>(?:[^()\[\]]|\([^()]*+\))++)[)\]](?=[.,;!*]|[ \r]*+(?:\n|$)| [a-z]{2})")
# The end of a value, such as `57`, `57 apples` or a closing `$`.
_NUMBER_AND_UNIT = re.compile(r"(?:\d[^\d=+/^,(-]{0,40}|[$)}])\Z")
# An ending such as `=`, `is` or `sqrt`, after which a bracket holds a factor, an argument or the answer itself.
_AWAITS_VALUE = re.compile(r"(?:^|[-+/^=,:(]|[\w)] ?\*|\b(?:is|are|and|or|sqrt|sin|cos|tan|log|ln|times|cdot|cup))\Z")
# A bracket's content that is part of the answer, such as `or 6`, `mod 7` or a label such as `cm`.
_BELONGS_TO_ANSWER = re.compile(
    rf"""{_HEDGE} | mod | remainder | and\ \d
      | (?!(?:{SENTENCE_WORDS}|see|not|[a-z]+ed)\b) [A-Za-z.-]++(?:\ [A-Za-z.-]++){{0,3}}$  # a label""",
    re.VERBOSE,
)
# Evidence of prose: three letters that are no function's name or LaTeX command, `i.e`, or Chinese or Japanese.
_WORD = re.compile(r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log)\b)(?:[A-Za-z]{3}|i\.e)|[\u3040-\u9fff]")
# A calculation, such as `3*19` or `x = 57`.
_ARITHMETIC = re.compile(r"[^,]*[=≈].*|(?:[-+*/\N{MULTIPLICATION SIGN}÷^%$\d.# ]|x(?= ?\d)|\\times|\\cdot)+")


def stated_answer(text: str) -> str | None:
    """Return the answer after a text's last `Answer:` or "the answer is".

    Return None if there is no such statement, or if the reply goes on to correct it or to work further from it.
    """
    openings = list(_OPENING.finditer(text))[-_MAX_STATEMENTS:]
    for opening in reversed(openings):
        following_text = text[opening.end() : opening.end() + _MAX_CHARACTERS]
        if not _VERDICT.match(following_text):  # "the answer is correct" states no answer
            return opening_statement(following_text)
    return None


def opening_statement(text: str) -> str | None:
    """Return the answer at the start of a text, without the remark that follows it.

    Return None if that answer is only a step of the solution, or is taken back later. A second guess, as in
    `5, or maybe 6`, is not a remark, and stays in the answer.
    """
    bullets = _BULLETS.match(text)
    if bullets:
        return ", ".join(line[2:] for line in bullets[0].splitlines())

    text = without_bracketed_remarks(text)
    masked_text = _mask_formulas(text)
    remark_pattern = _REMARK_AFTER_SENTENCE if _FIRST_WORD.match(masked_text) else _REMARK_AFTER_FORMULA
    remark = remark_pattern.search(masked_text)
    end = remark.start() if remark else len(text)
    if _is_superseded(text[:end], text[end:]):
        return None

    statement = text[:end].strip(" *\r").removesuffix(".").rstrip("*")
    statement = _CIRCUMSTANCE.sub(r"\g<result>", statement)
    if _REPORTS_ONE_RESULT.match(text[: end + 1].rstrip()):
        statement += "."  # so that `is_prose` takes it for a sentence
    return _SECOND_GUESS.sub(" or", statement)


def without_bracketed_remarks(text: str) -> str:
    """Remove the remarks in brackets from a text, as from `57 (3 times 19)` and `57 (3*19)`.

    Brackets that are part of the answer stay, as in `2 (x + 1)` and `5 (cm)`.
    """
    brackets = list(_BRACKET.finditer(_mask_formulas(text)))
    for bracket in reversed(brackets):  # from the end, so that earlier positions stay valid
        start, end = bracket.span()
        line_before = text[max(start - 50, 0) : start].rpartition("\n")[2]
        if _is_remark(line_before, bracket):
            text = text[:start] + text[end:]
    return text


def _is_remark(preceding_text: str, bracket: re.Match[str]) -> bool:
    """Return whether a bracket only explains an answer, in words or by arithmetic, and is not a part of it.

    `preceding_text` is what stands before the bracket on its line.
    """
    content = bracket["content"]
    if _AWAITS_VALUE.search(preceding_text) or _BELONGS_TO_ANSWER.match(content):
        return False
    if _WORD.search(content):
        return True
    follows_number = bracket[0].startswith(" ") and _NUMBER_AND_UNIT.search(preceding_text)
    return bool(follows_number and _ARITHMETIC.fullmatch(content))


def _is_superseded(statement: str, following_text: str) -> bool:
    """Return whether the text after a stated answer corrects it, or continues a solution of which it was one step."""
    if _RETRACTION.search(following_text):
        return True
    if _RESULT_AHEAD.match(following_text) and _OPERATION.search(statement):
        return True
    admission = _ADMISSION.search(following_text)
    if admission and re.search(r"\d", following_text[admission.end() :]):
        return True

    if _SENTENCE.match(_mask_formulas(statement)):
        has_number_in_later_sentence = re.search(r"(?s)(?:[.\n]\s|\n).*\d", following_text)
        return bool(has_number_in_later_sentence)
    if not _CALCULATION.search(statement):
        return False
    derives_another_number = re.search(r"(?is)(?:\b(?:so|then|therefore|thus)\b|=).*\d", following_text)
    return bool(derives_another_number)


def _mask_formulas(text: str) -> str:
    """Replace each character of a text's LaTeX with `#`, so that no remark is found in it and positions are kept."""
    return _FORMULA.sub(lambda formula: "#" * len(formula[0]), text)
