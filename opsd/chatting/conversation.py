"""The turns and images of a conversation, and each reply as a stream of text."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opsd.chatting.decoder import Decoder
from opsd.data import load_image, split_thought
from opsd.errors import UserError
from opsd.models import Family, encode, read_replies
from opsd.types import FinishReason, ImageSlot, ImageSource, Message, Prompt, View

_REPLACEMENT = "\ufffd"  # what a character decodes to while some of its bytes are still to come


@dataclass(frozen=True)
class Reply:
    text: str
    why_cut_off: str = ""  # a sentence, unless the reply ended by itself


class Conversation:
    """It needs no weights until a reply is asked for, so that a bad image or question is refused at once."""

    def __init__(self, family: Family, system: str | None, max_new_tokens: int) -> None:
        self._family = family
        self._max_new_tokens = max_new_tokens
        self._opening = () if system is None else (Message("system", (_checked(system),)),)
        self.clear()

    def clear(self) -> None:
        """Forget all but the system turn."""
        self._history = View(self._opening, ())
        self._new_images: list[ImageSource] = []

    def add_image(self, path: Path) -> None:
        """Show an image with the next question."""
        if "image" not in self._family.takes:
            raise UserError(f"This is a text model, so it cannot be shown the image {path}.")
        path = path.expanduser()
        load_image(ImageSource(path))
        # Each later turn encodes the image again, and its file may be gone by then.
        self._new_images.append(ImageSource(path.read_bytes()))

    def prompt_for(self, question: str) -> tuple[View, Prompt]:
        """Return the conversation with one more question, and its prompt. Refuse one that leaves no room to reply."""
        turn = Message("user", (*(ImageSlot() for _ in self._new_images), _checked(question)))
        view = View((*self._history.messages, turn), (*self._history.images, *self._new_images))
        prompt = encode(self._family, view)
        context = self._family.context_length
        if len(prompt) >= context:
            has_earlier_turns = self._history.messages != self._opening
            advice = "Type /clear to start again." if has_earlier_turns else "Shorten it."
            raise UserError(
                f"The context is full: the prompt has {len(prompt)} tokens, and the model reads {context}. {advice}"
            )
        return view, prompt

    def ask(self, question: str, decoder: Decoder, show: Callable[[str], None]) -> Reply:
        """Get a reply, and `show` its text piece by piece. One that Ctrl-C breaks off stays in the history too."""
        view, prompt = self.prompt_for(question)
        room = self._family.context_length - len(prompt)
        shown = ""
        text = ""
        try:
            for trajectory in decoder.decode(prompt, min(room, self._max_new_tokens)):
                earlier = text
                (text,) = read_replies(self._family, view, prompt, [trajectory]).texts
                # The next token can change how the last one reads, as when the two make up the mark of a thought.
                settled = _common_start(earlier, text).rstrip(_REPLACEMENT)
                if piece := _added(shown, settled):
                    shown = settled
                    show(piece)
        except KeyboardInterrupt:
            if shown:
                self._remember(view, shown)
            raise
        show(_added(shown, text))
        self._remember(view, text)
        if trajectory.finish_reason is not FinishReason.LENGTH:
            return Reply(text)
        limit = "the end of the model's context" if room <= self._max_new_tokens else "--max-new-tokens"
        return Reply(text, f"The reply was cut off after {len(trajectory.ids)} tokens, by {limit}.")

    def _remember(self, view: View, reply: str) -> None:
        thought, words = split_thought(reply)
        self._history = View((*view.messages, Message("assistant", (words,), thought)), view.images)
        self._new_images = []


def _added(shown: str, text: str) -> str:
    return text.removeprefix(_common_start(shown, text))


def _common_start(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first


def _checked(text: str) -> str:
    """Refuse bytes that the terminal's encoding could not read, which Python passes on as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid UTF-8, at its character {error.start + 1}.") from None
    return text
