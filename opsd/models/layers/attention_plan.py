"""Planning which keys each query of a packed sequence attends to, so that one variable-length kernel call suffices.

A "row" is a token's index among the keys: first come those of the prefix cache, and then the sequence's own.

The queries are cut into spans, such as one completion. Each span gets a gathered copy of the rows that precede it, so
that it needs only a causal mask aligned with its last key. A prefix that is too long to copy for every span is left
out. Instead, a second call without a mask lets the queries of all those spans attend to it together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from opsd.types import Segment

# From this length on, a prefix that several prompts share is not copied.
LONG_PREFIX = 512
# A prompt is copied for each of its completions if that adds no more rows than this, or than the completions have.
CHEAP_COPY_ROWS = 2048


@dataclass(frozen=True)
class KernelCall:
    """The inputs of one variable-length attention call, as indices. Each span of queries has its own span of keys.

    Attributes:
        query_indices: The queries of all spans, concatenated.
        key_rows: The rows of all spans' keys, concatenated. A row can occur several times.
        query_lengths: The number of queries in each span.
        key_lengths: The number of keys in each span.
    """

    query_indices: np.ndarray
    key_rows: np.ndarray
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]

    @classmethod
    def from_spans(cls, query_indices: Sequence[np.ndarray], key_rows: Sequence[np.ndarray]) -> "KernelCall":
        """Build one kernel call from the query indices and the key rows of each span."""
        return cls(
            query_indices=np.concatenate(query_indices),
            key_rows=np.concatenate(key_rows),
            query_lengths=tuple(len(indices) for indices in query_indices),
            key_lengths=tuple(len(rows) for rows in key_rows),
        )


@dataclass(frozen=True)
class AttentionPlan:
    """The one or two kernel calls that compute a layer's attention.

    Attributes:
        causal: The call with a causal mask. Its query indices are tokens of the sequence, in order.
        shared: The unmasked call for prefixes that are not copied, if any. Its query indices refer to the queries of
            `causal`.
    """

    causal: KernelCall
    shared: KernelCall | None


@dataclass(frozen=True)
class _Span:
    """Queries that one causal mask can serve, with the keys that they attend to."""

    query_indices: np.ndarray  # tokens of the sequence
    key_rows: np.ndarray  # all that its last query attends to, in order
    shared_length: int = 0  # how many of the first `key_rows` are left to the second call


def prompt_rows(
    segments: Sequence[Segment], cached_rows: Sequence[np.ndarray] = (), cached_tokens: int = 0
) -> list[np.ndarray]:
    """Return, for each prompt, the indices of its tokens among the keys, including those of a prefix that it shares.

    Args:
        segments: The prompts and completions of a packed sequence.
        cached_rows: The same indices for the prompts in the prefix cache, which come first in the result.
        cached_tokens: The number of keys in the prefix cache, which precede those of the sequence.
    """
    rows_by_prompt = list(cached_rows)
    start = cached_tokens
    for segment in segments:
        rows = np.arange(start, start + segment.prompt)
        if segment.prefix_length:
            prefix_rows = rows_by_prompt[segment.prefix_owner][: segment.prefix_length]
            rows = np.concatenate([prefix_rows, rows])
        rows_by_prompt.append(rows)
        start += segment.prompt + sum(segment.completions)
    return rows_by_prompt


def plan_attention(
    segments: Sequence[Segment], cached_rows: Sequence[np.ndarray], cached_tokens: int, is_last_layer: bool
) -> AttentionPlan:
    """Plan one layer's attention over a packed sequence, in which each completion attends to its prompt and itself.

    In the last layer, only the last token of each prompt gets a query, since the other outputs predict nothing that is
    needed. `cached_rows` and `cached_tokens` describe the prefix cache, as for `prompt_rows`.
    """
    spans: list[_Span] = []
    rows_by_segment = prompt_rows(segments, cached_rows, cached_tokens)[len(cached_rows) :]
    for segment, rows in zip(segments, rows_by_segment, strict=True):
        prompt_queries = 1 if is_last_layer else segment.prompt
        spans += _segment_spans(segment, rows, prompt_queries, cached_tokens)

    query_indices = [span.query_indices for span in spans]
    copied_rows = [span.key_rows[span.shared_length :] for span in spans]
    return AttentionPlan(KernelCall.from_spans(query_indices, copied_rows), _shared_call(spans))


def plan_continuations(
    new_lengths: Sequence[int], key_lengths: Sequence[int], prompts: Sequence[tuple[int, int]], is_last_layer: bool
) -> AttentionPlan:
    """Plan one layer's attention for cached completions that each get several new tokens, such as an observation.

    The keys must be laid out as those of every completion, followed by those of every prompt. None are copied: the
    causal call covers the completions, and the shared call the prompts.

    Args:
        new_lengths: The number of new tokens of each completion.
        key_lengths: The number of keys of each completion, including its new tokens but not its prompt.
        prompts: For each prompt, its length and how many consecutive completions belong to it.
        is_last_layer: Whether only the last new token of each completion needs a query.
    """
    if is_last_layer:
        query_lengths = (1,) * len(new_lengths)
        query_indices = np.cumsum(new_lengths) - 1
    else:
        query_lengths = tuple(new_lengths)
        query_indices = np.arange(sum(new_lengths))
    completion_keys = sum(key_lengths)
    causal = KernelCall(query_indices, np.arange(completion_keys), query_lengths, tuple(key_lengths))

    prompt_lengths, completion_counts = zip(*prompts, strict=True)
    completion_bounds = pairwise(accumulate(completion_counts, initial=0))
    queries_per_prompt = tuple(sum(query_lengths[start:end]) for start, end in completion_bounds)
    prompt_key_rows = completion_keys + np.arange(sum(prompt_lengths))
    shared = KernelCall(np.arange(len(query_indices)), prompt_key_rows, queries_per_prompt, prompt_lengths)
    return AttentionPlan(causal, shared)


def _segment_spans(
    segment: Segment, rows_of_prompt: np.ndarray, prompt_queries: int, cached_tokens: int
) -> Iterator[_Span]:
    """Yield the spans of queries for one prompt and its completions, deciding which keys are copied and which shared.

    Args:
        segment: The lengths of the prompt and its completions.
        rows_of_prompt: The indices of the whole prompt's tokens among the keys.
        prompt_queries: How many of the prompt's last tokens get a query.
        cached_tokens: The number of keys in the prefix cache, by which a key's row exceeds its token's index.
    """
    completion_lengths = [length for length in segment.completions if length]
    long_prefix_length = segment.prefix_length if segment.prefix_length >= LONG_PREFIX else 0
    extra_rows_if_copied = (len(rows_of_prompt) - long_prefix_length) * (len(completion_lengths) - 1)
    copies_prompt = extra_rows_if_copied <= max(CHEAP_COPY_ROWS, sum(completion_lengths))
    shared_length = long_prefix_length if copies_prompt else len(rows_of_prompt)

    completion_spans = []
    start = rows_of_prompt[-1] + 1
    for length in completion_lengths:
        rows = np.arange(start, start + length)
        completion_spans.append(_Span(rows - cached_tokens, np.concatenate([rows_of_prompt, rows]), shared_length))
        start += length

    prompt_query_indices = rows_of_prompt[-prompt_queries:] - cached_tokens
    if copies_prompt and completion_spans:
        # The first completion directly follows its prompt, so the two form one span, which saves a copy.
        first_span = completion_spans.pop(0)
        yield replace(first_span, query_indices=np.concatenate([prompt_query_indices, first_span.query_indices]))
    else:
        yield _Span(prompt_query_indices, rows_of_prompt, long_prefix_length)
    yield from completion_spans


def _shared_call(spans: Sequence[_Span]) -> KernelCall | None:
    """Plan the unmasked call in which all spans with the same uncopied prefix attend to it together.

    Returns `None` if every span has a copy of all its keys.
    """
    # A prefix is identified by its last row.
    rows_by_prefix: dict[int, np.ndarray] = {}
    queries_by_prefix: dict[int, list[np.ndarray]] = {}
    start = 0
    for span in spans:
        end = start + len(span.query_indices)
        if span.shared_length:
            last_row = span.key_rows[span.shared_length - 1]
            rows_by_prefix[last_row] = span.key_rows[: span.shared_length]
            queries_by_prefix.setdefault(last_row, []).append(np.arange(start, end))
        start = end

    if not rows_by_prefix:
        return None
    query_indices = [np.concatenate(indices) for indices in queries_by_prefix.values()]
    return KernelCall.from_spans(query_indices, list(rows_by_prefix.values()))
