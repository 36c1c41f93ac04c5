"""The stage that draws a step's examples, divides them among the ranks, and encodes this rank's prompts."""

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
from opsd.preprocessing import Split, with_image_budget
from opsd.types import EncodedExample, Example

_DEFAULT_GPU_WORKERS = 4
_STUDENT_FORWARDS = 3  # a forward and a backward pass together cost about three forward passes


@dataclass(frozen=True)
class PromptBatch:
    """The examples of one step. Later stages identify an example by its index in `examples`.

    Attributes:
        step: The number of the step, counting from 1.
        run_steps: The number of steps in the whole run.
        examples: The examples of all ranks.
        encoded: This rank's examples with their encoded prompts, by example index. An example stays on the rank that
            loaded its images.
        mini_batches: The example indices of each mini-batch. Each mini-batch gets one update in each epoch.
        off_policy: The indices of the examples that are trained on their demonstration instead of being sampled.
    """

    step: int
    run_steps: int
    examples: list[Example]
    encoded: dict[int, EncodedExample]
    mini_batches: Sequence[range]
    off_policy: Collection[int]


class PromptLoader:
    """A loader of each step's `PromptBatch`. With workers, it encodes the next step's prompts in the background.

    The workers are threads, because decoding and resizing images release the GIL, and the pixels then need no copy
    between processes.
    """

    def __init__(
        self, split: Split, order: DataOrder, families: Mapping[str, Family], config: Config, world: World
    ) -> None:
        """Set up the loader. `families` has the model family of the student and of each teacher, by role."""
        self._split = split
        self._order = order
        self._families = families
        self._config = config
        self._world = world
        workers = config.data.workers
        if workers is None:  # on a CPU, workers would only take cores from the model
            workers = 0 if world.device.type == "cpu" else _DEFAULT_GPU_WORKERS
        self._pool = ThreadPoolExecutor(workers) if workers else None
        self._thread_local = threading.local()
        self._prefetched: dict[int, Callable[[], PromptBatch]] = {}  # by step

    def load(self, step: int) -> PromptBatch:
        """Return a step's batch. With workers, also start to encode the next step's."""
        wait_for_batch = self._prefetched.pop(step, None)
        if wait_for_batch is None:
            wait_for_batch = self._start_loading(step)
        if self._pool and step < self._order.steps:
            self._prefetched = {step + 1: self._start_loading(step + 1)}
        return wait_for_batch()

    def _start_loading(self, step: int) -> Callable[[], PromptBatch]:
        """Draw a step's rows, start to encode this rank's share, and return a function that waits for the batch."""
        rows = self._order.indices_at(step)
        image_budget = image_budget_at(step, self._config)
        split_without_contexts = self._split.without_row_contexts()
        examples = [with_image_budget(split_without_contexts[row], image_budget, self._config) for row in rows]

        mini_batches = _mini_batch_ranges(len(rows), self._config.train.mini_batches)
        costs = [self._estimate_flops(row, example) for row, example in zip(rows, examples, strict=True)]
        local_indices = self._assign_to_this_rank(mini_batches, costs)

        # A teacher context can be slow on images, so it runs only for the rows that this rank trains on or reports.
        if split_without_contexts.views != self._split.views:
            reported_count = self._config.logging.explained_prompts if self._world.is_main else 0
            for index, row in enumerate(rows):
                if index in local_indices or index < reported_count:
                    examples[index] = with_image_budget(self._split[row], image_budget, self._config)
        off_policy = _off_policy_indices(step, len(rows), self._config)

        pending = {index: self._start_encoding(examples[index]) for index in local_indices}

        def wait_for_batch() -> PromptBatch:
            encoded = {index: wait_for_example() for index, wait_for_example in pending.items()}
            return PromptBatch(step, self._order.steps, examples, encoded, mini_batches, off_policy)

        return wait_for_batch

    def _assign_to_this_rank(self, mini_batches: Sequence[range], costs: Sequence[int]) -> list[int]:
        """Return the indices of this rank's examples, chosen so that each mini-batch costs all ranks about the same."""
        rank_count = self._world.dp_size
        local_indices = []
        for mini_batch in mini_batches:
            indices_by_rank = balance(mini_batch, costs.__getitem__, rank_count)
            # Each mini-batch starts at a different rank, in case it has too few examples for all of them.
            position = (self._world.dp_rank - mini_batch.start) % rank_count
            local_indices += indices_by_rank[position]
        return local_indices

    def _estimate_flops(self, row: int, example: Example) -> int:
        """Estimate the FLOPs of training on an example, assuming that all of its samples reach the length limit."""
        completion_tokens = self._config.rollout.samples_per_prompt * self._config.rollout.max_new_tokens
        student_length, teacher_length = self._split.prompt_lengths(row)
        flops = _STUDENT_FORWARDS * self._families[STUDENT].decoder_flops(student_length + completion_tokens)
        for role in example.views.keys() - {STUDENT}:
            flops += self._families[role].decoder_flops(teacher_length + completion_tokens)
        return flops

    def _start_encoding(self, example: Example) -> Callable[[], EncodedExample]:
        """Return a function that gives the encoded example. With workers, the encoding starts at once."""
        if self._pool:
            future = self._pool.submit(self._encode_in_worker, example)
            return future.result
        return partial(encode_example, self._families, example)

    def _encode_in_worker(self, example: Example) -> EncodedExample:
        """Encode an example with this thread's private copy of the tokenizers and processors."""
        if not hasattr(self._thread_local, "families"):
            # A tokenizer changes its settings during a call, so threads cannot share one.
            self._thread_local.families = copy.deepcopy(self._families)
        return encode_example(self._thread_local.families, example)


def encode_example(families: Mapping[str, Family], example: Example) -> EncodedExample:
    """Tokenize each model's view of an example into its prompt. `families` has each model's family, by role."""
    views = example.views
    with blame(example.origin):
        prompts = encode_views([(families[role], view) for role, view in views.items()])
    prompts_by_role = {}
    for role, prompt in zip(views, prompts, strict=True):
        prompts_by_role[role] = replace(prompt, origin=example.origin)
    return EncodedExample(example, prompts_by_role)


def _mini_batch_ranges(example_count: int, mini_batch_count: int) -> list[range]:
    """Divide the indices of a step's examples into consecutive ranges of nearly equal size, one for each mini-batch."""
    count = min(mini_batch_count, example_count)  # the run's last step may have few examples
    boundaries = [example_count * number // count for number in range(count + 1)]
    return [range(start, end) for start, end in pairwise(boundaries)]


def _off_policy_indices(step: int, example_count: int, config: Config) -> set[int]:
    """Choose the examples of a step that train on their demonstration, as a fraction `loss.off_policy_share` of all.

    They are spaced evenly over the whole run, so the share holds on average even if it does not divide a step. None is
    chosen during an initial SFT phase, which routes every example to its demonstration anyway.
    """
    if step <= config.train.sft_steps:
        return set()
    share = Fraction(str(config.loss.off_policy_share))
    earlier_examples = (step - 1) * config.train.prompts_per_step
    indices = set()
    for index in range(example_count):
        # An example is chosen when it takes the run's quota of off-policy examples to the next whole number.
        quota_before = math.floor((earlier_examples + index) * share)
        quota_after = math.floor((earlier_examples + index + 1) * share)
        if quota_after > quota_before:
            indices.add(index)
    return indices
