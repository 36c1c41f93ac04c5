"""Bounds the texts that a page shows."""

MOST_CHARACTERS = 4000  # of a prompt or an answer


def shortened(text: str, most_characters: int = MOST_CHARACTERS) -> str:
    """Cut a long text in the middle, since a question, or the cause of an error, is often last."""
    excess = len(text) - most_characters
    if excess <= 0:
        return text
    half = most_characters // 2
    return f"{text[:half]}\n[… {excess:,} characters …]\n{text[half + excess :]}"
