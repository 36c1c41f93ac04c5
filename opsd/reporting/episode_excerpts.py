"""Excerpts of episodes for the report, which keep a long one small and still show how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from opsd.episode_records import episode_record
from opsd.reporting.shortening import shortened
from opsd.types import Exchange, Observation, Trajectory

MAX_TURNS = 16  # half from the start, and half from the end
MAX_EPISODE_TOKENS = 1024  # of the turns that are shown
MAX_CALLS = 8  # of a turn
MAX_TURN_CHARACTERS = 2000  # of a turn's text, of its calls together, and of its observation


@dataclass(frozen=True)
class TurnExcerpt:
    """One turn that the report shows.

    Attributes:
        exchange: The whole turn and the observation that followed it.
        start: The index of the turn's first token among the tokens that the student sampled in the episode.
        shown_tokens: How many of the turn's tokens are shown, from its start.
        record: The turn as in rollouts.jsonl, shortened, with its number and its token counts added.
    """

    exchange: Exchange
    start: int
    shown_tokens: int
    record: dict[str, Any]


@dataclass(frozen=True)
class Excerpt:
    """The part of an episode that the report shows: its opening observation and some of its turns."""

    opening: Observation | None
    turns: list[TurnExcerpt]
    record: dict[str, Any]  # the episode as in rollouts.jsonl, without the turns


def make_excerpt(trajectory: Trajectory) -> Excerpt:
    """Cut an episode down for the report, to its first and last turns and the first tokens of each."""
    assert trajectory.episode is not None
    exchanges = trajectory.episode.exchanges
    record = episode_record(trajectory)
    turn_records = record.pop("turns")
    if record["opening"]:
        record["opening"] = shortened(record["opening"])

    shown_indices = list(range(len(exchanges)))
    if len(shown_indices) > MAX_TURNS:
        del shown_indices[MAX_TURNS // 2 : -MAX_TURNS // 2]
    turn_lengths = [len(exchange.ids) for exchange in exchanges]
    token_cap = _largest_cap([turn_lengths[index] for index in shown_indices], MAX_EPISODE_TOKENS)

    # Where each turn starts, first among the sampled tokens and then among all tokens. From the start of one turn to
    # that of the next lie the turn and its observation.
    sampled_starts = list(accumulate(turn_lengths[:-1], initial=0))
    loss_positions = trajectory.loss_positions
    boundaries = [loss_positions[start] for start in sampled_starts] + [len(trajectory.ids)]
    exchange_lengths = [end - start for start, end in pairwise(boundaries)]

    turns = []
    for index in shown_indices:
        shown_tokens = min(turn_lengths[index], token_cap)
        turn_record = _shortened_turn(turn_records[index]) | {
            "number": index + 1,
            "shown_tokens": shown_tokens,
            "observation_tokens": exchange_lengths[index] - turn_lengths[index],
        }
        turns.append(TurnExcerpt(exchanges[index], sampled_starts[index], shown_tokens, turn_record))
    return Excerpt(trajectory.opening, turns, record)


def _largest_cap(lengths: Sequence[int], budget: int) -> int:
    """Return the largest cap such that the lengths, each cut to it, sum to at most `budget`.

    What a short length leaves of its equal share goes to the longer ones.
    """
    remaining = budget
    for index, length in enumerate(sorted(lengths)):
        equal_share = remaining // (len(lengths) - index)
        if length > equal_share:
            return equal_share
        remaining -= length
    return budget


def _shortened_turn(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn's record with its texts shortened, and at most `MAX_CALLS` calls and results.

    The calls share one allowance of characters, and so do their results.
    """
    calls = turn["calls"][:MAX_CALLS]
    allowance = MAX_TURN_CHARACTERS // max(1, len(calls))
    return turn | {
        "text": shortened(turn["text"], MAX_TURN_CHARACTERS),
        "calls": [_shortened_call(call, allowance) for call in calls],
        "all_calls": len(turn["calls"]),
        "observation": [shortened(text, allowance) for text in turn["observation"][:MAX_CALLS]],
    }


def _shortened_call(call: dict[str, Any], max_characters: int) -> dict[str, Any]:
    """Return a tool call's record with each of its strings shortened to about `max_characters`."""
    texts = {key: shortened(value, max_characters) for key, value in call.items() if isinstance(value, str)}
    return call | texts
