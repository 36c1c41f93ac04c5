"""Shortening of the long texts that a page shows."""

MAX_CHARACTERS = 4000  # of a prompt or an answer


def shortened(text: str, max_characters: int = MAX_CHARACTERS) -> str:
    """Cut the middle out of a text that is longer than `max_characters`, and note there how much is missing.

    The end is kept because a question, or the cause of an error, often comes last.
    """
    excess = len(text) - max_characters
    if excess <= 0:
        return text
    half = max_characters // 2
    return f"{text[:half]}\n[… {excess:,} characters …]\n{text[half + excess :]}"
