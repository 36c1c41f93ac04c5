"""Draws each step's examples and encodes this rank's, a step ahead where there are workers."""

import copy
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise

from opsd.batching import balance
from opsd.config import Config
from opsd.data import DataOrder, image_budget_at
from opsd.distributed import World
from opsd.errors import blame
from opsd.models import Family, encode_views
from opsd.plugins import STUDENT
from opsd.preprocessing import Split, at_resolution
from opsd.types import EncodedExample, Example

_WORKERS_BESIDE_A_GPU = 4
_STUDENT_FORWARDS = 3  # what a forward and a backward cost together


@dataclass(frozen=True)
class PromptBatch:
    step: int
    examples: list[Example]  # of all ranks. An example's index here is its slot.
    own: dict[int, EncodedExample]  # this rank's, by slot. Each stays with the rank that opened its images.
    mini_batches: Sequence[range]  # the slots of each
    off_policy: Collection[int]  # the slots that are trained on their row's own reply, and not sampled


class PromptLoader:
    """Workers are threads: decoding and resizing release the GIL, and the pixels need not be copied back."""

    def __init__(
        self, split: Split, order: DataOrder, families: Mapping[str, Family], config: Config, world: World
    ) -> None:
        """`families` has the student's and each teacher's, by role."""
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
        bare = self._split.without_row_contexts()
        examples = [at_resolution(bare[row], budget, self._config) for row in rows]
        costs = list(map(self._cost, rows, examples))
        count = min(self._config.train.mini_batches, len(rows))  # the run's last step may be short
        mini_batches = [range(*ends) for ends in pairwise(len(rows) * number // count for number in range(count + 1))]
        # Each mini-batch is balanced by itself, and starts at another rank, in case it cannot fill them all.
        rank, size = self._world.dp_rank, self._world.dp_size
        slots = [
            slot for each in mini_batches for slot in balance(each, costs.__getitem__, size)[(rank - each.start) % size]
        ]
        shown = range(self._config.logging.explained_prompts if self._world.is_main else 0)
        for slot in range(len(rows)) if bare.views != self._split.views else ():
            if slot in slots or slot in shown:
                examples[slot] = at_resolution(self._split[rows[slot]], budget, self._config)
        off_policy = _off_policy_slots(step, len(rows), self._config)
        results: dict[int, Callable[[], EncodedExample]]
        if self._pool:
            results = {slot: self._pool.submit(self._encode_in_worker, examples[slot]).result for slot in slots}
        else:
            results = {slot: partial(_encode, self._families, examples[slot]) for slot in slots}
        return lambda: PromptBatch(
            step, examples, {slot: result() for slot, result in results.items()}, mini_batches, off_policy
        )

    def _cost(self, row: int, example: Example) -> int:
        rollout = self._config.rollout
        lengths = [
            each + rollout.samples_per_prompt * rollout.max_new_tokens for each in self._split.prompt_lengths(row)
        ]
        teachers = [self._families[role].decoder_flops(lengths[1]) for role in example.views if role != STUDENT]
        return _STUDENT_FORWARDS * self._families[STUDENT].decoder_flops(lengths[0]) + sum(teachers)

    def _encode_in_worker(self, example: Example) -> EncodedExample:
        if not hasattr(self._thread, "families"):  # a tokenizer changes its own settings as it is called
            self._thread.families = copy.deepcopy(self._families)
        return _encode(self._thread.families, example)


def _encode(families: Mapping[str, Family], example: Example) -> EncodedExample:
    with blame(example.origin):
        encoded = encode_views([(families[role], view) for role, view in example.views.items()])
    prompts = {role: replace(each, origin=example.origin) for role, each in zip(example.views, encoded, strict=True)}
    others = {role: prompts[role] for role in example.others}
    return EncodedExample(example, prompts[STUDENT], prompts[example.teacher_role or STUDENT], others=others)


def _off_policy_slots(step: int, prompts: int, config: Config) -> set[int]:
    """Evenly spaced over the whole run, so that a share which does not divide a step still holds over several."""
    share, before = Fraction(str(config.loss.off_policy_share)), (step - 1) * config.train.prompts_per_step
    slots = range(prompts if step > config.train.sft_steps else 0)
    return {slot for slot in slots if math.floor((before + slot + 1) * share) > math.floor((before + slot) * share)}
