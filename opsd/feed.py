"""Draws each step's examples and encodes this rank's, a step ahead where there are workers."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from opsd.batching.plan import balance
from opsd.config.schema import Config
from opsd.data.order import DataOrder, image_budget_at
from opsd.data.rows import blame
from opsd.dataset import Split
from opsd.fitting import at_resolution
from opsd.models.encoding import encode_views
from opsd.models.families.base import Family
from opsd.runtime.world import World
from opsd.types import Example, Group

_WORKERS_BESIDE_A_GPU = 4
_STUDENT_FORWARDS = 3  # a forward and a backward cost about this many


@dataclass(frozen=True)
class Draw:
    examples: list[Example]  # of all ranks
    slots: list[int]  # which of them this rank takes. Each stays with the rank that opened its images.
    groups: list[Group]  # for those, without completions


class Feed:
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
        self._own = threading.local()
        self._started: dict[int, Callable[[], Draw]] = {}

    def take(self, step: int) -> Draw:
        finish = self._started.pop(step, None) or self._start(step)
        if self._pool and step < self._order.steps:
            self._started = {step + 1: self._start(step + 1)}
        return finish()

    def _start(self, step: int) -> Callable[[], Draw]:
        rows, budget = self._order.rows_of(step), image_budget_at(step, self._config)
        examples = [at_resolution(self._split[row], budget, self._config) for row in rows]
        costs = [self._cost(row) for row in rows]
        slots = balance(range(len(rows)), costs.__getitem__, self._world.replicas)[self._world.replica]
        results: list[Callable[[], Group]]
        if self._pool:
            results = [self._pool.submit(self._encode_in_worker, examples[slot]).result for slot in slots]
        else:
            results = [partial(_encode, self._families, examples[slot]) for slot in slots]
        return lambda: Draw(examples, slots, [result() for result in results])

    def _cost(self, row: int) -> int:
        rollout = self._config.rollout
        lengths = [
            each + rollout.samples_per_prompt * rollout.max_new_tokens for each in self._split.prompt_lengths(row)
        ]
        student, *teacher = (family.decoder_flops(n) for family, n in zip(self._families, lengths, strict=False))
        return _STUDENT_FORWARDS * student + sum(teacher)

    def _encode_in_worker(self, example: Example) -> Group:
        if not hasattr(self._own, "families"):
            self._own.families = copy.deepcopy(self._families)  # a tokenizer changes its own settings as it is called
        return _encode(self._own.families, example)


def _encode(families: Sequence[Family], example: Example) -> Group:
    """Without a teacher, the student's prompt stands in for its."""
    with blame(example.origin):
        prompts = encode_views(list(zip(families, (example.student, example.teacher), strict=False)))
    return Group(example, prompts[0], prompts[-1], ())
