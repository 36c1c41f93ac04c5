"""Extraction of the fenced code blocks of a reply, including those that break Markdown's rules."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from opsd.rewards.code.syntax import parses

# A fence's language tag for Python, such as `python`, `py` or `Python3`.
_PYTHON_TAG = r"(?i:py(?:thon|py)?[23]?)"
# An opening fence such as ```python, in one of three places: on a line of its own, at the end of a line of prose, or
# with the code on the same line.
_OPENING = re.compile(
    rf"""
      ^(?P<margin>[ \t]*+)(?P<fence>`{{3,}}+|~{{3,}}+)[ \t]*+(?P<tag>[\w+\#-]*+)[^\n`=(]*+(?:\w*+=[^\n`]*+)?\n
    | (?<![`~])(?P<late_fence>`{{3,}}+|~{{3}}(?={_PYTHON_TAG}))[ \t]*+(?P<late_tag>[\w+\#-]*+)[ \t]*+\n  # after words
    | (?<!`)(?P<inline_fence>`{{3,}}+)(?P<inline_tag>{_PYTHON_TAG})[ \t]++(?=[^\n`]*[(=:])  # with code on its line
    """,
    re.MULTILINE | re.VERBOSE,
)
# The rest of a line after a fence that opens a new block, such as `python`.
_REOPENING = re.compile(rf"{_PYTHON_TAG}[ \t]*\n")
_FENCES_IN_STRINGS = 16  # how many fences are considered as the end of one block


@dataclass(frozen=True)
class Block:
    """A block of code from a reply, with its fence's language tag and whether a closing fence was found."""

    code: str
    tag: str = ""
    is_closed: bool = True

    @property
    def is_tagged_python(self) -> bool:
        """Whether the fence names Python as the block's language."""
        return bool(re.fullmatch(_PYTHON_TAG, self.tag))


def fenced_blocks(reply: str) -> Iterator[Block]:
    """Yield the fenced blocks of a reply in order. A block that is never closed runs to the reply's end."""
    position = 0
    while opening := _OPENING.search(reply, position):
        fence = opening["fence"] or opening["late_fence"] or opening["inline_fence"]
        tag = opening["tag"] or opening["late_tag"] or opening["inline_tag"] or ""
        closing = _closing_fence(reply, opening.end(), fence)
        end = closing.start() if closing else len(reply)
        code = reply[opening.end() : end]
        yield Block(_without_margin(code, opening["margin"] or ""), tag, is_closed=closing is not None)
        if closing is None:
            return
        # A fence with a language opens the next block, and the one before it was never closed.
        position = closing.start() if _REOPENING.match(reply, closing.end()) else closing.end()


def _closing_fence(reply: str, start: int, fence: str) -> re.Match[str] | None:
    """Find the fence that closes the block whose code begins at `start`, or return None if there is none.

    A fence inside a Python string or comment is skipped. If the code does not parse, the first fence that starts a line
    is chosen, or else the first of all.
    """
    pattern = re.compile(f"{fence}{fence[0]}*+")  # at least as long as the opening fence
    candidates = list(islice(pattern.finditer(reply, start), _FENCES_IN_STRINGS))
    for candidate in candidates:
        code = textwrap.dedent(reply[start : candidate.start()])
        # Code cut inside a string does not parse, and code cut inside a comment still parses with the fence added.
        if parses(code) and not parses(code + fence + "`"):
            return candidate
    for candidate in candidates:
        if _starts_line(reply, candidate.start()):
            return candidate
    return candidates[0] if candidates else None


def _starts_line(text: str, position: int) -> bool:
    """Return whether only white space precedes a position on its line."""
    line_start = text.rfind("\n", 0, position) + 1
    return not text[line_start:position].strip()


def _without_margin(code: str, margin: str) -> str:
    """Remove a fence's indentation, `margin`, from each line of its code that starts with it."""
    return "\n".join(line.removeprefix(margin) for line in code.split("\n"))
