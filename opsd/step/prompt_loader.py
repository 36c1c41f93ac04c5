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
    run_steps: int  # how many the whole run has
    examples: list[Example]  # of all ranks. An example's index here is its slot.
    encoded: dict[int, EncodedExample]  # this rank's, by slot. Each stays with the rank that opened its images.
    mini_batches: Sequence[range]  # the slots of each
    off_policy: Collection[int]  # the slots that are trained on their demonstration, and not sampled


class PromptLoader:
    """Workers are threads: decoding and resizing release the GIL, and the pixels need not be copied back."""

    def __init__(
        self, split: Split, order: DataOrder, families: Mapping[str, Family], config: Config, world: World
    ) -> None:
        """`families` has the student's and each teacher's, by role."""
        self._split = split
        self._order = order
        self._families = families
        self._config = config
        self._world = world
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
        """Draw a step's rows and start to encode this rank's. The function that it returns waits for them."""
        rows = self._order.rows_of(step)
        budget = image_budget_at(step, self._config)
        without_contexts = self._split.without_row_contexts()
        examples = [at_resolution(without_contexts[row], budget, self._config) for row in rows]
        mini_batches = _mini_batch_slots(len(rows), self._config.train.mini_batches)
        local_slots = self._local_slots(mini_batches, costs=list(map(self._cost, rows, examples)))
        if without_contexts.views != self._split.views:
            # A context may take long over its images, so it runs only for the rows that this rank trains or shows.
            shown_slots = range(self._config.logging.explained_prompts if self._world.is_main else 0)
            for slot, row in enumerate(rows):
                if slot in local_slots or slot in shown_slots:
                    examples[slot] = at_resolution(self._split[row], budget, self._config)
        off_policy = _off_policy_slots(step, len(rows), self._config)

        results: dict[int, Callable[[], EncodedExample]]
        if self._pool:
            results = {slot: self._pool.submit(self._encode_in_worker, examples[slot]).result for slot in local_slots}
        else:
            results = {slot: partial(encode_example, self._families, examples[slot]) for slot in local_slots}

        def finish() -> PromptBatch:
            encoded = {slot: result() for slot, result in results.items()}
            return PromptBatch(step, self._order.steps, examples, encoded, mini_batches, off_policy)

        return finish

    def _local_slots(self, mini_batches: Sequence[range], costs: Sequence[int]) -> list[int]:
        """Choose this rank's slots, so that the ranks have like work in each mini-batch."""
        ranks = self._world.dp_size
        slots = []
        for mini_batch in mini_batches:
            shares = balance(mini_batch, costs.__getitem__, ranks)
            # Each mini-batch starts at another rank, in case it cannot fill them all.
            slots += shares[(self._world.dp_rank - mini_batch.start) % ranks]
        return slots

    def _cost(self, row: int, example: Example) -> int:
        """Estimate an example's FLOPs, if all of its samples run to the cap."""
        completion_tokens = self._config.rollout.samples_per_prompt * self._config.rollout.max_new_tokens
        student_length, teacher_length = self._split.prompt_lengths(row)
        flops = _STUDENT_FORWARDS * self._families[STUDENT].decoder_flops(student_length + completion_tokens)
        for role in example.views.keys() - {STUDENT}:
            flops += self._families[role].decoder_flops(teacher_length + completion_tokens)
        return flops

    def _encode_in_worker(self, example: Example) -> EncodedExample:
        if not hasattr(self._thread, "families"):  # a tokenizer changes its own settings as it is called
            self._thread.families = copy.deepcopy(self._families)
        return encode_example(self._thread.families, example)


def encode_example(families: Mapping[str, Family], example: Example) -> EncodedExample:
    views = example.views
    with blame(example.origin):
        prompts = encode_views([(families[role], view) for role, view in views.items()])
    prompts = [replace(prompt, origin=example.origin) for prompt in prompts]
    return EncodedExample(example, dict(zip(views, prompts, strict=True)))


def _mini_batch_slots(prompts: int, mini_batches: int) -> list[range]:
    count = min(mini_batches, prompts)  # the run's last step may be short
    boundaries = [prompts * number // count for number in range(count + 1)]
    return [range(start, end) for start, end in pairwise(boundaries)]


def _off_policy_slots(step: int, prompts: int, config: Config) -> set[int]:
    """Choose the slots of `loss.off_policy_share`.

    They are evenly spaced over the whole run, so that a share which does not divide a step still holds over several.
    """
    if step <= config.train.sft_steps:
        return set()
    share = Fraction(str(config.loss.off_policy_share))
    drawn = (step - 1) * config.train.prompts_per_step
    slots = range(prompts)
    return {slot for slot in slots if math.floor((drawn + slot + 1) * share) > math.floor((drawn + slot) * share)}
