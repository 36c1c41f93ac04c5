"""The error that distinguishes a row with no gold answer from one whose gold answer is malformed."""

from opsd.errors import UserError


class MissingAnswer(UserError):
    """The error for a row that has nothing with which its answer check could compare a reply."""
