"""Decodes a model's samples as graders, plug-ins and logs see them."""

from collections.abc import Sequence
from itertools import filterfalse

from opsd.data import THINK, from_marks
from opsd.models.chat.dialect import dialect_of
from opsd.models.chat.prompts import in_marks, invitation
from opsd.models.chat.switch import Thinking, switch_of
from opsd.models.families.base import Family
from opsd.types import Completion, Prompt, Replies, Trajectory, View


def read_replies(family: Family, view: View, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Replies:
    """Decode samples with the start that the prompt gave them. Tags stay, and a thought gets <think> tags."""
    start = _start_of_reply(family, view)
    completions = [trajectory.loss_ids for trajectory in trajectories]
    texts = [_decoded(family, start, completion) for completion in completions]
    return Replies(texts, completions, prompt.images[0].size if view.images else None)


def _start_of_reply(family: Family, view: View) -> str:
    if view.prefill:
        return in_marks(view.prefill, dialect_of(family).marks)
    switch = switch_of(invitation(family, view))
    return switch.text if switch.thinking is Thinking.OPENED else ""


def _decoded(family: Family, start: str, completion: Completion) -> str:
    control_tokens = family.control_tokens
    marks = dialect_of(family).marks
    if marks.opener == THINK.opener:
        return start + family.tokenizer.decode(list(filterfalse(control_tokens.ids.__contains__, completion)))
    # The marks may be control tokens, so those go only once the marks have been read.
    reply = from_marks(start + family.tokenizer.decode(list(completion)), marks)
    return control_tokens.removed_from(reply)
