"""The `choice` check, which finds the option of a multiple-choice question that a reply chooses."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from opsd.rewards.matching import is_correct, without_markup

_MAX_CHARACTERS = 400  # how much text is examined after a statement such as "the answer is"
_MAX_STATEMENTS = 20  # only the last statements of a reply are tried

# Emphasis, quotes and math delimiters, as around the letter in `**B**`, `_B_` and `\(B\)`.
_DECORATION = re.compile(r"[*`$\"]|\\[()\[\]]|(?<!\w)_++|(?<!_)_++(?!\w)")
# A letter and the text after it, as two groups: `B`, `(b)`, `Option B: red` or `B - red`.
_LABELLED = re.compile(r"(?i:option |choice )?[(\[]?([A-Za-z])(?:[)\].:、]++|$| -(?= )|(?= ))\s*+(.*)", re.DOTALL)
# The words that announce a choice, such as `The answer is `, `Final choice: `, `I'd pick ` or `\boxed{`.
_STATEMENT = re.compile(
    r"""(?: (?<!wrong\ )(?<!incorrect\ )
            (?: answer | \b(?:correct|right|best|final|closest|appropriate|likely|my)\ (?:option|choice|letter) )
            (?:\ to\ th\w+\ question)? (?:\ (?:is|(?:would|should|must|will)\ be)\b | \ ?[:=>\n-] | (?=\ \(?[A-Z]\b))
          | \bI(?:\ would|\ will|'d|'ll)?\ (?:choose|select|pick|go\ with)\b
          | \\boxed\ ?\{ | (?:答案|正确选项|正确的选项)(?:应该|应)?[是为:]? | (?<!不)选择?(?!项) )
        [\s:]*+""",
    re.IGNORECASE | re.VERBOSE,
)
# A letter at the start of a text, such as `B`, `(b)` or `option B`, but not that of `Both`, `B.C.` or `B = 2`.
_OPENING = re.compile(
    r"""\s*+ (?:(?i:option|choice|letter)\ |选项)? [(\[{']*+\ ?
        (?: (?P<small>[a-z]) (?= \ ?[)\]}<'] | [.,]?\ *+(?:\n|$) | \.\ )
          | (?P<capital>[A-Z]) (?![A-Za-z\d]|['\u2019=+^_-]\w|\.[A-Za-z]\.|\ [=+]) )
        \ ?[)\]}']*+""",
    re.VERBOSE,
)
# A capital that is the article or the pronoun, as in `A cat` and `I think`, but not in `A is right`.
_ARTICLE_OR_PRONOUN = re.compile(r"[AI] (?!(?:is|because|since|as|and|or|but|which)\b)[a-z\d]")
# A second letter right after the first, such as the ` or C` of `B or C`.
_SECOND_LETTER = re.compile(
    r"""(?: (?:\ ?(?:[,/&、和或]|\band\b|\bor\b)\ ?){1,2} | (?=\([A-Z]\)) )
        (?i:option\ )? \(?([A-Z])\)?+ (?= \ ?[^\w ] | \ ?$ | \ (?:and|or|are)\b )""",
    re.VERBOSE,
)
# The words after a letter that rule it out, such as ` is wrong` or ` cannot`.
_REJECTED = re.compile(
    r"[.:]? ?(?:(?:is|are|seems|would be) (?:also |clearly )?(?:wrong|incorrect|false|not)\b|(?:isn|can|doesn)'t|"
    r"cannot|does not|是?错|不)"
)
# The words after a letter that call it right, such as ` is correct` or ` would be the best`.
_ENDORSED = re.compile(
    r" ?(?:(?:is|seems|would be) (?:the )?(?:only |most )?(?:correct|right|best|answer|closest|appropriate)\b|是?正确)"
)
# The words before a letter that rule it out, such as `not ` or `rather than `.
_NEGATED = re.compile(r"(?:\bnot|n't|\bthan|\bunlike|不是|不选)(?: be)? ?$", re.IGNORECASE)
# A letter in running text: `option B`, `(B)`, `so B.` or the `B` of `B is correct`.
_MENTION = re.compile(
    r"""(?:\b(?i:option|choice):?\ |选项)\(?([A-Z])\)?(?![A-Za-z\d]) | (?<![A-Za-z\d])\(([A-Z])\)
      | (?:\b(?i:is|be|it's|think|so|therefore|thus|hence)[:,]?\ |[是为]\ ?)([A-Z])(?=[.,):](?!\w)|\ *+$)
      | (?<![A-Za-z\d])([A-Z])(?=\ is\ (?:the\ )?(?:correct|right|best|answer)\b)""",
    re.MULTILINE | re.VERBOSE,
)
# A letter that labels a line, as in `B. red` or `- (B)`, or that is alone on its line.
_LINE_LABEL = re.compile(r"^[ (-]*+([A-Z])(?:[.):]|[ \r]*+$)", re.MULTILINE)
# A word such as "therefore", after which a reply draws its conclusion.
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence)\b|所以|因此", re.IGNORECASE)


def options_named(reply: str, options: Sequence[str]) -> set[str]:
    """Return the letters of the options that the whole reply names, as `B`, as `red` or as `B. red`.

    `options` holds the options' texts in order, from A. The set is empty if the reply says anything else, and has
    several letters if several options have the reply's text.
    """
    text_by_letter = dict(zip(ascii_uppercase, options, strict=False))
    labelled = _LABELLED.fullmatch(_undecorated(reply))
    letter, remainder = labelled.groups() if labelled else ("", "")

    # An option's text can itself be a letter. A capital then means the label, and a small letter means that text.
    is_lone_letter = letter.upper() in text_by_letter and not remainder
    if is_lone_letter and (letter.isupper() or letter not in options):
        return {letter.upper()}

    named_by_text = {label for label, text in text_by_letter.items() if is_correct(reply, [text], relaxed=False)}
    if named_by_text:
        return named_by_text

    letter = letter.upper()
    if letter in text_by_letter and is_correct(remainder, [_undecorated(text_by_letter[letter])], relaxed=False):
        return {letter}
    return set()


def lone_letter(text: str) -> str | None:
    """Return the capital letter of a text that is only an option's label, such as `b` or `(B)`, and else None."""
    labelled = _LABELLED.fullmatch(_undecorated(text))
    if not labelled:
        return None
    letter, remainder = labelled.groups()
    return None if remainder else letter.upper()


def find_choice(reply: str, options: Sequence[str] = ()) -> str | None:
    """Return the letter of the option that a free-form reply chooses, or None if it chooses none or several.

    The last explicit statement, such as "the answer is B", decides. Without one, the letter that opens the reply does,
    and failing that, the only letter that the reply favours. If `options` is empty, any letter is valid.
    """
    text = _undecorated(reply)
    options = [_undecorated(option) for option in options]

    statements = list(_STATEMENT.finditer(text))[-_MAX_STATEMENTS:]
    for statement in reversed(statements):
        after_statement = text[statement.end() :]
        letters = _leading_letters(after_statement[:_MAX_CHARACTERS], options)
        if letters:
            return _single_letter(letters)

    # A reply that discusses each option in turn opens with A without choosing it.
    line_labels = _LINE_LABEL.findall(text)
    goes_through_options = line_labels[:2] == ["A", "B"]
    if not goes_through_options:
        letters = _leading_letters(text[:_MAX_CHARACTERS], options, follows_statement=False)
        if letters:
            return _single_letter(letters)

    valid_letters = set(_valid_letters(options))
    endorsed, favoured = _mentioned_letters(text, valid_letters)
    if endorsed:
        return _single_letter(endorsed)

    last_line = text.rpartition("\n")[2]
    ends_with_label = _LINE_LABEL.match(last_line) and (len(line_labels) == 1 or lone_letter(last_line))
    if ends_with_label:
        letters = _leading_letters(last_line[:_MAX_CHARACTERS], options)
        if letters:
            return _single_letter(letters)

    conclusion = _CONCLUSION.split(text)[-1]
    _, favoured_in_conclusion = _mentioned_letters(conclusion, valid_letters)
    return _single_letter(favoured_in_conclusion or favoured)


def _undecorated(text: str) -> str:
    """Strip Markdown and LaTeX decoration from a text and collapse its spaces, keeping the line breaks."""
    text = _DECORATION.sub("", without_markup(text))
    return re.sub(r"[^\S\n]+", " ", text).strip()


def _valid_letters(options: Sequence[str]) -> str:
    """Return the letters that label these options, or the whole alphabet if the options are not known."""
    return ascii_uppercase[: len(options)] if options else ascii_uppercase


def _single_letter(letters: set[str]) -> str | None:
    """Return the one letter of a set, or None if it has more or fewer: a reply that names several has not chosen."""
    return next(iter(letters)) if len(letters) == 1 else None


def _leading_letters(text: str, options: Sequence[str], follows_statement: bool = True) -> set[str]:
    """Return the letters of the options that a text begins by naming: one, two for `B or C`, or none.

    `follows_statement` is whether words such as "the answer is" came just before. Without them, a capital that runs on
    into a sentence, as in `B cells make`, is not a choice.
    """
    line = text.partition("\n")[0].partition("</answer>")[0]
    letters = options_named(line, options) or options_named(line.removesuffix(".").removesuffix("}"), options)
    if letters:
        return letters

    opening = _OPENING.match(text)
    if not opening:
        return set()
    # What looks like a label may be the start of an option's text, such as `E. coli`.
    for letter, option in zip(ascii_uppercase, options, strict=False):
        if len(option) > opening.end() + 1 and re.match(rf"{re.escape(option)}(?!\w)", text):
            return {letter}

    letter = (opening["small"] or opening["capital"]).upper()
    remainder = text[opening.end() :]
    if _ARTICLE_OR_PRONOUN.match(text) or _REJECTED.match(remainder) or letter not in _valid_letters(options):
        return set()
    runs_on = (
        opening[0] == f"{letter} "
        and not _ENDORSED.match(remainder)
        and not re.match(r"[\n(-]|because|since", remainder)
    )
    if runs_on and not follows_statement:
        return set()

    second_letter = _SECOND_LETTER.match(remainder.partition("\n")[0])
    return {letter, second_letter[1]} if second_letter else {letter}


def _mentioned_letters(text: str, valid_letters: set[str]) -> tuple[set[str], set[str]]:
    """Return the option letters that a text calls right, and all those that it mentions without ruling them out."""
    endorsed = set()
    favoured = set()
    for mention in _MENTION.finditer(text):
        letter = "".join(mention.groups(""))  # only one of the groups has matched
        start, end = mention.span()
        if letter not in valid_letters:
            continue
        if _REJECTED.match(text, end) or _NEGATED.search(text[max(0, start - 12) : start]):
            continue

        favoured.add(letter)
        second_letter = _SECOND_LETTER.match(text, end)
        ends_a_list = re.search(r"(?:and|or) $", text[max(0, start - 4) : start])  # the B of `A or B is right`
        if second_letter:
            favoured.add(second_letter[1])
        elif _ENDORSED.match(text, end) and not ends_a_list:
            endorsed.add(letter)
    return endorsed, favoured
