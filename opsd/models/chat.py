"""Writes prompts and demonstrations with the model's own chat template, and reads its replies."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jinja2

from opsd.errors import as_user_error
from opsd.models.families.base import Family
from opsd.types import Completion, Example, Message, Prompt, Replies, Trajectory, View

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*\Z")
_STAND_IN = "\ufdd3"  # a noncharacter, to find where a template puts a text
TRIAL_VIEW = View((Message("user", ("?",)),), ())
_PIECE = 100_000  # characters. A tokenizer needs hundreds of bytes for each, and aborts where it cannot have them.


def render(family: Family, view: View) -> str:
    """The prompt, up to where the model goes on."""
    if not view.prefill:
        return _apply(family, view, add_generation_prompt=True)
    if view.prefill.lstrip().startswith("<think>"):  # a template would put a thought of its own before it
        invited = _apply(family, view, add_generation_prompt=True)
        return _OPEN_THOUGHT.sub("", _EMPTY_THOUGHT.sub("", invited)) + family.control_tokens.as_text(view.prefill)
    return _apply(family, _with_reply(view, Message("assistant", (view.prefill,))), continue_final_message=True)


def read_replies(family: Family, view: View, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Replies:
    """Decode samples as graders and logs see them: with their tags, and with the start that the prompt gave them."""
    opening = view.prefill or _opened_thought(family)
    completions = [trajectory.loss_ids for trajectory in trajectories]
    texts = []
    for completion in completions:
        written_ids = [token for token in completion if token not in family.control_tokens.ids]
        texts.append(opening + family.tokenizer.decode(written_ids))
    return Replies(texts, completions, prompt.images[0].size if view.images else None)


def tokenize(family: Family, text: str) -> list[int]:
    """Stops early on a text that is far past the model's context, with enough ids to show that it is."""
    most = family.context_length + 1000  # each cut between pieces can add an id or two
    ids: list[int] = []
    for start in range(0, len(text), _PIECE) if len(text) > _PIECE else ():
        ids += family.tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False)
        if len(ids) > most:
            return ids
    return family.tokenizer.encode(text, add_special_tokens=False)


def demonstration_ids(family: Family, example: Example) -> Completion:
    """Tokenize the row's first answer as the chat template writes a reply, up to the token that ends the turn."""
    view, ending = example.student, end_of_turn(family)
    prompt = render(family, view)
    answer = family.control_tokens.as_text(example.answers[0].removeprefix(view.prefill))
    whole = _apply(family, _with_reply(view, example.tool_call or Message("assistant", (example.answers[0],))))
    written = whole[len(prompt) :].rstrip() if whole.startswith(prompt) and not view.prefill else ""
    if example.tool_call and written:
        reply = written
    elif _OPEN_THOUGHT.search(prompt) or (_EMPTY_THOUGHT.search(prompt) and "think>" in answer):
        reply = _after_thinking_switch(answer, prompt) + ending
    else:  # some templates open a written reply otherwise than they invite one, or put a thought before each
        is_whole = answer.strip() in written and written.count("<think>") <= max(1, answer.count("<think>"))
        reply = written if is_whole else answer + ending
    ids = tokenize(family, reply)
    ends_turn = ending and ids and ids[-1] in family.tokenizer.added_tokens_decoder
    return (*ids,) if ends_turn else (*ids, family.tokenizer.eos_token_id)


@lru_cache(maxsize=16)
def end_of_turn(family: Family) -> str:
    """What the template writes after a reply."""
    _, found, ending = _apply(family, _with_reply(TRIAL_VIEW, Message("assistant", (_STAND_IN,)))).rpartition(_STAND_IN)
    return ending.rstrip() if found else ""


def end_of_turn_ids(family: Family) -> list[int]:
    """The first control token that follows a reply, if there is one."""
    return [each for each in tokenize(family, end_of_turn(family)) if each in family.control_tokens.ids][:1]


@lru_cache(maxsize=16)
def takes_tools(family: Family) -> bool:
    tool = {"type": "function", "function": {"name": "opsd_trial", "description": "", "parameters": {}}}
    return "opsd_trial" in _call_template(family, family.chat(TRIAL_VIEW.messages), tools=[tool])


@lru_cache(maxsize=16)
def _opened_thought(family: Family) -> str:
    """What some templates write at the start of each reply."""
    opened = _OPEN_THOUGHT.search(render(family, TRIAL_VIEW))
    return opened[0] if opened else ""


def _after_thinking_switch(answer: str, prompt: str) -> str:
    """The prompt may have opened the reply's thought, or closed it."""
    thought, closing, rest = answer.partition("</think>")
    if _EMPTY_THOUGHT.search(prompt):
        return rest.lstrip() if closing else answer.lstrip().removeprefix("<think>").lstrip()
    if closing or answer.lstrip().startswith("<think>"):
        return thought.lstrip().removeprefix("<think>").lstrip("\n") + closing + rest
    return f"\n</think>\n\n{answer}"


def _with_reply(view: View, reply: Message) -> View:
    return replace(view, messages=(*view.messages, reply))


def _apply(family: Family, view: View, **options: Any) -> str:
    uses_tools = view.tools or any("tool_calls" in each.extras for each in view.messages)
    if uses_tools and not takes_tools(family):
        view = _with_tools_as_text(view)
    as_text = family.control_tokens.as_text
    tools = {"tools": as_text(json.loads(view.tools))} if view.tools else {}
    return _call_template(family, as_text(family.chat(view.messages)), **tools, **options)


def _with_tools_as_text(view: View) -> View:
    """For a template that would drop them: the schemas end the system turn, and calls and results are plain turns."""
    messages = []
    for message in view.messages:
        calls = [call["function"] for call in json.loads(message.extras or "{}").get("tool_calls", ())]
        parts = (f"{message.text}\n{json.dumps(calls, ensure_ascii=False)}".lstrip(),) if calls else message.parts
        messages.append(Message("user" if message.role == "tool" else message.role, parts))
    if view.tools:
        system = messages.pop(0).text if messages[0].role == "system" else ""
        messages.insert(0, Message("system", (f"{system}\n\nTools:\n{view.tools}".lstrip(),)))
    return replace(view, messages=tuple(messages), tools="")


def _call_template(family: Family, chat: list[dict[str, Any]], **options: Any) -> str:
    with as_user_error("the chat template refuses the prompt", jinja2.TemplateError, TypeError, ValueError):
        return family.write(chat, **{**family.template_kwargs, **options})
