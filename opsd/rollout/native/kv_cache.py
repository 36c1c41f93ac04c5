"""The paged KV cache, and the page table of a decode batch. A prompt is cached once for all of its samples.

A page stores the keys and values of `page_size` tokens. A slot is the place of one token, numbered
`page * page_size + offset`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from opsd.rollout.requests import Request, SampleState
from opsd.rollout.transfer import send

# One GPU program handles all rows that attend to a page, a few at a time. A page with more rows than this is listed
# several times, so that several programs share the work.
_MAX_READERS_PER_PAGE = 64
_NO_PAGES = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class PageLayout:
    """The page table of a batch for its next few decode steps: which rows attend to and write to which pages.

    A row is a sample's place in the batch. A split is the attention of one row to one page. Splits are numbered page by
    page, so that a page is loaded once for all rows that share it.

    Attributes:
        pages: [pages] the pages that are attended to. One that many rows share is listed several times.
        starts: [pages + 1] the first split of each listed page, and then the number of splits.
        filled: [steps, pages] the number of tokens on each listed page, including the one that the step writes.
        readers: [splits] the row of each split.
        splits: [rows, max splits per row] the splits of each row, padded with -1.
        slots: [steps, rows] the slot to which each step writes each row's key and value.
    """

    pages: np.ndarray
    starts: np.ndarray
    filled: np.ndarray
    readers: np.ndarray
    splits: np.ndarray
    slots: np.ndarray


class KVCache:
    """A pool of KV cache pages, and their allocation to prompts and samples.

    A sample's pages have only its tokens after the prompt.

    Attributes:
        pool: The keys and values of all pages.
        capacity: The number of pages in the pool.
        page_size: The number of tokens on a page.
        num_prompt_pages: The number of pages that prompts occupy.
    """

    def __init__(self, pool: Tensor) -> None:
        """Manage a `pool` of [layers, key or value, pages, heads, page size, dim], which may be uninitialised.

        A page of keys is stored transposed, as [dim, page size], which is the order in which a product with the queries
        loads it.
        """
        self.pool = pool
        self.capacity = pool.shape[2]
        self.page_size = pool.shape[4]
        self.num_prompt_pages = 0
        self._free_pages = list(reversed(range(self.capacity)))
        # The pages of each request's prompt and of each sample, in the order of their tokens.
        self._page_tables: dict[Request | SampleState, np.ndarray] = {}
        self._prompt_ref_counts = np.zeros(self.capacity, dtype=np.int64)  # the number of prompts that use each page

    @property
    def num_free_pages(self) -> int:
        """The number of pages that no prompt or sample uses."""
        return len(self._free_pages)

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages needed for this many tokens, rounding up."""
        return (tokens + self.page_size - 1) // self.page_size

    def add_prompts(
        self, requests: Sequence[Request], token_indices: Sequence[np.ndarray], layers: Iterable[Sequence[Tensor]]
    ) -> None:
        """Allocate pages for prefilled prompts, and copy their keys and values in.

        Prompts that share a whole page of tokens in the prefill, as a common prefix does, share that page here too.

        Args:
            requests: The requests whose prompts are cached.
            token_indices: For each request, the indices of its prompt's tokens along the token axis of `layers`.
            layers: Each layer's keys and values, both [heads, tokens, dim].
        """
        page_size = self.page_size
        page_by_contents: dict[bytes, int] = {}
        new_page_contents = []
        for request, prompt_indices in zip(requests, token_indices, strict=True):
            # A masked slot must still be finite, so the last token is repeated to fill up the last page.
            padded_length = self.pages_for(len(prompt_indices)) * page_size
            padded_positions = np.arange(padded_length).clip(max=len(prompt_indices) - 1)
            pages = []
            for page_contents in prompt_indices[padded_positions].reshape(-1, page_size):
                key = page_contents.tobytes()
                if key not in page_by_contents:
                    page_by_contents[key] = self._free_pages.pop()
                    new_page_contents.append(page_contents)
                pages.append(page_by_contents[key])
            self._page_tables[request] = np.array(pages, dtype=np.int64)
            self._prompt_ref_counts[pages] += 1
        self.num_prompt_pages += len(new_page_contents)
        self._write_pages(list(page_by_contents.values()), np.concatenate(new_page_contents), layers)

    def drop_prompt(self, request: Request) -> None:
        """Free the pages of a request's prompt, except those that another prompt still shares."""
        pages = self._page_tables.pop(request)
        self._prompt_ref_counts[pages] -= 1
        unused_pages = pages[self._prompt_ref_counts[pages] == 0]
        self.num_prompt_pages -= len(unused_pages)
        self._free_pages += unused_pages.tolist()

    def missing_pages(self, samples: Sequence[SampleState], tokens: np.ndarray) -> np.ndarray:
        """Return how many more pages each sample needs to store its number of `tokens` after the prompt."""
        required_pages = (tokens + self.page_size - 1) // self.page_size
        return np.maximum(0, required_pages - self._page_counts(samples))

    def reserve(self, samples: Sequence[SampleState], tokens: np.ndarray) -> np.ndarray:
        """Allocate pages until each sample can store its number of `tokens`, and return each one's capacity in tokens.

        A new page is not cleared, so its empty slots may contain anything.
        """
        missing_pages = self.missing_pages(samples, tokens)
        for index in np.flatnonzero(missing_pages).tolist():
            sample = samples[index]
            new_pages = [self._free_pages.pop() for _ in range(missing_pages[index])]
            self._page_tables[sample] = np.concatenate([self._page_tables.get(sample, _NO_PAGES), new_pages])
        return self._page_counts(samples) * self.page_size

    def drop_sample(self, sample: SampleState) -> None:
        """Free a sample's pages, if it has any. Its prompt's pages stay."""
        self._free_pages += self._page_tables.pop(sample, _NO_PAGES).tolist()

    def slots(self, owner: Request | SampleState, tokens: int) -> np.ndarray:
        """Return the cache slots of a prompt's or a sample's first `tokens` tokens, as `page * page_size + offset`."""
        page_indices, offsets = np.divmod(np.arange(tokens), self.page_size)
        return self._page_tables[owner][page_indices] * self.page_size + offsets

    def zero_new_pages(self, slots: np.ndarray) -> None:
        """Zero each page whose first slot is among the `slots` that are about to be written.

        Such a page is uninitialised, and attention needs even its masked slots to be finite.
        """
        pages, offsets = np.divmod(slots, self.page_size)
        self.pool.index_fill_(2, send(pages[offsets == 0], self.pool.device), 0)

    def views_by_slot(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return views of a layer's keys and values as [pages, page size, heads, dim], to index by page and offset."""
        key_pages, value_pages = self.pool[layer]
        transposed_keys = key_pages.view(key_pages.mT.shape)  # [pages, heads, dim, page size], as they are stored
        return transposed_keys.permute(0, 3, 1, 2), value_pages.transpose(1, 2)

    def release(self) -> None:
        """Drop the pool to free its memory, even if something still refers to this cache."""
        self.pool = self.pool.new_empty(0)

    def layout(self, rows: Sequence[tuple[SampleState, Request]], steps: int) -> PageLayout:
        """Build the page table for the next `steps` decode steps of a batch.

        `rows` has each running sample with its request. The samples must already have pages for those steps.
        """
        page_size = self.page_size
        step_offsets = np.arange(steps)[:, None]  # [steps, 1]
        cached_tokens = np.array([sample.num_cached_tokens for sample, _ in rows])  # [rows]

        # Each row attends to two runs of pages: its prompt's, and then its sample's, which gain a token in each step.
        runs = []
        for sample, request in rows:
            runs.append(self._page_tables[request])
            runs.append(self._page_tables[sample])
        prompt_tokens = [len(request.prompt) for _, request in rows]
        run_tokens = np.stack([prompt_tokens, cached_tokens + 1], axis=1).ravel()  # [runs], at the first step
        run_lengths = np.array([len(run) for run in runs])  # [runs], in pages
        run_starts = run_lengths.cumsum() - run_lengths

        # A split is one row's attention to one page. These arrays are [splits], ordered by row.
        split_pages = np.concatenate(runs)
        split_runs = np.repeat(np.arange(len(runs)), run_lengths)
        split_rows, is_sample_page = np.divmod(split_runs, 2)
        index_in_run = np.arange(len(split_pages)) - run_starts[split_runs]
        tokens_from_page_on = run_tokens[split_runs] - page_size * index_in_run

        # Order the splits by page instead, so that all rows that share a page attend to it together.
        page_order = split_pages.argsort(kind="stable")
        starts = _page_boundaries(split_pages[page_order])
        first_splits = page_order[starts[:-1]]  # [pages]
        filled = tokens_from_page_on[first_splits] + step_offsets * is_sample_page[first_splits]  # [steps, pages]

        write_index_in_run, write_offsets = np.divmod(cached_tokens + step_offsets, page_size)  # [steps, rows]
        sample_run_starts = run_starts[1::2]
        write_pages = split_pages[sample_run_starts + write_index_in_run]
        return PageLayout(
            pages=split_pages[first_splits],
            starts=starts,
            filled=filled.clip(0, page_size),
            readers=split_rows[page_order],
            splits=_splits_by_row(page_order, np.bincount(split_rows)),
            slots=write_pages * page_size + write_offsets,
        )

    def _page_counts(self, samples: Sequence[SampleState]) -> np.ndarray:
        """Return the number of pages that each sample has, without its prompt's."""
        return np.array([len(self._page_tables.get(sample, _NO_PAGES)) for sample in samples], dtype=np.int64)

    def _write_pages(self, pages: Sequence[int], token_indices: np.ndarray, layers: Iterable[Sequence[Tensor]]) -> None:
        """Fill whole pages of every layer with keys and values from a prefill.

        Args:
            pages: The pages to fill.
            token_indices: [pages * page size] the prefill's token for each slot of those pages.
            layers: Each layer's keys and values, both [heads, tokens, dim].
        """
        target_pages = send(pages, self.pool.device)
        source_tokens = send(token_indices, self.pool.device)

        def to_pages(states: Tensor) -> Tensor:
            # A prefill stores each token's heads side by side, so this gathers contiguous rows.
            gathered = states.transpose(0, 1).index_select(0, source_tokens).to(self.pool.dtype)  # [slots, heads, dim]
            return gathered.unflatten(0, (len(pages), -1)).transpose(1, 2)  # [pages, heads, page size, dim]

        for (key_pages, value_pages), (keys, values) in zip(self.pool, layers, strict=True):
            key_pages.view(key_pages.mT.shape).index_copy_(0, target_pages, to_pages(keys).mT)  # stored transposed
            value_pages.index_copy_(0, target_pages, to_pages(values))


def _page_boundaries(sorted_pages: np.ndarray) -> np.ndarray:
    """Cut a sorted array of page numbers into runs of one page, each at most `_MAX_READERS_PER_PAGE` long.

    Returns the index at which each run starts, followed by the array's length. Each run becomes one entry of
    `PageLayout.pages`, and is handled by one GPU program per key head.
    """
    indices = np.arange(len(sorted_pages))
    is_new_page = np.diff(sorted_pages, prepend=-1) != 0
    first_index_of_page = np.maximum.accumulate(indices * is_new_page)
    is_run_start = (indices - first_index_of_page) % _MAX_READERS_PER_PAGE == 0
    return np.append(np.flatnonzero(is_run_start), len(sorted_pages))


def _splits_by_row(page_order: np.ndarray, splits_per_row: np.ndarray) -> np.ndarray:
    """Return the [rows, max splits per row] table of each row's splits, padded with -1.

    A split is one row's attention to one page, and the table has its index among the splits sorted by page.

    Args:
        page_order: [splits] the permutation that sorts the splits from row order into page order.
        splits_per_row: [rows] the number of splits that each row has.
    """
    inverse_order = np.empty_like(page_order)
    inverse_order[page_order] = np.arange(len(page_order))
    max_splits = splits_per_row.max()
    table = np.full((len(splits_per_row), max_splits), -1)
    is_split = np.arange(max_splits) < splits_per_row[:, None]
    table[is_split] = inverse_order
    return table
