"""Decoding one sampled turn of an episode into its text, its thought and its tool calls."""

from opsd.errors import UserError
from opsd.models.chat.call_parsing import SpanKind
from opsd.models.chat.replies import call_format_of, decode_spans, start_of_reply
from opsd.models.families.base import Family
from opsd.types import Exchange, Message, Prompt, Trajectory, View


def decode_turn(family: Family, view: View, preceding_input: Prompt, turn: Trajectory, is_first: bool) -> Exchange:
    """Decode one sampled turn of an episode, and parse it into a message with a thought, text and tool calls.

    Args:
        family: The family of the model that sampled the turn.
        view: The chat that opened the episode, with its tools and any prefilled start of the first reply.
        preceding_input: The prompt or observation just before the turn. It may already have opened a thought.
        turn: The sampled ids.
        is_first: Whether this is the episode's first turn, the only one that continues `view.prefill`.
    """
    check_calls_are_parsable(family, view)
    prefill = view.prefill if is_first else ""
    reply_start = start_of_reply(family, prefill, preceding_input.text)
    spans = decode_spans(family, view.tools, reply_start, turn.ids)
    full_text = "".join(span.text for span in spans)

    visible_text = "".join(span.text for span in spans if span.kind is SpanKind.TEXT)
    thoughts = [_strip_think_tags(span.text) for span in spans if span.kind is SpanKind.THOUGHT]
    thought = "\n".join(thoughts) if thoughts else None
    calls = tuple(call for span in spans for call in span.calls)
    reply = Message("assistant", (visible_text.strip(),), thought, calls)
    return Exchange(turn.ids, turn.finish_reason, full_text, reply)


def check_calls_are_parsable(family: Family, view: View) -> None:
    """Raise a `UserError` if a chat offers tools, but opsd cannot parse the format in which the model calls them."""
    if view.tools and call_format_of(family) is None:
        raise UserError(
            "the chat template writes tool calls in a form that opsd cannot read. Describe that form to transformers, "
            "as `response_template` in the model's tokenizer_config.json."
        )


def _strip_think_tags(thought: str) -> str:
    """Remove the <think> tags around a thought, and the white space inside them."""
    return thought.removeprefix("<think>").removesuffix("</think>").strip()
