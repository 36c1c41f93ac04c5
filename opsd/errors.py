"""The errors that the command line prints without a traceback, and helpers that word their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(Exception):
    """A mistake that you can fix, such as a bad setting, a bad row or a plug-in that fails.

    The message names the setting, or the file and row. The command line prints it without a traceback, and exits with
    status 1.
    """


class SharedError(UserError):
    """A `UserError` that every rank raises at the same point, so that they can still save a checkpoint."""


class SharedOutOfMemory(SharedError):
    """An out-of-memory error that every rank raises, with the allocator's message.

    `explain_memory` adds the phase of the run, and the settings to change.
    """


@contextmanager
def blame(origin: str, mark: str = ":") -> Iterator[None]:
    """Prefix the message of any `UserError` from the block with `origin`, such as a row's file and line, and `mark`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}{mark} {error}") from None


@contextmanager
def as_user_error(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's error inside the block into a `UserError` that reads "PREFIX: its first line".

    Only the exception types in `kinds` are caught. Without any, every `Exception` is, since some file readers raise a
    bare one. Out-of-memory errors always pass through.
    """
    try:
        yield
    except kinds or Exception as error:  # noqa: B030
        if is_out_of_memory(error):
            raise
        raise UserError(f"{prefix}: {first_line(error)}") from None


def as_plain_text(message: str) -> str:
    """Escape the control characters in a message, so that quoted text of users and models is safe in a terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], message)  # the slice drops the quotes


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """Return the valid name of which `name` is probably a misspelling, ignoring case.

    Return None if none is close, since a far-fetched suggestion would send the user the wrong way.
    """
    by_folded_name = {candidate.casefold(): candidate for candidate in valid}
    matches = difflib.get_close_matches(name.casefold(), by_folded_name, n=1, cutoff=0.72)
    return by_folded_name[matches[0]] if matches else None


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Return " Did you mean X?" to append to an error about `name`, or "" if no valid name is close to it."""
    suggestion = nearest(name, valid)
    return f" Did you mean {suggestion}?" if suggestion else ""


def first_line(error: BaseException) -> str:
    """Return the first non-blank line of an error's message, or else its type's name.

    Libraries often follow that line with pages of advice.
    """
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error reports that the host or a device ran out of memory.

    The message is checked, since the CPU's allocator and CUDA's libraries raise a plain `RuntimeError`.
    """
    message = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message
