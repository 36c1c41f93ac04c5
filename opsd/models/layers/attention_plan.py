"""Works out which keys each query of a packed sequence attends to, in a form that takes one kernel call.

A row is a token's place among the keys: first come those of the prefix cache, and then the sequence's own.

The queries are cut into stretches, such as a completion. Each stretch gets a copy of the rows that precede it, so that
a causal mask, aligned with its last key, is all that it needs. Rows that are too many to copy for each of their readers
are left out of that, and a second call lets all of those readers attend to them together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from opsd.types import Segment

# A prefix that other prompts have too is not copied from this length on.
LONG_PREFIX = 512
# A prompt is copied for each of its completions if that adds no more rows than this, or than the completions have.
CHEAP_COPIES = 2048


@dataclass(frozen=True)
class KernelCall:
    """Stretches of queries, end to end, and the rows of each one's keys."""

    queries: np.ndarray
    rows: np.ndarray
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]

    @classmethod
    def of(cls, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> "KernelCall":
        return cls(np.concatenate(queries), np.concatenate(rows), tuple(map(len, queries)), tuple(map(len, rows)))


@dataclass(frozen=True)
class AttentionPlan:
    causal: KernelCall  # its queries are tokens of the sequence, in order
    shared: KernelCall | None  # its queries are places among those of `causal`


@dataclass(frozen=True)
class _Stretch:
    tokens: np.ndarray  # whose queries it has
    rows: np.ndarray  # all that its last token sees, in order
    shared: int = 0  # how many of the first rows are left to the second call


def prompt_rows(
    segments: Sequence[Segment], cached: Sequence[np.ndarray] = (), cached_tokens: int = 0
) -> list[np.ndarray]:
    """Return the rows of each prompt's tokens, for the `cached` prompts and then for the segments'."""
    prompts = list(cached)
    start = cached_tokens
    for segment in segments:
        rows = np.arange(start, start + segment.prompt)
        if segment.prefix_length:
            rows = np.concatenate([prompts[segment.prefix_owner][: segment.prefix_length], rows])
        prompts.append(rows)
        start += segment.prompt + sum(segment.completions)
    return prompts


def plan_attention(
    segments: Sequence[Segment], cached: Sequence[np.ndarray], cached_tokens: int, is_last_layer: bool
) -> AttentionPlan:
    """Plan a layer's attention. In the last layer, only a prompt's last token is read, so the others get no query."""
    stretches: list[_Stretch] = []
    prompts = prompt_rows(segments, cached, cached_tokens)[len(cached) :]
    for segment, rows in zip(segments, prompts, strict=True):
        prompt_queries = 1 if is_last_layer else segment.prompt
        stretches += _stretches(segment, rows, prompt_queries, cached_tokens)
    queries = [stretch.tokens for stretch in stretches]
    copied_rows = [stretch.rows[stretch.shared :] for stretch in stretches]
    return AttentionPlan(KernelCall.of(queries, copied_rows), _shared_call(stretches))


def plan_continuations(
    fed: Sequence[int], own_keys: Sequence[int], prompts: Sequence[tuple[int, int]], is_last_layer: bool
) -> AttentionPlan:
    """Plan a layer's attention for completions that go on with `fed` tokens each. Nothing is copied.

    The rows are each completion's `own_keys`, which end with its fed tokens, and then each prompt's. `prompts` has
    each one's length, and how many of the completions, in their order, follow it.
    """
    query_lengths = [1] * len(fed) if is_last_layer else list(fed)
    queries = np.cumsum(fed) - 1 if is_last_layer else np.arange(sum(fed))
    causal = KernelCall(queries, np.arange(sum(own_keys)), tuple(query_lengths), tuple(own_keys))

    prompt_lengths, followers = zip(*prompts, strict=True)
    readers = tuple(sum(query_lengths[start:end]) for start, end in pairwise(accumulate(followers, initial=0)))
    rows = sum(own_keys) + np.arange(sum(prompt_lengths))
    return AttentionPlan(causal, KernelCall(np.arange(len(queries)), rows, readers, prompt_lengths))


def _stretches(segment: Segment, prompt: np.ndarray, prompt_queries: int, cached_tokens: int) -> Iterator[_Stretch]:
    """Cut one prompt's queries and those of its completions into stretches. `prompt` has its rows."""
    lengths = [length for length in segment.completions if length]
    shared_prefix = segment.prefix_length if segment.prefix_length >= LONG_PREFIX else 0
    added_rows = (len(prompt) - shared_prefix) * (len(lengths) - 1)
    is_copied = added_rows <= max(CHEAP_COPIES, sum(lengths))

    completions = []
    start = prompt[-1] + 1
    for length in lengths:
        rows = np.arange(start, start + length)
        shared = shared_prefix if is_copied else len(prompt)
        completions.append(_Stretch(rows - cached_tokens, np.concatenate([prompt, rows]), shared))
        start += length

    prompt_tokens = prompt[-prompt_queries:] - cached_tokens
    if is_copied and completions:  # the first lies right behind its prompt, so the two need no copy
        first = completions.pop(0)
        yield replace(first, tokens=np.concatenate([prompt_tokens, first.tokens]))
    else:
        yield _Stretch(prompt_tokens, prompt, shared_prefix)
    yield from completions


def _shared_call(stretches: Sequence[_Stretch]) -> KernelCall | None:
    """Join the stretches that leave the same rows to the second call. The last of those rows tells which they are."""
    rows: dict[int, np.ndarray] = {}
    readers: dict[int, list[np.ndarray]] = {}
    start = 0
    for stretch in stretches:
        end = start + len(stretch.tokens)
        if stretch.shared:
            last_row = stretch.rows[stretch.shared - 1]
            rows[last_row] = stretch.rows[: stretch.shared]
            readers.setdefault(last_row, []).append(np.arange(start, end))
        start = end
    if not rows:
        return None
    return KernelCall.of([np.concatenate(places) for places in readers.values()], list(rows.values()))
