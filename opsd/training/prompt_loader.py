"""Draws each step's examples and encodes this rank's, a step ahead where there are workers."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from opsd.batching import balance
from opsd.config import Config
from opsd.data import DataOrder, image_budget_at
from opsd.distributed import World
from opsd.errors import blame
from opsd.models import Family, encode_views
from opsd.preprocessing import Split, at_resolution
from opsd.types import EncodedExample, Example

_WORKERS_BESIDE_A_GPU = 4
_STUDENT_FORWARDS = 3  # what a forward and a backward cost together


@dataclass(frozen=True)
class PromptBatch:
    step: int
    examples: list[Example]  # of all ranks. An example's index here is its slot.
    own: dict[int, EncodedExample]  # this rank's, by slot. Each stays with the rank that opened its images.


class PromptLoader:
    """Workers are threads: decoding and resizing release the GIL, and the pixels need not be copied back."""

    def __init__(
        self, split: Split, order: DataOrder, families: Sequence[Family], config: Config, world: World
    ) -> None:
        """`families` has the student's, and the teacher's if there is one."""
        self._split, self._order, self._families, self._config, self._world = split, order, families, config, world
        workers = config.data.workers
        if workers is None:  # on a CPU they would only take cores from the model
            workers = 0 if world.device.type == "cpu" else _WORKERS_BESIDE_A_GPU
        self._pool = ThreadPoolExecutor(workers) if workers else None
        self._thread = threading.local()
        self._started: dict[int, Callable[[], PromptBatch]] = {}

    def load(self, step: int) -> PromptBatch:
        finish = self._started.pop(step, None) or self._start(step)
        if self._pool and step < self._order.steps:
            self._started = {step + 1: self._start(step + 1)}
        return finish()

    def _start(self, step: int) -> Callable[[], PromptBatch]:
        rows, budget = self._order.rows_of(step), image_budget_at(step, self._config)
        examples = [at_resolution(self._split[row], budget, self._config) for row in rows]
        costs = [self._cost(row) for row in rows]
        slots = balance(range(len(rows)), costs.__getitem__, self._world.dp_size)[self._world.dp_rank]
        results: dict[int, Callable[[], EncodedExample]]
        if self._pool:
            results = {slot: self._pool.submit(self._encode_in_worker, examples[slot]).result for slot in slots}
        else:
            results = {slot: partial(_encode, self._families, examples[slot]) for slot in slots}
        return lambda: PromptBatch(step, examples, {slot: result() for slot, result in results.items()})

    def _cost(self, row: int) -> int:
        rollout = self._config.rollout
        lengths = [
            each + rollout.samples_per_prompt * rollout.max_new_tokens for each in self._split.prompt_lengths(row)
        ]
        student, *teacher = (family.decoder_flops(n) for family, n in zip(self._families, lengths, strict=False))
        return _STUDENT_FORWARDS * student + sum(teacher)

    def _encode_in_worker(self, example: Example) -> EncodedExample:
        if not hasattr(self._thread, "families"):  # a tokenizer changes its own settings as it is called
            self._thread.families = copy.deepcopy(self._families)
        return _encode(self._thread.families, example)


def _encode(families: Sequence[Family], example: Example) -> EncodedExample:
    with blame(example.origin):
        prompts = encode_views(list(zip(families, (example.student, example.teacher), strict=False)))
    prompts = [replace(prompt, origin=example.origin) for prompt in prompts]
    return EncodedExample(example, prompts[0], prompts[-1])
