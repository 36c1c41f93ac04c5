"""The turns and images of a conversation, and each reply as a stream of text."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opsd.chatting.decoder import Decoder
from opsd.data import load_image, split_thought
from opsd.errors import UserError
from opsd.models import Family, decode_replies, encode
from opsd.types import FinishReason, ImageSlot, ImageSource, Message, Prompt, View

_REPLACEMENT = "\ufffd"  # what a character decodes to while some of its bytes are still to come


@dataclass(frozen=True)
class ChatReply:
    """A model's reply in a chat."""

    text: str
    cut_off_notice: str = ""  # a sentence, unless the reply ended by itself


class Conversation:
    """The history of a chat, and the images that go with its next question.

    It needs no weights until a reply is asked for, so a bad image or question is rejected before they load.
    """

    def __init__(self, family: Family, system: str | None, max_new_tokens: int) -> None:
        self._family = family
        self._max_new_tokens = max_new_tokens
        self._system_messages = () if system is None else (Message("system", (_require_utf8(system),)),)
        self.clear()

    def clear(self) -> None:
        """Forget all turns and images, except the system message."""
        self._history = View(self._system_messages, ())
        self._new_images: list[ImageSource] = []

    def add_image(self, path: Path) -> None:
        """Attach an image to the next question. Raise a `UserError` if it is unreadable or the model is text-only."""
        if "image" not in self._family.modalities:
            raise UserError(f"This is a text model, so it cannot be shown the image {path}.")
        path = path.expanduser()
        load_image(ImageSource(path))  # only to validate it
        # Each later turn encodes the image again, and its file may be gone by then.
        self._new_images.append(ImageSource(path.read_bytes()))

    def prompt_for(self, question: str) -> tuple[View, Prompt]:
        """Return the conversation with `question` appended, and its encoded prompt. The history is not changed.

        Raise a `UserError` if the prompt leaves no room in the context for a reply.
        """
        image_slots = [ImageSlot() for _ in self._new_images]
        turn = Message("user", (*image_slots, _require_utf8(question)))
        view = View((*self._history.messages, turn), (*self._history.images, *self._new_images))
        prompt = encode(self._family, view)
        context = self._family.context_length
        if len(prompt) >= context:
            has_earlier_turns = self._history.messages != self._system_messages
            advice = "Type /clear to start again." if has_earlier_turns else "Shorten it."
            raise UserError(
                f"The context is full: the prompt has {len(prompt)} tokens, and the model reads {context}. {advice}"
            )
        return view, prompt

    def ask(self, question: str, decoder: Decoder, show: Callable[[str], None]) -> ChatReply:
        """Generate the reply to `question`, pass its text to `show` piece by piece, and add both to the history.

        If Ctrl-C interrupts the reply, the part that was shown is added to the history.
        """
        view, prompt = self.prompt_for(question)
        tokens_left = self._family.context_length - len(prompt)
        shown = ""  # the text that has gone to `show`
        text = ""
        try:
            for trajectory in decoder.decode(prompt, min(tokens_left, self._max_new_tokens)):
                previous_text = text
                (text,) = decode_replies(self._family, view, prompt, [trajectory]).texts
                # A token can change the text of the one before, as when the two form a thinking tag. So only text that
                # has survived one more token is shown.
                stable_text = _common_prefix(previous_text, text).rstrip(_REPLACEMENT)
                if piece := _unshown_text(shown, stable_text):
                    shown = stable_text
                    show(piece)
        except KeyboardInterrupt:
            if shown:
                self._add_to_history(view, shown)
            raise

        show(_unshown_text(shown, text))
        self._add_to_history(view, text)
        if trajectory.finish_reason is not FinishReason.LENGTH:
            return ChatReply(text)
        limit = "the end of the model's context" if tokens_left <= self._max_new_tokens else "--max-new-tokens"
        return ChatReply(text, f"The reply was cut off after {len(trajectory.ids)} tokens, by {limit}.")

    def _add_to_history(self, view: View, reply: str) -> None:
        """Make `view`, which ends with the latest question, the history, and append the assistant's `reply`."""
        thought, words = split_thought(reply)
        self._history = View((*view.messages, Message("assistant", (words,), thought)), view.images)
        self._new_images = []


def _unshown_text(shown: str, text: str) -> str:
    """Return the part of `text` that comes after what it has in common with the text already `shown`."""
    return text.removeprefix(_common_prefix(shown, text))


def _common_prefix(first: str, second: str) -> str:
    """Return the longest string that both arguments start with."""
    while not second.startswith(first):
        first = first[:-1]
    return first


def _require_utf8(text: str) -> str:
    """Return `text`, or raise a `UserError` if it has undecodable bytes, which Python represents as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid UTF-8, at its character {error.start + 1}.") from None
    return text
