"""Finds the answer in a reply, or in a gold answer that is a worked solution."""

import re

from opsd.rewards.numerals import numbers_in, respell

_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{| (?P<bare>[^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\], ]|\\q?quad|\\text\{|\}|and|or){0,20}")
# GSM8K's last line. Above other text, only a number is an answer: anything else is a Markdown heading.
_AFTER_HASHES = re.compile(r"(?<!#)#### *+(?:([^\n]++)\s*+\Z|(-?[\d,.]*\d) *$)", re.MULTILINE)
_STATED = re.compile(r"(?:answer(?: is\b|\**:)|答案[是为:])[\s:*]*+", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"\\(?:text|mbox|math)\w*+ ?\{[^{}]*+\}|\\[A-Za-z]+|\b(?:sqrt|sin|cos|tan|log|ln|pi|mod|and|or)\b"
)
_PROSE = re.compile(r"(?<![\w{])[^\W\d_]{2,}+(?:[:,.]|\s++[\w$])|\d\s++[^\W\d_]{3}|[\u3040-\u9fff]")


def extract(text: str, rule: str | None) -> str | None:
    """`rule` is `reward.extract`. The last match counts, since a reply may think aloud first."""
    if not (rule and "think>" in rule):  # a pattern that names the tag has to see it
        text = text.rpartition("</think>")[2]
        if "<think>" in text:
            return None
    if rule is None:
        return text
    if rule == "boxed":
        return next(iter(_last_boxes(text)), None)
    if rule == "last_number":
        return next(reversed(numbers_in(text)), None)
    matches = list(re.finditer(rule, text, re.DOTALL))
    return matches[-1][1 if matches[-1].re.groups else 0] if matches else None


def gold_answer_in(answer: str, rule: str | None) -> str:
    """A gold answer may be short, or a worked solution in GSM8K's or the replies' own format."""
    if rule == "last_number":
        short = extract(answer, "boxed") or _after_hashes(answer) or answer
        numbers = numbers_in(short)
        # A formula such as `3-n` or `1, 2` is more than its last number.
        return numbers[-1] if numbers and is_prose(short) else without_unit(short)
    found = extract(answer, rule) or answer
    return found if "\\boxed" in found else _after_hashes(found) or found


def final_answer(text: str) -> str:
    """What a solution marks as its result, or else all of it. Boxes side by side are one answer of several parts."""
    if _BOX.search(text):
        return ", ".join(dict.fromkeys(reversed(_last_boxes(text))))
    _, tag, tagged = text.rpartition("<answer>")
    text = respell(tagged.partition("</answer>")[0] if tag else text)
    *before, after = _STATED.split(text)
    stated = after.partition("\n")[0].rstrip(" .*") if before else ""
    return _after_hashes(text) or (stated if re.search(r"\w", stated) and not is_prose(stated) else text)


def is_prose(text: str) -> bool:
    """Whether the text has words, and is not a bare formula."""
    return bool(_PROSE.search(_NOT_PROSE.sub("#", text)))


def without_unit(formula: str) -> str:
    """The number of `12 cm^2` or `3 + 4 = 7`. Any other formula stays as it is."""
    result = respell(re.split(r"(?<![<>!])=", formula)[-1]).strip(" $")
    numbers = numbers_in(result)
    is_measure = len(numbers) == 1 and re.match(
        rf"{re.escape(numbers[0])}(?:$| ?[°%]| [^\W\d]| ?\\text|[cmk][mg]\b)", result
    )
    return numbers[0] if is_measure else formula


def _after_hashes(text: str) -> str | None:
    return next((last or number for last, number in reversed(_AFTER_HASHES.findall(text))), None)


def _last_boxes(text: str) -> list[str]:
    """The last box's content, and then that of each box that stands right before it."""
    contents: list[str] = []
    limit = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        end = box.end() if box["bare"] else _closing_brace(text, box.end(), limit)
        if end is None or (contents and not _BETWEEN_BOXES.fullmatch(text, end, limit)):
            break
        contents.append(box["bare"] or text[box.end() : end])
        limit = box.start()
    return contents


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.start()
    return None
