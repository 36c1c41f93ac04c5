"""Keeping a tokenizer's control tokens out of users' text and out of decoded replies.

A special token that comes in a pair, such as <box> or <|box_start|>, is a tag: data and replies use those on purpose.
The other special tokens, and any that the chat template or the tokenizer's settings name, are control tokens. They
end turns or stand for media.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import normalizers, pre_tokenizers

# A Unicode noncharacter, which occurs in no real text. Inside a special token, it keeps the tokenizer from matching the
# token, and the normalizer deletes it afterwards. transformers' `split_special_tokens` does not reach all processors.
_BREAK = "\ufdd0"
# A token that is marked `normalized` is matched after the normalizer, so its break must last until the pre-tokenizer.
_LATE_BREAK = "\ufdd1"
MARKUP = re.compile(r"[<\[◁]\S+[>\]▷]")  # a token in brackets, as opposed to a word or white space


class ControlTokens:
    """A tokenizer's control tokens, such as <|im_end|>, with methods to escape them in text and to remove them.

    Attributes:
        ids: The ids of the control tokens, including the placeholders for media.
        separator: A character that produces no token, and prevents any added token from being matched across it.
    """

    def __init__(self, tokenizer: Any, rendered_question: str, placeholder_ids: Collection[int]) -> None:
        """Find the control tokens, and change `tokenizer` in place so that it deletes the characters that escape them.

        Args:
            tokenizer: The model's tokenizer.
            rendered_question: A trivial question in the chat template. All special tokens in it are control tokens.
            placeholder_ids: The ids that stand for media.
        """
        added_tokens = tokenizer.added_tokens_decoder
        self.ids = _special_control_ids(tokenizer, rendered_question) | set(placeholder_ids)
        texts = [added_tokens[token_id].content for token_id in self.ids if token_id in added_tokens]
        texts.sort(key=len, reverse=True)  # so that the longest match wins
        self._pattern = re.compile("|".join(re.escape(text) for text in texts) or "(?!)")

        self._backend = tokenizer.backend_tokenizer
        self._original_normalizer = self._backend.normalizer
        steps = [normalizers.Replace(_BREAK, ""), self._original_normalizer]
        self._backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.separator = _BREAK

        self._original_pre_tokenizer = self._backend.pre_tokenizer
        self._normalized_markup = {
            token.content for token in added_tokens.values() if token.normalized and MARKUP.fullmatch(token.content)
        }
        if self._normalized_markup:
            self.separator = _LATE_BREAK
            steps = [pre_tokenizers.Split(_LATE_BREAK, "removed"), self._original_pre_tokenizer]
            self._backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

    @contextmanager
    def original_tokenizer(self) -> Iterator[None]:
        """Temporarily restore the original normalizer and pre-tokenizer, so that the tokenizer can be saved."""
        normalizer = self._backend.normalizer
        pre_tokenizer = self._backend.pre_tokenizer
        self._backend.normalizer = self._original_normalizer
        self._backend.pre_tokenizer = self._original_pre_tokenizer
        try:
            yield
        finally:
            self._backend.normalizer = normalizer
            self._backend.pre_tokenizer = pre_tokenizer

    def occur_in(self, text: str) -> bool:
        """Return whether `text` contains a control token."""
        return self._pattern.search(text) is not None

    def removed_from(self, text: str, exceptions: Collection[str] = ()) -> str:
        """Return `text` without its control tokens, apart from those in `exceptions`."""
        return self._pattern.sub(lambda match: match[0] if match[0] in exceptions else "", text)

    def escape(self, value: Any) -> Any:
        """Escape the control tokens in a string, so that they are tokenized as ordinary characters.

        Lists and dictionaries, such as messages and tool schemas, are escaped recursively. Other values are unchanged.
        """
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if type(value) is str:
            return self._pattern.sub(self._insert_break, value)
        return value

    def _insert_break(self, match: re.Match[str]) -> str:
        """Return the matched control token with an invisible break character after its first character."""
        token = match[0]
        break_character = _LATE_BREAK if token in self._normalized_markup else _BREAK
        return token[0] + break_character + token[1:]


def _special_control_ids(tokenizer: Any, rendered_question: str) -> frozenset[int]:
    """Return the ids of a tokenizer's special tokens, except for paired tags that data may use, such as <box>.

    A tag counts as a control token all the same if the tokenizer's settings or `rendered_question` contain it.
    """
    added_tokens = tokenizer.added_tokens_decoder
    special_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.special}
    named_tokens = {str(token) for token in tokenizer.special_tokens_map.values()}

    control_ids = []
    for text, token_id in special_ids.items():
        if not _is_tag(text, special_ids) or text in named_tokens or text in rendered_question:
            control_ids.append(token_id)
    return frozenset(control_ids)


def _is_tag(text: str, special_tokens: Collection[str]) -> bool:
    """Return whether a special token is a tag: <think>, <answer>, or half of an opening and closing pair.

    Pairs that delimit media or turns, such as <|vision_start|> and <|im_start|>, do not count.
    """
    if re.search("vision|image|video|audio|im_", text):
        return False
    if re.fullmatch("</?(think|answer)>", text):
        return True

    partners = {text[0] + "/" + text[1:]}  # </box> for <box>
    if text[1:2] == "/":
        partners.add(text[0] + text[2:])  # <box> for </box>
    for opening in ("start", "begin"):
        partners |= {text.replace(opening, "end"), text.replace("end", opening)}
    return any(partner in special_tokens for partner in partners - {text})
