"""Comparison of two whole answers, in which each part of one must have an equal part in the other."""

import re
from dataclasses import replace
from decimal import Decimal

import sympy

from opsd.rewards.labels import Label
from opsd.rewards.mathematics.formulas import compact, match_in_any_order, match_in_order, same_formula
from opsd.rewards.mathematics.parsing import parse_formula
from opsd.rewards.mathematics.parts import (
    AnswerPart,
    ParsedAnswer,
    coordinates_of,
    has_number,
    has_variable,
    is_inequality,
    is_name,
    parse_answer,
)
from opsd.rewards.mathematics.values import are_far_apart
from opsd.rewards.words import WORD, without_words


def same_answer(gold: str, reply: str) -> bool:
    """Return whether two final answers are equal. Both must have their words marked as `⟦word⟧`."""
    if _same_parts(_parse_merging_alternatives(gold), _parse_merging_alternatives(reply)):
        return True

    # If only one of the two has words, that may be why they were split into different parts.
    gold_has_words = bool(WORD.search(gold))
    reply_has_words = bool(WORD.search(reply))
    if gold_has_words == reply_has_words:
        return False
    wordless_answer = reply if gold_has_words else gold
    if not wordless_answer:
        return False

    if has_variable(wordless_answer):  # a word of one may be a variable of the other, as in `5\text{ m}` and `5m`
        unmarked_gold = WORD.sub(r" \1 ", gold)
        unmarked_reply = WORD.sub(r" \1 ", reply)
        return _same_parts(_parse_merging_alternatives(unmarked_gold), _parse_merging_alternatives(unmarked_reply))

    # Units split `4 ft \times 12 ft` into two parts, while `4 \times 12` has only one.
    gold_label = Label.from_words(WORD.findall(gold))
    reply_label = Label.from_words(WORD.findall(reply))
    return gold_label.accepts(reply_label) and compact(without_words(gold)) == compact(without_words(reply))


def _parse_merging_alternatives(marked: str) -> ParsedAnswer:
    """Parse an answer and merge alternatives that are all equal, so `1/2 or 0.5` has one part and `1/2 or 2` two."""
    answer = parse_answer(marked)
    if answer.joiner == "or" and all(_same_part(answer.parts[0], part) for part in answer.parts[1:]):
        return replace(answer, parts=answer.parts[:1])
    return answer


def _same_parts(gold: ParsedAnswer, reply: ParsedAnswer) -> bool:
    """Return whether the parts of two answers can be paired off as equal, in order where their order matters."""
    if not (gold.parts and reply.parts):
        return False
    if len(gold.parts) != len(reply.parts):
        if gold.is_set or reply.is_set:
            return False
        return match_in_order(_flattened(gold), _flattened(reply), _same_part)

    # `x > 1 and x < 3` is not `x > 1 or x < 3`.
    joiners_differ = {gold.joiner, reply.joiner} == {"and", "or"}
    if joiners_differ and any(is_inequality(part.value) for part in gold.parts):
        return False

    # Where names or labels distinguish the parts, a reply must either keep their order or repeat those tags.
    tags = {(part.left_side, part.label) for part in gold.parts if part.left_side or part.words}
    if len(tags) > 1 or gold.is_ordered or reply.is_ordered:
        if match_in_order(gold.parts, reply.parts, _same_part):
            return True
        return match_in_any_order(gold.parts, reply.parts, _same_tagged_part)
    return match_in_any_order(gold.parts, reply.parts, _same_part)


def _flattened(answer: ParsedAnswer) -> list[AnswerPart]:
    """Return an answer's parts, with a lone tuple split into coordinates so that `(1, 2)` matches `x = 1, y = 2`."""
    return coordinates_of(answer.parts[0]) if len(answer.parts) == 1 else answer.parts


def _same_tagged_part(gold: AnswerPart, reply: AnswerPart) -> bool:
    """Return whether two parts are equal and both carry a name or a label, which shows that they belong together."""
    is_tagged_alike = bool(gold.left_side) == bool(reply.left_side) and bool(gold.words) == bool(reply.words)
    return bool(gold.left_side or gold.words) and is_tagged_alike and _same_part(gold, reply)


def _same_part(gold: AnswerPart, reply: AnswerPart) -> bool:
    """Return whether one part of a reply, such as `x = 5 cm`, agrees with a gold part in name, value and unit."""
    if not (gold.value and reply.value):
        return _same_words(gold, reply)
    if gold.left_side and reply.left_side and compact(gold.left_side) != compact(reply.left_side):
        # They may be one equation, rearranged.
        gold_equation = f"{gold.left_side} = {gold.value}"
        reply_equation = f"{reply.left_side} = {reply.value}"
        return gold.label.accepts(reply.label) and same_formula(gold_equation, reply_equation)

    # The reply `5` matches the gold answer `x = 5`, but not the gold answer `x + y = 5`.
    if gold.left_side and not reply.left_side and not is_name(gold.left_side):
        return False
    if reply.left_side and not gold.left_side and not _states_a_result(reply):
        return False
    if _is_hedging(reply) or _miscalculates(gold, reply):
        return False
    if _same_measure(gold, reply):
        return True

    # If only one of the two has an approximation, such as `≈ 1.41`, it may match the other's value.
    has_one_approximation = bool(gold.approximation) != bool(reply.approximation)
    return has_one_approximation and _same_measure(gold.approximation or gold, reply.approximation or reply)


def _same_words(gold: AnswerPart, reply: AnswerPart) -> bool:
    """Return whether two parts, of which one has only words, are the same text but for case and a plural s."""
    gold_text = "".join(gold.words) + gold.value
    reply_text = "".join(reply.words) + reply.value
    return gold_text.casefold().removesuffix("s") == reply_text.casefold().removesuffix("s")


def _same_measure(gold: AnswerPart, reply: AnswerPart) -> bool:
    """Return whether two parts have compatible units and equal values, where `40%` also equals `0.4`."""
    if not gold.label.accepts(reply.label):
        return False
    if same_formula(gold.value, reply.value):
        return True
    return gold.label.unit != reply.label.unit and same_formula(_without_percent(gold), _without_percent(reply))


def _without_percent(part: AnswerPart) -> str:
    """Return a part's value as LaTeX, divided by 100 if its unit is percent."""
    if part.label.unit != ("percent",):
        return part.value
    if re.fullmatch(r"-?\d*\.?\d+", part.value):
        return f"{Decimal(part.value + 'e-2'):f}"
    return rf"\frac{{{part.value}}}{{100}}"


def _is_hedging(reply: AnswerPart) -> bool:
    """Return whether a part's approximation is so far from its value that it is a second guess, as in `5 ≈ 7`."""
    rounded = reply.approximation
    if rounded is None or rounded.label.unit not in (reply.label.unit, ("percent",)):
        return False
    exact_form = parse_formula(_without_percent(reply))
    rounded_form = parse_formula(_without_percent(rounded))
    are_expressions = isinstance(exact_form, sympy.Expr) and isinstance(rounded_form, sympy.Expr)
    return are_expressions and are_far_apart(exact_form, rounded_form)


def _states_a_result(reply: AnswerPart) -> bool:
    """Return whether the right side of a reply's equation is its result, as in `a + b = 7` but not in `2x = 10`.

    That holds if the left side has no number, or if the equation is an identity.
    """
    return not has_number(reply.left_side) or same_formula(reply.left_side, reply.value)


def _miscalculates(gold: AnswerPart, reply: AnswerPart) -> bool:
    r"""Return whether the reply reaches its value by a calculation that is false and unlike the gold answer's.

    This applies only if both show a calculation, as `\log_2 32 = 5` does.
    """
    if not (gold.calculation and reply.calculation):
        return False
    return not (same_formula(gold.calculation, reply.calculation) or same_formula(reply.value, reply.calculation))
