"""Rendering a view (the chat that one model is shown) as the text of that model's prompt."""

from dataclasses import replace

from opsd.data import THINK_MARKS, ThoughtMarks
from opsd.models.chat.dialect import dialect_of
from opsd.models.chat.fitting import render_chat
from opsd.models.chat.switch import without_switch
from opsd.models.families.base import Family
from opsd.types import Message, View


def render_prompt(family: Family, view: View) -> str:
    """Render a view as the prompt that the model continues, including any prefilled start of the reply."""
    if not view.prefill:
        return generation_prompt(family, view)
    if view.prefill.lstrip().startswith("<think>"):
        # This is appended by hand, since a template would put an empty thought of its own in front of it.
        prefill = to_model_marks(family.control_tokens.escape(view.prefill), dialect_of(family).marks)
        return without_switch(generation_prompt(family, view)) + prefill
    unfinished_reply = Message("assistant", (view.prefill,))
    return render_chat(family, with_reply(view, unfinished_reply), continue_final_message=True)


def generation_prompt(family: Family, view: View) -> str:
    """Render a view's messages and the header of the assistant's turn, without `view.prefill`."""
    return render_chat(family, view, add_generation_prompt=True)


def with_reply(view: View, reply: Message) -> View:
    """Return a copy of `view` with `reply` appended to its messages."""
    return replace(view, messages=(*view.messages, reply))


def to_model_marks(text: str, marks: ThoughtMarks) -> str:
    """Replace the <think> and </think> tags in part of a reply with the model's own `marks`.

    The text may begin or end inside the thought, so either tag may be absent.
    """
    if marks.opener == THINK_MARKS.opener:
        return text
    thought, closer, rest = text.partition("</think>")
    if thought.lstrip().startswith("<think>"):
        thought = marks.opening + thought.lstrip().removeprefix("<think>").lstrip()
    if not closer:
        return thought
    return thought.rstrip() + marks.closing + marks.before_text + rest.lstrip()
