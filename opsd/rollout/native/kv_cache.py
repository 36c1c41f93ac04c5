"""Keys and values for sampling, in pages. A prompt's are held once, for all of its samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from opsd.rollout.requests import Request, SampleState
from opsd.rollout.transfer import send

# A GPU serves a page's readers in turns. A page with more of them is listed again, so that others share that work.
_MOST_READERS = 64
_NO_PAGES = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Layout:
    """Who reads and writes which page in the next few steps.

    A row is a sample's place in the batch. A split is one row's attention to one page. A page's splits lie together.
    """

    pages: np.ndarray  # those that are read
    starts: np.ndarray  # [pages + 1]: each one's first split
    filled: np.ndarray  # [steps, pages]: their tokens, with the step's own
    readers: np.ndarray  # [splits]: rows
    splits: np.ndarray  # [rows, the most that a row has], padded with -1
    slots: np.ndarray  # [steps, rows]: where each step's token goes, as page * page size + place


class KVCache:
    def __init__(self, pool: Tensor) -> None:
        """`pool` is [layers, key or value, pages, heads, page size, dim], and may hold anything.

        A page of keys lies transposed, as [dim, page size], which is how a product with queries reads it.
        """
        self.pool = pool
        self.capacity = pool.shape[2]
        self.page_size = pool.shape[4]
        self.prompt_pages = 0
        self._free = list(reversed(range(self.capacity)))
        self._pages: dict[Request | SampleState, np.ndarray] = {}
        self._prompts_on_page = np.zeros(self.capacity, dtype=np.int64)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def add_prompts(
        self, requests: Sequence[Request], token_rows: Sequence[np.ndarray], layers: Iterable[Sequence[Tensor]]
    ) -> None:
        """Copy prompts into pages. Where two of them have the same tokens for a whole page, they share it.

        Each layer has keys and values of [heads, tokens, dim], and `token_rows` says which tokens are each prompt's.
        """
        size = self.page_size
        page_by_contents: dict[bytes, int] = {}
        contents = []
        for request, prompt_rows in zip(requests, token_rows, strict=True):
            # A slot that is masked must still be finite, so the last token fills up the last page.
            slots = np.arange(self.pages_for(len(prompt_rows)) * size).clip(max=len(prompt_rows) - 1)
            pages = []
            for page_rows in prompt_rows[slots].reshape(-1, size):
                key = page_rows.tobytes()
                if key not in page_by_contents:
                    page_by_contents[key] = self._free.pop()
                    contents.append(page_rows)
                pages.append(page_by_contents[key])
            self._pages[request] = np.array(pages, dtype=np.int64)
            self._prompts_on_page[pages] += 1
        self.prompt_pages += len(contents)
        self._fill(list(page_by_contents.values()), np.concatenate(contents), layers)

    def drop_prompt(self, request: Request) -> None:
        pages = self._pages.pop(request)
        self._prompts_on_page[pages] -= 1
        unused = pages[self._prompts_on_page[pages] == 0]
        self.prompt_pages -= len(unused)
        self._free += unused.tolist()

    def pages_lacking(self, samples: Sequence[SampleState], tokens: np.ndarray) -> np.ndarray:
        """Count the further pages that each sample needs to hold so many of its own tokens."""
        return np.maximum(0, -(-tokens // self.page_size) - self._page_counts(samples))

    def reserve(self, samples: Sequence[SampleState], tokens: np.ndarray) -> np.ndarray:
        """Give each sample pages for at least so many of its own tokens. Return how many tokens its pages hold.

        A new page is not cleared, so its empty slots may hold anything.
        """
        lacking = self.pages_lacking(samples, tokens)
        for row in np.flatnonzero(lacking).tolist():
            sample = samples[row]
            pages = [self._free.pop() for _ in range(lacking[row])]
            self._pages[sample] = np.concatenate([self._pages.get(sample, _NO_PAGES), pages])
        return self._page_counts(samples) * self.page_size

    def drop_sample(self, sample: SampleState) -> None:
        self._free += self._pages.pop(sample, _NO_PAGES).tolist()

    def slots(self, owner: Request | SampleState, tokens: int) -> np.ndarray:
        """Return where the first tokens of a prompt or of a sample lie, as page * page size + place."""
        pages, places = np.divmod(np.arange(tokens), self.page_size)
        return self._pages[owner][pages] * self.page_size + places

    def clear_pages_begun_by(self, slots: np.ndarray) -> None:
        """Zero the pages whose first slot is among these, since a slot that is masked must still be finite."""
        pages, places = np.divmod(slots, self.page_size)
        self.pool.index_fill_(2, send(pages[places == 0], self.pool.device), 0)

    def by_slot(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return views of a layer's keys and values, as [pages, page size, heads, dim]."""
        key_pages, value_pages = self.pool[layer]
        return key_pages.view(key_pages.mT.shape).permute(0, 3, 1, 2), value_pages.transpose(1, 2)

    def release(self) -> None:
        self.pool = self.pool.new_empty(0)

    def layout(self, rows: Sequence[tuple[SampleState, Request]], steps: int) -> Layout:
        """Lay out the next steps of the rows, whose pages must have room for them."""
        size = self.page_size
        ahead = np.arange(steps)[:, None]
        cached = np.array([sample.cached for sample, _ in rows])

        # A row reads two runs of pages: first its prompt's, and then its own, which gain a token in each step.
        runs = [self._pages[owner] for sample, request in rows for owner in (request, sample)]
        run_tokens = np.stack([[len(request.prompt) for _, request in rows], cached + 1], axis=1).ravel()
        run_lengths = np.array([len(run) for run in runs])
        run_starts = run_lengths.cumsum() - run_lengths

        # These have an entry for each split, row by row.
        pages = np.concatenate(runs)
        run_numbers = np.repeat(np.arange(len(runs)), run_lengths)
        row_numbers, grows = np.divmod(run_numbers, 2)
        tokens_left = run_tokens[run_numbers] - size * (np.arange(len(pages)) - run_starts[run_numbers])

        by_page = pages.argsort(kind="stable")
        starts = _reading_starts(pages[by_page])
        first_splits = by_page[starts[:-1]]
        written_page, written_place = np.divmod(cached + ahead, size)
        return Layout(
            pages=pages[first_splits],
            starts=starts,
            filled=(tokens_left[first_splits] + ahead * grows[first_splits]).clip(0, size),
            readers=row_numbers[by_page],
            splits=_splits_by_row(by_page, np.bincount(row_numbers)),
            slots=pages[run_starts[1::2] + written_page] * size + written_place,
        )

    def _page_counts(self, samples: Sequence[SampleState]) -> np.ndarray:
        return np.array([len(self._pages.get(sample, _NO_PAGES)) for sample in samples], dtype=np.int64)

    def _fill(self, pages: Sequence[int], token_rows: np.ndarray, layers: Iterable[Sequence[Tensor]]) -> None:
        """Copy the tokens to the slots of the pages, in order."""
        targets = send(pages, self.pool.device)
        sources = send(token_rows, self.pool.device)

        def paged(states: Tensor) -> Tensor:
            # A pass leaves each token's heads side by side, so this gathers whole rows.
            gathered = states.transpose(0, 1).index_select(0, sources).to(self.pool.dtype)
            return gathered.unflatten(0, (len(pages), -1)).transpose(1, 2)

        for (key_pages, value_pages), (keys, values) in zip(self.pool, layers, strict=True):
            key_pages.view(key_pages.mT.shape).index_copy_(0, targets, paged(keys).mT)
            value_pages.index_copy_(0, targets, paged(values))


def _reading_starts(sorted_pages: np.ndarray) -> np.ndarray:
    """Cut the splits where their page changes, and after the most readers. Return the bounds of the pieces."""
    numbers = np.arange(len(sorted_pages))
    is_new_page = np.diff(sorted_pages, prepend=-1) != 0
    earlier_readers = numbers - np.maximum.accumulate(numbers * is_new_page)
    return np.append(np.flatnonzero(earlier_readers % _MOST_READERS == 0), len(sorted_pages))


def _splits_by_row(by_page: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the table of each row's splits. `by_page` is the order that takes them from rows to pages."""
    places = np.empty_like(by_page)
    places[by_page] = np.arange(len(by_page))
    table = np.full((len(counts), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = places
    return table
