"""Reads the user's turns and prints the replies. Standard output gets the replies, and all else goes to stderr."""

import sys
from pathlib import Path

from opsd.chatting.conversation import Conversation
from opsd.chatting.decoder import Decoder
from opsd.errors import UserError, as_plain_text

_PROMPT = "> "
_HELP = """\
/image FILE  shows an image with your next message
/clear       forgets the conversation
/exit        leaves, as Ctrl-D does
Ctrl-C ends a reply."""


def print_reply(conversation: Conversation, decoder: Decoder, question: str) -> None:
    """Print one reply. A terminal gets it as it is written, and a file or a program gets its exact text."""
    if sys.stdout.isatty():
        reply = conversation.ask(question, decoder, _show)
        print(flush=True)
    else:
        reply = conversation.ask(question, decoder, show=lambda piece: None)
        print(reply.text, flush=True)
    _tell(reply.why_cut_off)


def converse(conversation: Conversation, decoder: Decoder) -> None:
    """Answer each line of standard input, until it ends."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401 (importing it gives `input` its line editing and history)

        _tell(_HELP)
    while (line := _read_line(is_typed)) is not None:
        try:
            _respond(line, conversation, decoder)
        except UserError as error:
            if not is_typed:  # the later lines were written for a conversation in which this one had worked
                raise
            _tell(f"error: {error}")
        except KeyboardInterrupt:
            print(flush=True)


def _read_line(is_typed: bool) -> str | None:
    """Return the next line that is not blank, or None once the user leaves."""
    while True:
        try:
            line = _typed_line() if is_typed else input()
        except EOFError:
            if is_typed:
                print(file=sys.stderr)
            return None
        if line.strip():
            return None if line.strip() == "/exit" else line.removesuffix("\r")


def _typed_line() -> str:
    try:
        if sys.stdout.isatty():
            return input(_PROMPT)
        print(_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would write it among the replies
        return input()
    except KeyboardInterrupt:
        _tell("\nCtrl-D leaves.")
        return ""


def _respond(line: str, conversation: Conversation, decoder: Decoder) -> None:
    """Carry out a command, or else print the reply. Any other line with a slash is text, as Qwen's /no_think is."""
    match line.strip().split(maxsplit=1):
        case ["/help"]:
            _tell(_HELP)
        case ["/clear"]:
            conversation.clear()
            _tell("The conversation starts again.")
        case ["/image"]:
            raise UserError("/image needs a file, as in: /image chart.png")
        case ["/image", file]:
            conversation.add_image(Path(file.strip("'\"")))  # a terminal quotes a file that is dropped on it
            _tell("The image goes with your next message.")
        case _:
            reply = conversation.ask(line, decoder, _show)
            print(flush=True)
            _tell(reply.why_cut_off)


def _show(piece: str) -> None:
    print(as_plain_text(piece), end="", flush=True)


def _tell(message: str) -> None:
    if message:
        print(as_plain_text(message), file=sys.stderr, flush=True)
