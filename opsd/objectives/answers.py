"""Reads an answer, a choice or a click out of a reply."""

import re

from opsd.types import Box

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_POINT = re.compile(rf"[(\[]\s*({_NUMBER})\s*,\s*({_NUMBER})\s*[)\]]")
_LAST_NUMBER = re.compile(r"(?<![\w.])-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?")
_LONE_CHOICE = re.compile(r"[\s*(\[]*([A-Za-z])[\s*)\].]*$|[\s*(\[]*([A-Z])[*)\].:]")
_STATED_CHOICE = re.compile(r"(?i:answer|option|choice)(?: is)?[\s:*(\[]+([A-Z])\b")


def extract(text: str, rule: str | None) -> str | None:
    """`rule` is `reward.extract`. The last match counts, since a reply may think aloud first."""
    if rule is None:
        return text
    if rule == "boxed":
        return _last_boxed(text)
    pattern = _LAST_NUMBER if rule == "last_number" else re.compile(rule, re.DOTALL)
    matches = list(pattern.finditer(text))
    return matches[-1][1 if pattern.groups else 0] if matches else None


def choice_in(text: str) -> str | None:
    """The letter of `B`, `(b)`, `B. Paris` or `The answer is B`. The article of `A dog` is none."""
    if stated := _STATED_CHOICE.findall(text):
        return str(stated[-1])
    lone = _LONE_CHOICE.match(text)
    return (lone[1] or lone[2]).upper() if lone else None


def point_in(text: str) -> tuple[float, float] | None:
    """Of `(x,y)` or `<point>[[x,y]]</point>`. A reply with several has not chosen."""
    points = {(float(x), float(y)) for x, y in _POINT.findall(text)}
    return points.pop() if len(points) == 1 else None


def box_in(text: str) -> Box | None:
    """Of `(l,t,r,b)`, `(l,t),(r,b)` or `<box>[[l,t,r,b]]</box>`."""
    edges = [float(number) for number in re.findall(_NUMBER, text)]
    return (edges[0], edges[1], edges[2], edges[3]) if len(edges) == 4 else None


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return None
