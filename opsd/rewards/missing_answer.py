"""The error by which a row that has no gold answer is told from one whose answer is malformed."""

from opsd.errors import UserError


class MissingAnswer(UserError):
    """The row has nothing that its check could compare a reply with."""
