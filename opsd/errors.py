"""Errors that the command line prints as one message, without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(Exception):
    """Something that the user can mend. The message names the setting, or the file and row."""


class SharedError(UserError):
    """A `UserError` that every rank raises at the same point, so that they can still save a checkpoint."""


class SharedOutOfMemory(SharedError):
    """In the allocator's words. `explain_memory` adds the phase, and what to change."""


@contextmanager
def blame(origin: str, mark: str = ":") -> Iterator[None]:
    """Puts a row's file and line in front of any `UserError` raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}{mark} {error}") from None


@contextmanager
def as_user_error(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Rewords a library's error. Without `kinds` it takes any, since some readers raise a bare `Exception`."""
    try:
        yield
    except kinds or Exception as error:  # noqa: B030
        if is_out_of_memory(error):
            raise
        raise UserError(f"{prefix}: {first_line(error)}") from None


def as_plain_text(message: str) -> str:
    """Escapes control characters, since messages quote users' and models' text to a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that `name` could be a slip for. A far one would send the user the wrong way."""
    folded = {each.casefold(): each for each in valid}
    return next((folded[each] for each in difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.72)), None)


def nearest_hint(name: str, valid: Iterable[str]) -> str:
    return f" Did you mean {found}?" if (found := nearest(name, valid)) else ""


def first_line(error: BaseException) -> str:
    """A library's error, without the pages of advice that follow it."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """By its words, since the CPU's allocator and CUDA's own libraries raise a plain RuntimeError."""
    words = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in words or "can't allocate memory" in words
