"""Chooses what the report shows of an episode, so that a long one stays bounded and still shows how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from opsd.episode_records import episode_record
from opsd.reporting.shortening import shortened
from opsd.types import Exchange, Observation, Trajectory

MOST_TURNS = 16  # half from the start, and half from the end
MOST_EPISODE_TOKENS = 1024  # of the turns that are shown
MOST_CALLS = 8  # of a turn
MOST_TURN_CHARACTERS = 2000  # of a turn's text, of its calls together, and of its observation


@dataclass(frozen=True)
class TurnExcerpt:
    exchange: Exchange
    start: int  # among the episode's sampled ids
    shown_tokens: int
    record: dict[str, Any]


@dataclass(frozen=True)
class Excerpt:
    opening: Observation | None
    turns: list[TurnExcerpt]
    record: dict[str, Any]  # as in rollouts.jsonl, without the turns


def excerpt_of(trajectory: Trajectory) -> Excerpt:
    """Keep an episode's first and last turns, and the start of each."""
    assert trajectory.episode is not None
    exchanges = trajectory.episode.exchanges
    record = episode_record(trajectory)
    turn_records = record.pop("turns")
    if record["opening"]:
        record["opening"] = shortened(record["opening"])

    shown = list(range(len(exchanges)))
    if len(shown) > MOST_TURNS:
        del shown[MOST_TURNS // 2 : -MOST_TURNS // 2]
    lengths = [len(exchange.ids) for exchange in exchanges]
    starts = list(accumulate(lengths[:-1], initial=0))
    # From the start of one turn to that of the next lie the turn and its observation.
    positions = trajectory.loss_positions
    boundaries = [*(positions[start] for start in starts), len(trajectory.ids)]
    spans = [end - start for start, end in pairwise(boundaries)]
    cap = _largest_cap([lengths[index] for index in shown], MOST_EPISODE_TOKENS)

    turns = []
    for index in shown:
        shown_tokens = min(lengths[index], cap)
        facts = {"number": index + 1, "shown_tokens": shown_tokens, "observation_tokens": spans[index] - lengths[index]}
        turn_record = _shortened_turn(turn_records[index]) | facts
        turns.append(TurnExcerpt(exchanges[index], starts[index], shown_tokens, turn_record))
    return Excerpt(trajectory.opening, turns, record)


def _largest_cap(lengths: Sequence[int], budget: int) -> int:
    """Return the largest cap under which the lengths sum to at most the budget. Short ones leave more to the others."""
    remaining = budget
    for taken, length in enumerate(sorted(lengths)):
        share = remaining // (len(lengths) - taken)
        if length > share:
            return share
        remaining -= length
    return budget


def _shortened_turn(turn: dict[str, Any]) -> dict[str, Any]:
    """Bound the texts of a turn's record. Its calls share one allowance, and so do their results."""
    calls = turn["calls"][:MOST_CALLS]
    allowance = MOST_TURN_CHARACTERS // max(1, len(calls))
    return turn | {
        "text": shortened(turn["text"], MOST_TURN_CHARACTERS),
        "calls": [_shortened_call(call, allowance) for call in calls],
        "all_calls": len(turn["calls"]),
        "observation": [shortened(text, allowance) for text in turn["observation"][:MOST_CALLS]],
    }


def _shortened_call(call: dict[str, Any], most_characters: int) -> dict[str, Any]:
    texts = {key: shortened(value, most_characters) for key, value in call.items() if isinstance(value, str)}
    return call | texts
