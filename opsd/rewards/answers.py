"""Extraction of the final answer from a reply, or from a gold answer that is a worked solution.

A "marked" text has each of its words between `⟦` and `⟧`, which separates them from formulas. See `words.py`.
"""

import re
from typing import NamedTuple

from opsd.rewards.endings import last_formula, last_number
from opsd.rewards.numerals import plain_characters
from opsd.rewards.statements import opening_statement, stated_answer, without_bracketed_remarks
from opsd.rewards.words import as_latex, is_prose, mark_words, without_words

# The opening of a box, `\boxed{` or `\fbox{`, or all of a box without braces, such as `\boxed 5`.
_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{| (?P<bare>[^\s$]+))")
# A brace, or an escaped character such as `\{`, which is matched so that it does not count as a brace.
_BRACE = re.compile(r"\\.|[{}]")
# One piece of spacing or punctuation, such as a space, `$`, `\,` or `\quad`.
_LAYOUT = r"(?:[\s$,;}]|\\[()\[\], ;]|\\q?quad|\\text\{)"
# The text between two boxes that form one answer, such as ` or x = ` in `\boxed{1} or x = \boxed{2}`. It is layout,
# then perhaps a unit with "and" or "or maybe", then perhaps the name of the next value.
_BETWEEN_BOXES = re.compile(
    rf"""{_LAYOUT}{{0,20}}+
        (?: (?:[a-z]{{1,12}}{_LAYOUT}{{1,20}}+)? (?:and|or(?:\ [a-z]{{2,12}}){{0,3}}) {_LAYOUT}{{0,20}}+ )?
        (?: (?<=[\s$(,])[A-Za-z](?:_\w)?\ ?=\ ? )?""",
    re.VERBOSE,
)
# GSM8K's last line, such as `#### 72`. If more text follows, only a number counts as an answer, because anything else
# is a Markdown heading.
_AFTER_HASHES = re.compile(r"(?<!#)#### *+(?:([^\n]++)\s*+\Z|(-?[\d,.]*\d) *$)", re.MULTILINE)
# A JSON field such as `"answer": "B"` or `"final_answer": 42`.
_JSON_ANSWER = re.compile(r'"(?:final_)?answer": *+(?:"([^"\n]*+)"|(-?\d[\d.]*+)(?=\s*+[,}]))')
# The suffix of a number, such as the `k` of `5k` or the `\text{ cm}` of `5\text{ cm}`.
_SCALE_AND_UNIT = re.compile(r"(?<=\d)(?:\\times 10\^\{\+\d+\}|[kKMB]|bn)?(?:\\text\{[^{}]*\})?$")
_MAX_MARKED_CHARACTERS = 4000  # words are marked only in this much of a solution's end


class _Box(NamedTuple):
    r"""The content of one `\boxed{}`, and the text that follows it."""

    content: str
    gap: str  # the text up to the next box


def extract(text: str, rule: str | None) -> str | None:
    """Extract the answer from a reply, by the rule that `reward.extract` sets.

    Everything up to the last `</think>` is dropped first. If the rule matches several times, the last match counts,
    since a reply may think aloud before it answers.

    Args:
        text: The reply.
        rule: `"boxed"`, `"last_number"`, a regular expression, or None to keep the whole text. If the expression has
            groups, the first group is the answer.

    Returns:
        The answer, or None if the rule matches nothing or the reply never closes its `<think>`.
    """
    rule_needs_thinking = rule and "think>" in rule  # a pattern that names the tag has to see it
    if not rule_needs_thinking:
        text = text.rpartition("</think>")[2]
        if "<think>" in text:
            return None

    if rule is None:
        return text
    if rule == "boxed":
        boxes = _last_boxes(text)
        return boxes[-1].content if boxes else None
    if rule == "last_number":
        return last_number(marked_answer(text)) or last_number(_marked_ending(text))
    matches = list(re.finditer(rule, text, re.DOTALL))
    if not matches:
        return None
    last_match = matches[-1]
    return last_match[1] if last_match.re.groups else last_match[0]


def extract_gold_answer(answer: str, rule: str | None) -> str:
    """Extract the result from a gold answer, which may be short already or a whole worked solution.

    `rule` is the setting `reward.extract`. A gold answer that it does not match is kept, or cut to its `####` line.
    """
    if rule == "last_number":
        return _gold_number(answer)
    extracted = extract(answer, rule) or answer
    if "\\boxed" in extracted:
        return extracted
    return _after_hashes(extracted) or extracted


def without_unit(number: str) -> str:
    """Strip the unit and the scale from a result of `last_number`, for benchmark metrics that expect bare digits."""
    return _SCALE_AND_UNIT.sub("", number)


def final_answer(text: str) -> str:
    r"""Return the part of a solution that it presents as its result, or the whole text if it presents none.

    The result is looked for in `\boxed{}`, then in `<answer>` tags, a JSON `"answer"` field, GSM8K's `####` line and a
    statement such as "the answer is". Boxes that stand side by side count as one answer.
    """
    if _BOX.search(text):
        return _joined_boxes(text)

    _, answer_tag, after_tag = text.rpartition("<answer>")
    if answer_tag:
        text = after_tag.partition("</answer>")[0].strip()

    json_answers = _JSON_ANSWER.findall(text)
    if json_answers and text.rstrip("` \r\n").endswith("}"):  # JSON that other text follows is only an example
        # Only one of the two groups, the string or the number, has matched.
        text = "".join(json_answers[-1]).replace("\\\\", "\\")

    text = plain_characters(text)
    after_hashes = _after_hashes(text)
    text = after_hashes or text

    statement = stated_answer(text)
    is_one_line_answer = (after_hashes or answer_tag) and "\n" not in text
    if not statement and is_one_line_answer:
        statement = opening_statement(text)
    return statement or without_bracketed_remarks(text)


def marked_result(solution: str) -> str:
    """Return a solution's final answer with its words marked, cut to its last formula if it is unboxed prose."""
    marked = marked_answer(solution)
    if not _BOX.search(solution) and is_prose(marked):
        return last_formula(marked) or marked
    return marked


def marked_answer(solution: str) -> str:
    """Return a solution's whole final answer, with each word marked as `⟦word⟧`.

    A very long boxed answer is returned unmarked.
    """
    answer = final_answer(solution)
    if not _BOX.search(solution):
        return _marked_ending(answer)
    return mark_words(answer) if len(answer) <= _MAX_MARKED_CHARACTERS else answer


def _marked_ending(text: str) -> str:
    """Convert plain text to LaTeX, and return its end with each word marked as `⟦word⟧`."""
    return mark_words(as_latex(text)[-_MAX_MARKED_CHARACTERS:])


def _gold_number(answer: str) -> str:
    """Return the number that a gold answer gives, for the `last_number` rule.

    That works for a worked solution, for `12 cm^2` and for `3 + 4 = 7`. A formula such as `3-n` is returned whole.
    """
    marked = marked_answer(answer)
    number = last_number(marked)
    if number is None:
        return final_answer(answer)

    sides = re.split(r"(?<![<>!])=", marked)  # at `=`, but not at `<=`, `>=` or `!=`
    bare_result = _digits_and_symbols(without_words(sides[-1]))
    bare_number = _digits_and_symbols(without_words(mark_words(number)))
    is_only_number = bare_result == bare_number
    return number if is_only_number or is_prose(marked) else final_answer(answer)


def _digits_and_symbols(formula: str) -> str:
    """Strip spaces, currency, percent and degree signs, and a final full stop from a formula."""
    return re.sub(r"[\s$€£¥₹₩%°]|\.$", "", formula)


def _after_hashes(text: str) -> str | None:
    """Return the answer on the last `#### answer` line, as GSM8K writes it, or None if there is no such line."""
    matches = _AFTER_HASHES.findall(text)
    return "".join(matches[-1]) if matches else None


def _joined_boxes(text: str) -> str:
    """Join the distinct contents of a text's final boxes, with "or" if the text has it between them, else commas."""
    boxes = _last_boxes(text)
    are_alternatives = any(re.search(r"\bor\b", box.gap) for box in boxes[:-1])
    joiner = " or " if are_alternatives else ", "
    distinct_contents = dict.fromkeys(box.content for box in boxes)
    return joiner.join(distinct_contents)


def _last_boxes(text: str) -> list[_Box]:
    r"""Return the last `\boxed{}` of a text and the boxes directly before it, in the order that they are written.

    The list is empty if there is no box, or if the last one is never closed.
    """
    boxes: list[_Box] = []
    next_box_start = len(text)
    for opening in reversed(list(_BOX.finditer(text))):
        end = opening.end() if opening["bare"] else _closing_brace(text, opening.end(), next_box_start)
        if end is None:
            break
        if boxes and not _BETWEEN_BOXES.fullmatch(text, end, next_box_start):
            break
        content = opening["bare"] or text[opening.end() : end]
        boxes.append(_Box(content, gap=text[end:next_box_start]))
        next_box_start = opening.start()
    return boxes[::-1]


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    """Return the index of the `}` that closes the brace just before `start`, or None if none does before `limit`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return brace.start()
    return None
