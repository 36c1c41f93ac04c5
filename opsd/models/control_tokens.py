"""Keeps a tokenizer's control tokens out of users' text and out of replies.

A special token that comes in a pair, such as <box> or <|box_start|>, is a tag: data and replies use those on purpose.
The others, and any that the chat template or the tokenizer's settings name, end turns or stand for media.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import normalizers, pre_tokenizers

# A noncharacter, which no text holds. Put inside a special token, it keeps the tokenizer from matching that token, and
# the normalizer deletes it afterwards. transformers' `split_special_tokens` does not reach all processors.
_BREAK = "\ufdd0"
# A token that is marked `normalized` is matched after that, so it needs a break that lasts until the pre-tokenizer.
_LATE_BREAK = "\ufdd1"
MARKUP = re.compile(r"[<\[◁]\S+[>\]▷]")  # the shape of a token that is no word and no white space


class ControlTokens:
    def __init__(self, tokenizer: Any, frame: str, placeholder_ids: Collection[int]) -> None:
        """`frame` is all that the chat template writes around a question. Changes `tokenizer` to delete the break."""
        added = tokenizer.added_tokens_decoder
        special = {token.content: number for number, token in added.items() if token.special}
        named = set(map(str, tokenizer.special_tokens_map.values()))
        tags = {text for text in special if _is_tag(text, special) and text not in named and text not in frame}
        self.ids = frozenset(number for text, number in special.items() if text not in tags) | set(placeholder_ids)
        texts = sorted((added[number].content for number in self.ids if number in added), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._backend = tokenizer.backend_tokenizer
        self._own_normalizer = self._backend.normalizer
        steps = [normalizers.Replace(_BREAK, ""), self._own_normalizer]
        self._backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        self.separator = _BREAK  # it keeps any added token from being matched, and gives no id
        self._own_pre_tokenizer = self._backend.pre_tokenizer
        normalized = [token.content for token in added.values() if token.normalized]
        self._matched_late = set(filter(MARKUP.fullmatch, normalized))
        if self._matched_late:
            self.separator = _LATE_BREAK
            steps = [pre_tokenizers.Split(_LATE_BREAK, "removed"), self._own_pre_tokenizer]
            self._backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, the tokenizer is as it was loaded, so that it can be saved."""
        normalizer = self._backend.normalizer
        pre_tokenizer = self._backend.pre_tokenizer
        self._backend.normalizer = self._own_normalizer
        self._backend.pre_tokenizer = self._own_pre_tokenizer
        try:
            yield
        finally:
            self._backend.normalizer = normalizer
            self._backend.pre_tokenizer = pre_tokenizer

    def occur_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def removed_from(self, text: str, kept: Collection[str] = ()) -> str:
        return self._pattern.sub(lambda found: found[0] if found[0] in kept else "", text)

    def escape(self, node: Any) -> Any:
        """A string, or messages or tools, with each control token changed so that it is read as its letters."""
        if isinstance(node, dict):
            return {self.escape(key): self.escape(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(self.escape, node))
        return self._pattern.sub(self._broken, node) if type(node) is str else node

    def _broken(self, found: re.Match[str]) -> str:
        token = found[0]
        return token[0] + (_LATE_BREAK if token in self._matched_late else _BREAK) + token[1:]


def _is_tag(text: str, special: Collection[str]) -> bool:
    if re.search("vision|image|video|audio|im_", text):
        return False
    partners = {text[0] + "/" + text[1:], text[0] + text[2:] if text[1:2] == "/" else text}
    for opening in ("start", "begin"):
        partners |= {text.replace(opening, "end"), text.replace("end", opening)}
    return any(each in special for each in partners - {text}) or re.fullmatch("</?(think|answer)>", text) is not None
