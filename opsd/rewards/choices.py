"""Which option of a multiple-choice question a reply chooses."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from opsd.rewards.matching import is_correct, without_markup

_LINE = 400  # characters that are read after a statement
_STATEMENTS = 20  # the last ones that are tried

_DECORATION = re.compile(r"[*`$\"]|\\[()\[\]]|(?<!\w)_++|(?<!_)_++(?!\w)")
_LABELLED = re.compile(r"(?i:option |choice )?[(\[]?([A-Za-z])(?:[)\].:、]++|$| -(?= )|(?= ))\s*+(.*)", re.DOTALL)
_STATEMENT = re.compile(
    r"""(?: (?<!wrong\ )(?<!incorrect\ )
            (?: answer | \b(?:correct|right|best|final|closest|appropriate|likely|my)\ (?:option|choice|letter) )
            (?:\ to\ th\w+\ question)? (?:\ (?:is|(?:would|should|must|will)\ be)\b | \ ?[:=>\n-] | (?=\ \(?[A-Z]\b))
          | \bI(?:\ would|\ will|'d|'ll)?\ (?:choose|select|pick|go\ with)\b
          | \\boxed\ ?\{ | (?:答案|正确选项|正确的选项)(?:应该|应)?[是为:]? | (?<!不)选择?(?!项) )
        [\s:]*+""",
    re.IGNORECASE | re.VERBOSE,
)
_OPENING = re.compile(
    r"""\s*+ (?:(?i:option|choice|letter)\ |选项)? [(\[{']*+\ ?
        (?: (?P<small>[a-z]) (?= \ ?[)\]}<'] | [.,]?\ *+(?:\n|$) | \.\ )
          | (?P<capital>[A-Z]) (?![A-Za-z\d]|['\u2019=+^_-]\w|\.[A-Za-z]\.|\ [=+]) )
        \ ?[)\]}']*+""",
    re.VERBOSE,
)
_A_WORD = re.compile(r"[AI] (?!(?:is|because|since|as|and|or|but|which)\b)[a-z\d]")  # the article, or the pronoun
_ANOTHER = re.compile(
    r"""(?: (?:\ ?(?:[,/&、和或]|\band\b|\bor\b)\ ?){1,2} | (?=\([A-Z]\)) )
        (?i:option\ )? \(?([A-Z])\)?+ (?= \ ?[^\w ] | \ ?$ | \ (?:and|or|are)\b )""",
    re.VERBOSE,
)
_REJECTED = re.compile(
    r"[.:]? ?(?:(?:is|are|seems|would be) (?:also |clearly )?(?:wrong|incorrect|false|not)\b|(?:isn|can|doesn)'t|"
    r"cannot|does not|是?错|不)"
)
_ENDORSED = re.compile(
    r" ?(?:(?:is|seems|would be) (?:the )?(?:only |most )?(?:correct|right|best|answer|closest|appropriate)\b|是?正确)"
)
_NEGATED = re.compile(r"(?:\bnot|n't|\bthan|\bunlike|不是|不选)(?: be)? ?$", re.IGNORECASE)
_MENTION = re.compile(
    r"""(?:\b(?i:option|choice):?\ |选项)\(?([A-Z])\)?(?![A-Za-z\d]) | (?<![A-Za-z\d])\(([A-Z])\)
      | (?:\b(?i:is|be|it's|think|so|therefore|thus|hence)[:,]?\ |[是为]\ ?)([A-Z])(?=[.,):](?!\w)|\ *+$)
      | (?<![A-Za-z\d])([A-Z])(?=\ is\ (?:the\ )?(?:correct|right|best|answer)\b)""",
    re.MULTILINE | re.VERBOSE,
)
_LINE_LABEL = re.compile(r"^[ (-]*+([A-Z])(?:[.):]|[ \r]*+$)", re.MULTILINE)
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence)\b|所以|因此", re.IGNORECASE)


def options_named(reply: str, options: Sequence[str]) -> set[str]:
    """The letters for which the whole reply stands: as `B`, as the option's text, or as both, `B. red`."""
    texts = dict(zip(ascii_uppercase, options, strict=False))
    labelled = _LABELLED.fullmatch(_bare(reply))
    letter, rest = labelled.groups() if labelled else ("", "")
    # An option's text can itself be a letter. A capital is then the letter, and a small one the text.
    if letter.upper() in texts and not rest and (letter.isupper() or letter not in options):
        return {letter.upper()}
    if by_text := {each for each, text in texts.items() if is_correct(reply, [text], relaxed=False)}:
        return by_text
    letter = letter.upper()
    agrees = letter in texts and is_correct(rest, [_bare(texts[letter])], relaxed=False)
    return {letter} if agrees else set()


def lone_letter(text: str) -> str | None:
    labelled = _LABELLED.fullmatch(_bare(text))
    return labelled[1].upper() if labelled and not labelled[2] else None


def choice_in(reply: str, options: Sequence[str] = ()) -> str | None:
    """The last stated answer, else the letter that opens the reply, else the only one that it favours."""
    text, options = _bare(reply), [_bare(option) for option in options]
    for statement in reversed(list(_STATEMENT.finditer(text))[-_STATEMENTS:]):
        if letters := _opening(text[statement.end() :][:_LINE], options):
            return _only(letters)
    labels = _LINE_LABEL.findall(text)
    goes_through_options = labels[:2] == ["A", "B"]
    if not goes_through_options and (letters := _opening(text[:_LINE], options, stated=False)):
        return _only(letters)
    valid = set(ascii_uppercase[: len(options) or None])
    endorsed, favoured = _mentions(text, valid)
    last_line = text.rpartition("\n")[2]
    stands_alone = _LINE_LABEL.match(last_line) and (len(labels) == 1 or lone_letter(last_line))
    closing = _opening(last_line[:_LINE], options) if stands_alone else set()
    return _only(endorsed or closing or _mentions(_CONCLUSION.split(text)[-1], valid)[1] or favoured)


def _bare(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _DECORATION.sub("", without_markup(text))).strip()


def _only(letters: set[str]) -> str | None:
    """A reply that names several has not chosen."""
    return next(iter(letters)) if len(letters) == 1 else None


def _opening(text: str, options: Sequence[str], stated: bool = True) -> set[str]:
    """The letters with which `text` begins."""
    line = text.partition("\n")[0].partition("</answer>")[0]
    if named := options_named(line, options) or options_named(line.removesuffix(".").removesuffix("}"), options):
        return named
    if not (found := _OPENING.match(text)):
        return set()
    for letter, option in zip(ascii_uppercase, options, strict=False):
        if len(option) > found.end() + 1 and re.match(rf"{re.escape(option)}(?!\w)", text):  # `E. coli`
            return {letter}
    letter, rest = (found["small"] or found["capital"]).upper(), text[found.end() :]
    runs_on = found[0] == f"{letter} " and not _ENDORSED.match(rest) and not re.match(r"[\n(-]|because|since", rest)
    if _A_WORD.match(text) or _REJECTED.match(rest) or (runs_on and not stated):
        return set()
    if letter not in ascii_uppercase[: len(options) or None]:
        return set()
    another = _ANOTHER.match(rest.partition("\n")[0])
    return {letter, another[1]} if another else {letter}


def _mentions(text: str, valid: set[str]) -> tuple[set[str], set[str]]:
    """The letters that are called right, and all that are not called wrong."""
    endorsed, favoured = set(), set()
    for found in _MENTION.finditer(text):
        letter, start, end = "".join(found.groups("")), found.start(), found.end()
        if letter in valid and not _REJECTED.match(text, end) and not _NEGATED.search(text[max(0, start - 12) : start]):
            favoured.add(letter)
            if another := _ANOTHER.match(text, end):
                favoured.add(another[1])
            elif _ENDORSED.match(text, end) and not re.search(r"(?:and|or) $", text[max(0, start - 4) : start]):
                endorsed.add(letter)
    return endorsed, favoured
