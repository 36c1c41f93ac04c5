"""The JSON form of an episode, which rollouts.jsonl, verdicts/ and samples/ share. Images appear only as markers."""

from collections.abc import Mapping
from itertools import zip_longest
from textwrap import indent
from typing import Any

from opsd.types import Call, Exchange, Message, Trajectory

_OUTCOME_OF_CALL = {True: "failed", False: "succeeded", None: "was not run"}


def episode_record(trajectory: Trajectory) -> dict[str, Any]:
    """Return an episode as JSON: the text that `reset` added, its turns, why it ended, and its environment's reward."""
    episode = trajectory.episode
    assert episode is not None
    opening_text = None
    if episode.opening:
        opening_text = "".join(_text_with_marks(message) for message in episode.opening.messages)
    return {
        "opening": opening_text,
        "turns": [_turn_record(exchange) for exchange in episode.exchanges],
        "finish_reason": trajectory.finish_reason.value,
        "reward": episode.reward,
    }


def episode_as_text(record: Mapping[str, Any]) -> str:
    """Format an `episode_record` as plain text, with a titled block for each turn, call and observation."""
    blocks = []
    if record["opening"]:
        blocks.append(_titled("Opening", record["opening"]))
    for position, turn in enumerate(record["turns"], start=1):
        number = turn.get("number", position)  # the records in samples/ can leave turns out
        blocks.append(_titled(f"Turn {number}", turn["text"]))
        for call in turn["calls"]:
            outcome = _OUTCOME_OF_CALL[call["failed"]]
            blocks.append(_titled(f"Call that {outcome}", f"{call['name']} {call['arguments']}"))
        blocks += [_titled("Observation", text) for text in turn["observation"]]
    return "\n".join(blocks)


def _turn_record(exchange: Exchange) -> dict[str, Any]:
    """Return one turn as JSON: the student's text, its tool calls, and the observation that followed."""
    messages = exchange.observation.messages if exchange.observation else ()
    calls_and_results = zip_longest(exchange.reply.calls, exchange.results)  # a call that was not run has no result
    return {
        "text": exchange.text,
        "tokens": len(exchange.ids),
        "finish_reason": exchange.finish_reason.value,
        "calls": [_call_record(call, succeeded) for call, succeeded in calls_and_results],
        "observation": [_text_with_marks(message) for message in messages],
    }


def _call_record(call: Call, succeeded: bool | None) -> dict[str, Any]:
    """Return a tool call as JSON. `succeeded`, and with it the key `failed`, is None if the call was not run."""
    failed = None if succeeded is None else not succeeded
    record = {"name": call.name, "arguments": call.arguments, "failed": failed}
    if call.problem:
        record["problem"] = call.problem
    return record


def _text_with_marks(message: Message) -> str:
    """Return a message's text, with a marker such as `[image]` in place of each image or video."""
    return "".join(part if isinstance(part, str) else f"[{part.kind}]\n" for part in message.parts)


def _titled(title: str, text: str) -> str:
    """Put a title above a text. The text is indented, so that none of its lines can pass for a title."""
    return f"{title}:\n{indent(text, '    ')}"
