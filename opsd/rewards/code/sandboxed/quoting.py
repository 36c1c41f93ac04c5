"""Shortening of the texts that feedback quotes, so that the feedback fits in a teacher's prompt."""

QUOTED_CHARACTERS = 300


def quoted(text: str) -> str:
    """Strip a text and cut it to `QUOTED_CHARACTERS` for feedback. An empty text becomes "(nothing)"."""
    text = text.strip()
    if len(text) > QUOTED_CHARACTERS:
        return f"{text[:QUOTED_CHARACTERS]} …"
    return text or "(nothing)"
