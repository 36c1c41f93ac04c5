"""Rendering a demonstration (a row's own reply) as the completion that the model should produce, for `sft`.

The chat template renders the reply's tool calls and its end, around a stand-in character for its text. The real text
and the thought are inserted afterwards, since templates drop a thought that they have no key for, and cut a text at
`</think>`.
"""

from dataclasses import replace
from functools import lru_cache
from os.path import commonprefix

from opsd.data import HARMONY_MARKS, split_thought, with_calls_in_text
from opsd.errors import UserError
from opsd.models.chat.dialect import dialect_of
from opsd.models.chat.fitting import render_chat
from opsd.models.chat.joins import end_of_call_ids
from opsd.models.chat.prompts import generation_prompt, to_model_marks, with_reply
from opsd.models.chat.switch import Thinking, switch_of, without_empty_thought, without_switch
from opsd.models.chat.template import TRIAL_VIEW, tokenize
from opsd.models.families.base import Family
from opsd.types import Completion, Example, Message, View

_STAND_IN = "\ufdd3"  # a Unicode noncharacter, which occurs in no real text
_STAND_IN_REPLY = Message("assistant", (_STAND_IN,))


def demonstration_ids(family: Family, example: Example) -> Completion:
    """Tokenize an example's demonstration as the completion of the student's prompt, including the stop token.

    The EOS is appended if the chat template does not end the reply with an added token.
    """
    assert example.demonstration is not None
    ids = tokenize(family, render_reply(family, example.student, example.demonstration))
    has_stop_token = end_of_turn(family) and ids and ids[-1] in family.tokenizer.added_tokens_decoder
    if not has_stop_token:
        ids.append(family.tokenizer.eos_token_id)
    return tuple(ids)


def render_reply(family: Family, view: View, reply: Message) -> str:
    """Render `reply` as the text that the model would generate after the prompt of `view`, up to the end of its turn.

    Raises:
        UserError: If the reply cannot follow this prompt, as when it is only a thought and thinking is off.
    """
    if view.prefill:
        return _continue_prefill(family, view, reply)

    thinking = switch_of(generation_prompt(family, view)).thinking
    stripped_text = reply.text.strip()
    if thinking is Thinking.OFF and not (stripped_text or reply.calls):
        raise UserError("the reply is only a thought, and the student's chat template has thinking off")

    # The white space around the stand-in goes through the template, which may trim it.
    text = reply.text if reply.thought is None else reply.text.lstrip()
    content = text.replace(stripped_text, _STAND_IN, 1) if stripped_text else ""
    rendered = _render_reply_alone(family, view, Message("assistant", (content,), calls=reply.calls))
    rendered = _prepend_thought(family, rendered, reply, thinking)
    return rendered.replace(_STAND_IN, family.control_tokens.escape(stripped_text))


def omits_thought(family: Family, example: Example) -> bool:
    """Return whether an example's demonstration has a thought that will not be trained on.

    That happens when the student's prompt turns thinking off, or prefills the reply beyond the place of the thought.
    """
    view = example.student
    reply = example.demonstration
    if reply is None or reply.thought is None:
        return False
    thought = reply.thought.strip()
    if not thought:
        return False
    if view.prefill:
        return not _ends_inside_thought(view.prefill) and thought not in view.prefill
    return switch_of(generation_prompt(family, view)).thinking is Thinking.OFF


@lru_cache(maxsize=16)
def end_of_turn(family: Family) -> str:
    """Return what the chat template writes after a reply's text, such as <|im_end|>, without trailing white space."""
    chat = _render_trial_chat(family, TRIAL_VIEW, _STAND_IN_REPLY)
    _, has_reply, ending = chat.rpartition(_STAND_IN)
    return ending.rstrip() if has_reply else ""


def end_of_turn_ids(family: Family) -> list[int]:
    """Return the ids of the stop tokens that the chat template implies, without duplicates.

    They are the first control token after a reply's text, if there is one, and the tokens that end a turn of calls.
    """
    ending_ids = tokenize(family, end_of_turn(family))
    control_ids = [token_id for token_id in ending_ids if token_id in family.control_tokens.ids]
    stop_ids = control_ids[:1] + end_of_call_ids(family)
    return list(dict.fromkeys(stop_ids))


def _prepend_thought(family: Family, rendered: str, reply: Message, thinking: Thinking) -> str:
    """Put the thought of `reply` in front of `rendered`, which is that reply as rendered without a thought.

    `thinking` is the mode that the prompt sets. If it is off, the thought is dropped. If the prompt has already opened
    the thought, only its content and closing mark are added.
    """
    dialect = dialect_of(family)
    marks = dialect.marks
    body = without_empty_thought(rendered)
    thought = family.control_tokens.escape(reply.thought or "")

    if thinking is Thinking.OFF:
        return body.removeprefix(HARMONY_MARKS.before_text)  # gpt-oss's prompt already ends with this
    if thinking is Thinking.OPENED:
        return thought.strip() + marks.closing + body
    if reply.thought is None:
        # Qwen3 generates an empty thought before it answers, so that stays. DeepSeek's is part of the prompt's switch,
        # which is absent after a tool result, so it goes.
        template_has_switch = switch_of(_trial_generation_prompt(family, TRIAL_VIEW)).thinking is not Thinking.FREE
        return body if template_has_switch else rendered
    if dialect.keeps_thoughts_as_text:  # the row's white space is kept, since a format reward may require it
        return f"{_leading_space(body)}<think>{thought}</think>{_leading_space(reply.text)}{body.lstrip()}"
    return marks.opening + thought.strip() + marks.closing + body


def _leading_space(text: str) -> str:
    """Return the white space at the start of `text`."""
    return text.removesuffix(text.lstrip())


def _continue_prefill(family: Family, view: View, reply: Message) -> str:
    """Render the rest of `reply` after `view.prefill`, the start of the reply that the prompt already contains.

    If `reply` repeats that start, the repetition is left out.
    """
    escape = family.control_tokens.escape
    marks = dialect_of(family).marks
    prefilled_thought, prefilled_text = split_thought(view.prefill)

    if not _ends_inside_thought(view.prefill):
        text = _remove_repeated_start(reply.text, prefilled_text)
        if reply.thought and prefilled_thought is None and text == reply.text:
            raise UserError("the reply has a thought, which cannot follow the words that it is begun with")
        continuation = escape(text)
    elif reply.thought is None:
        continuation = marks.closing + marks.before_text + escape(reply.text)
    else:
        thought = _remove_repeated_start(reply.thought, prefilled_thought or "")
        continuation = to_model_marks(escape(f"{thought}</think>{reply.text}"), marks)

    rendered = _render_reply_alone(family, view, replace(_STAND_IN_REPLY, calls=reply.calls))
    _, _, calls_and_end = rendered.partition(_STAND_IN)
    if not all(call.name in calls_and_end for call in reply.calls):
        raise UserError("the chat template writes calls before any words, so they cannot follow the start of a reply")
    return continuation + calls_and_end


def _ends_inside_thought(prefill: str) -> bool:
    """Return whether the prefilled start of a reply opens a thought and does not close it."""
    return prefill.lstrip().startswith("<think>") and "</think>" not in prefill


def _remove_repeated_start(text: str, start: str) -> str:
    """Remove `start` from the beginning of `text` if it is there, ignoring the leading white space of both."""
    if start and text.lstrip().startswith(start.lstrip()):
        return text.lstrip().removeprefix(start.lstrip())
    return text


def _render_reply_alone(family: Family, view: View, reply: Message) -> str:
    """Return the text that the chat template writes for `reply`, from after the generation prompt to the turn's end.

    The reply is rendered after a trial question, and not after the turns of `view`, which a template may rewrite once
    they are no longer last. Only the view's tools are kept, since some models have another template for those.
    """
    tools = view.tools if dialect_of(family).takes_tools else ""
    trial_view = replace(TRIAL_VIEW, tools=tools)
    before_text, writes_replies, _ = _render_trial_chat(family, trial_view, _STAND_IN_REPLY).partition(_STAND_IN)
    if not writes_replies:  # a base model's template may render only the question
        return family.control_tokens.escape(with_calls_in_text(reply).text)

    chat = _render_trial_chat(family, trial_view, reply)
    prompt = without_switch(_trial_generation_prompt(family, trial_view))
    if not chat.startswith(prompt):  # LLaVA-OneVision's header for a finished reply is not its generation prompt
        prompt = commonprefix([chat, before_text])  # noqa: RUF071 (these are not paths)
    return chat.removeprefix(prompt).rstrip()


@lru_cache(maxsize=64)
def _trial_generation_prompt(family: Family, trial_view: View) -> str:
    """Render the generation prompt of a trial chat. It is cached, since all rows without tools share one such chat."""
    return generation_prompt(family, trial_view)


@lru_cache(maxsize=64)
def _render_trial_chat(family: Family, trial_view: View, reply: Message) -> str:
    """Render a trial chat that ends with `reply`. It is cached, since all rows without tools or calls share one."""
    return render_chat(family, with_reply(trial_view, reply))
