"""Keys and values for sampling, in pages. A prompt's are held once, for all of its samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from opsd.rollout.requests import Request, SampleState
from opsd.rollout.transfer import send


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
        self.pool, self.capacity, self.page_size = pool, pool.shape[2], pool.shape[4]
        self.prompt_pages = 0
        self._free = list(reversed(range(self.capacity)))
        self._pages: dict[Request | SampleState, list[int]] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def add_prompt(self, request: Request, layers: Sequence[Sequence[Tensor]]) -> None:
        """Each layer has keys and values of [heads, tokens, dim]."""
        pages = self._pages[request] = [self._free.pop() for _ in range(self.pages_for(len(request.prompt)))]
        self.prompt_pages += len(pages)
        places, padding = send(pages, self.pool.device), -len(request.prompt) % self.page_size
        for layer, states in zip(self.pool, layers, strict=True):
            padded = (pad(each, (0, 0, 0, padding)).to(self.pool.dtype) for each in states)
            keys, values = (each.unflatten(1, (len(pages), -1)).transpose(0, 1) for each in padded)
            layer[0].index_copy_(0, places, keys.mT.reshape(values.shape))
            layer[1].index_copy_(0, places, values)

    def drop_prompt(self, request: Request) -> None:
        self.prompt_pages -= len(self._pages[request])
        self._free += self._pages.pop(request)

    def reserve(self, sample: SampleState, tokens: int) -> int:
        """Gives it pages for at least so many of its own tokens. Returns how many they hold."""
        pages = self._pages.setdefault(sample, [])
        while len(pages) < self.pages_for(tokens):
            pages.append(self._free.pop())
            self.pool[:, :, pages[-1]].zero_()  # a slot that is masked must still be finite
        return len(pages) * self.page_size

    def drop_sample(self, sample: SampleState) -> None:
        self._free += self._pages.pop(sample, [])

    def layout(self, rows: Sequence[tuple[SampleState, Request]], steps: int) -> Layout:
        size, groups = self.page_size, dict[Request, list[int]]()
        for row, (_, request) in enumerate(rows):
            groups.setdefault(request, []).append(row)
        # Each owner's pages, tokens and readers: first the prompts, then the samples, which grow with every step.
        owners = [(self._pages[request], len(request.prompt), members) for request, members in groups.items()]
        owners += [(self._pages[sample], sample.cached + 1, [row]) for row, (sample, _) in enumerate(rows)]
        pages = np.array([page for own, _, _ in owners for page in own])
        left = np.array([tokens - size * number for own, tokens, _ in owners for number in range(len(own))])
        counts = np.cumsum([0, *(len(own) for own, _, _ in owners)])
        starts = np.r_[0, np.repeat([len(members) for _, _, members in owners], np.diff(counts)).cumsum()]
        readers = np.array([row for own, _, members in owners for row in members * len(own)])

        ahead, firsts = np.arange(steps)[:, None], counts[len(groups) : -1]
        filled = (left + ahead * (np.arange(len(pages)) >= firsts[0])).clip(0, size)
        page, place = np.divmod(np.array([sample.cached for sample, _ in rows]) + ahead, size)
        by_row = np.bincount(readers)
        splits = np.full((len(rows), by_row.max()), -1)
        splits[np.arange(by_row.max()) < by_row[:, None]] = readers.argsort(kind="stable")
        return Layout(pages, starts, filled, readers, splits, pages[firsts + page] * size + place)
