"""An episode as JSON, in the one form that rollouts.jsonl, verdicts and samples/ share. It holds no image."""

from collections.abc import Mapping
from itertools import zip_longest
from textwrap import indent
from typing import Any

from opsd.types import Call, Exchange, Message, Trajectory

_OUTCOME_OF_CALL = {True: "failed", False: "succeeded", None: "was not run"}


def episode_record(trajectory: Trajectory) -> dict[str, Any]:
    """Describe an episode: its opening, its turns, why it ended, and its environment's reward."""
    episode = trajectory.episode
    assert episode is not None
    opening = episode.opening
    return {
        "opening": "".join(map(_text_with_marks, opening.messages)) if opening else None,
        "turns": [_turn_record(exchange) for exchange in episode.exchanges],
        "finish_reason": trajectory.finish_reason.value,
        "reward": episode.reward,
    }


def episode_as_text(record: Mapping[str, Any]) -> str:
    """Write a record's turns one below the other. Texts are indented, so that none can pass for a heading."""
    lines = []
    if record["opening"]:
        lines.append(_titled("Opening", record["opening"]))
    for number, turn in enumerate(record["turns"], start=1):
        lines.append(_titled(f"Turn {turn.get('number', number)}", turn["text"]))  # samples/ can leave turns out
        for call in turn["calls"]:
            lines.append(
                _titled(f"Call that {_OUTCOME_OF_CALL[call['failed']]}", f"{call['name']} {call['arguments']}")
            )
        lines += [_titled("Observation", text) for text in turn["observation"]]
    return "\n".join(lines)


def _turn_record(exchange: Exchange) -> dict[str, Any]:
    messages = exchange.observation.messages if exchange.observation else ()
    return {
        "text": exchange.text,
        "tokens": len(exchange.ids),
        "finish_reason": exchange.finish_reason.value,
        "calls": [_call_record(*outcome) for outcome in zip_longest(exchange.reply.calls, exchange.results)],
        "observation": [_text_with_marks(message) for message in messages],
    }


def _call_record(call: Call, succeeded: bool | None) -> dict[str, Any]:
    """Describe a call. Whether it failed is None if it was not run."""
    record = {"name": call.name, "arguments": call.arguments, "failed": None if succeeded is None else not succeeded}
    if call.problem:
        record["problem"] = call.problem
    return record


def _text_with_marks(message: Message) -> str:
    return "".join(part if isinstance(part, str) else f"[{part.kind}]\n" for part in message.parts)


def _titled(title: str, text: str) -> str:
    return f"{title}:\n{indent(text, '    ')}"
