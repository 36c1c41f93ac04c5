"""Tables of regular expressions that rewrite a text."""

import re
from collections.abc import Callable


def rewriter(*rules: tuple[str, str]) -> Callable[[str], str]:
    """Return a function that rewrites a text by applying each (pattern, replacement) rule in turn, with `re.sub`."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def rewrite(text: str) -> str:
        """Apply all of the rules to a text, in order."""
        for pattern, replacement in compiled:
            text = pattern.sub(replacement, text)
        return text

    return rewrite
