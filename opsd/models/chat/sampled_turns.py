"""Reads a sampled turn of an episode: its text, and the calls in it."""

from opsd.errors import UserError
from opsd.models.chat.call_parsing import Kind
from opsd.models.chat.replies import call_format_of, read_stretches, start_of_reply
from opsd.models.families.base import Family
from opsd.types import Exchange, Message, Prompt, Trajectory, View


def read_turn(family: Family, view: View, before: Prompt, turn: Trajectory, is_first: bool) -> Exchange:
    """Read a turn. `view` is that of the prompt, and `before` is the prompt or observation that it follows."""
    check_calls(family, view)
    start = start_of_reply(family, view.prefill if is_first else "", before.text)
    stretches = read_stretches(family, view.tools, start, turn.ids)
    text = "".join(stretch.text for stretch in stretches)

    words = "".join(stretch.text for stretch in stretches if stretch.kind is Kind.WORDS)
    thoughts = [_without_tags(stretch.text) for stretch in stretches if stretch.kind is Kind.THOUGHT]
    calls = tuple(call for stretch in stretches for call in stretch.calls)
    reply = Message("assistant", (words.strip(),), "\n".join(thoughts) if thoughts else None, calls)
    return Exchange(turn.ids, turn.finish_reason, text, reply)


def check_calls(family: Family, view: View) -> None:
    """Raise a `UserError` if a view has tools, and the model's calls could not be read."""
    if view.tools and call_format_of(family) is None:
        raise UserError(
            "the chat template writes tool calls in a form that opsd cannot read. Describe that form to transformers, "
            "as `response_template` in the model's tokenizer_config.json."
        )


def _without_tags(thought: str) -> str:
    return thought.removeprefix("<think>").removesuffix("</think>").strip()
