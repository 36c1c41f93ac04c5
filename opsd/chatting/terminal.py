"""The terminal side of a chat. Standard output gets only the replies, and everything else goes to stderr."""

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
    """Print the reply to `question`: streamed and escaped to a terminal, or at once and exactly to a file or a pipe."""
    if sys.stdout.isatty():
        reply = conversation.ask(question, decoder, _print_piece)
        print(flush=True)
    else:
        reply = conversation.ask(question, decoder, show=lambda piece: None)
        print(reply.text, flush=True)
    _print_notice(reply.cut_off_notice)


def converse(conversation: Conversation, decoder: Decoder) -> None:
    """Answer each line of standard input, until it ends or the user types /exit.

    A `UserError` is only printed in an interactive session, but ends one whose input is piped.
    """
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        import readline  # noqa: F401 (importing it gives `input` its line editing and history)

        _print_notice(_HELP)
    while True:
        line = _read_line(is_interactive)
        if line is None:
            return
        try:
            _respond(line, conversation, decoder)
        except UserError as error:
            if not is_interactive:  # the later lines were written for a conversation in which this one had worked
                raise
            _print_notice(f"error: {error}")
        except KeyboardInterrupt:
            print(flush=True)


def _read_line(is_interactive: bool) -> str | None:
    """Return the next line that is not blank, or None once the user leaves."""
    while True:
        try:
            line = _read_typed_line() if is_interactive else input()
        except EOFError:
            if is_interactive:
                print(file=sys.stderr)
            return None
        if line.strip() == "/exit":
            return None
        if line.strip():
            return line.removesuffix("\r")


def _read_typed_line() -> str:
    """Show the input prompt and read one line from the keyboard. Ctrl-C gives an empty line, and a hint on leaving."""
    try:
        if sys.stdout.isatty():
            return input(_PROMPT)
        print(_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would write it among the replies
        return input()
    except KeyboardInterrupt:
        _print_notice("\nCtrl-D leaves.")
        return ""


def _respond(line: str, conversation: Conversation, decoder: Decoder) -> None:
    """Run `line` if it is a chat command, and otherwise print the model's reply to it.

    Any other line that starts with a slash goes to the model, as Qwen's /no_think must.
    """
    match line.strip().split(maxsplit=1):
        case ["/help"]:
            _print_notice(_HELP)
        case ["/clear"]:
            conversation.clear()
            _print_notice("The conversation starts again.")
        case ["/image"]:
            raise UserError("/image needs a file, as in: /image chart.png")
        case ["/image", file]:
            conversation.add_image(Path(file.strip("'\"")))  # a terminal quotes a file that is dropped on it
            _print_notice("The image goes with your next message.")
        case _:
            reply = conversation.ask(line, decoder, _print_piece)
            print(flush=True)
            _print_notice(reply.cut_off_notice)


def _print_piece(piece: str) -> None:
    """Print a piece of a reply at once, with control characters escaped."""
    print(as_plain_text(piece), end="", flush=True)


def _print_notice(message: str) -> None:
    """Print a message for the user on stderr, unless it is empty."""
    if message:
        print(as_plain_text(message), file=sys.stderr, flush=True)
