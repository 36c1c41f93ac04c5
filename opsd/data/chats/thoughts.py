"""The marks that models put around a thought, which is their reasoning before a reply.

Inside opsd, a thought that is part of a text always has `<think>` tags.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtMarks:
    """The text that one model writes around a thought.

    Attributes:
        opening: What precedes the thought, including whitespace.
        closing: What follows the thought, including whitespace.
        before_text: What precedes the reply's own text, whether or not there was a thought.
    """

    opening: str
    closing: str
    before_text: str = ""

    @property
    def opener(self) -> str:
        """The opening mark without its whitespace."""
        return self.opening.strip()

    @property
    def closer(self) -> str:
        """The closing mark without its whitespace."""
        return self.closing.strip()


THINK_MARKS = ThoughtMarks("<think>\n", "\n</think>\n\n")
_GEMMA = ThoughtMarks("<|channel>thought\n", "\n<channel|>")
# gpt-oss's format.
HARMONY_MARKS = ThoughtMarks(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)

# These marks are control tokens, which nobody writes as ordinary text, so they are safe to rewrite in any data.
CONTROL_TOKEN_MARKS = (HARMONY_MARKS, _GEMMA)
# A chat template can open these marks in the prompt, or close them there to turn thinking off.
SWITCHABLE_MARKS = (
    _GEMMA,
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarks("<seed:think>", "</seed:think>"),
    ThoughtMarks("<mm:think>", "</mm:think>"),  # MiniMax
    ThoughtMarks("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ThoughtMarks("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ThoughtMarks("◁think▷", "◁/think▷"),  # Kimi-VL
    THINK_MARKS,
)
KNOWN_MARKS = (HARMONY_MARKS, *SWITCHABLE_MARKS)

_HARMONY_START = re.compile(r"\s*+(?:<\|start\|>assistant)?\s*+(?:to=[^\s<]++\s*+)?<\|channel\|>")
_HARMONY_END = re.compile(r"<\|(?:end|return|call)\|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
# A closing tag in quotes, or between the words of a sentence, is only being mentioned, and closes nothing.
_MENTIONED_CLOSER = re.compile(r"""(?<=`)</think>`|</think>['"]|(?<=[^\W\d] )</think>(?:[.,;:)]| [a-z])""")


def split_thought(text: str) -> tuple[str | None, str]:
    """Split a reply into its leading `<think>` block, or `None` if it has none, and the remaining text.

    The tags are removed, and whitespace is kept. The opening tag may be missing, since many chat templates write it in
    the prompt. A thought that is never closed runs to the end of the text.
    """
    if text.lstrip().startswith("<think>"):
        thought, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
        return thought, rest
    thought, closer, rest = text.partition("</think>")
    if not closer or "<think>" in thought or _MENTIONED_CLOSER.match(text, len(thought)):
        return None, text
    return thought, rest


def with_think_tags(reply: str, candidates: Sequence[ThoughtMarks] = KNOWN_MARKS) -> str:
    """Return a reply with `<think>` tags in place of its model's marks for a thought, when the model is unknown.

    The reply is rewritten only if it begins with the opening mark of one of the `candidates`.
    """
    for marks in candidates:
        opens_in_harmony = marks == HARMONY_MARKS and _HARMONY_START.match(reply)
        if opens_in_harmony or reply.lstrip().startswith(marks.opener):
            return to_think_tags(reply, marks)
    return reply


def to_think_tags(reply: str, marks: ThoughtMarks) -> str:
    """Return a reply with `<think>` tags in place of the `marks` that its model writes around thoughts."""
    if marks.opener == HARMONY_MARKS.opener:
        return _from_harmony(reply)

    leading_text, *opened_sections = reply.split(marks.opener)
    rewritten = leading_text.removeprefix(marks.before_text) if leading_text.strip() else ""
    # A model may close a thought that it never opened.
    if any(marks.closer == switch.closer for switch in SWITCHABLE_MARKS):
        rewritten = rewritten.replace(marks.closer, "</think>")

    for section in opened_sections:
        thought, closer, rest = section.partition(marks.closer)
        rewritten += "<think>" + thought
        if closer:
            rewritten += "</think>" + rest.removeprefix(marks.before_text)
    return rewritten


def _from_harmony(reply: str) -> str:
    """Rewrite a reply in gpt-oss's Harmony format as plain text with `<think>` and `<tool_call>` tags.

    Such a reply is a series of messages. One on the final channel is the reply's text, one with a recipient is a tool
    call, and any other is a thought.
    """
    messages = _HARMONY_END.split(reply)
    rewritten = ""
    for number, message in enumerate(messages, start=1):
        header, separator, body = message.partition("<|message|>")
        recipient = _RECIPIENT.search(header)
        if not separator:
            # This is a header that was cut off, unless it is text that continues a message begun in the prompt.
            if number == 1 and "<|" not in message:
                rewritten += message
        elif "<|channel|>final" in header:
            rewritten += body
        elif recipient:
            rewritten += f'<tool_call>{{"name": "{recipient[1]}", "arguments": {body}}}</tool_call>'
        elif number < len(messages):
            rewritten += f"<think>{body}</think>"
        else:  # the reply was cut off inside this thought
            rewritten += f"<think>{body}"
    return rewritten
