"""The changes of settings that save memory and alter no result."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opsd.config import Config, TrainSettings
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING
from opsd.planning.workload import Workload
from opsd.plugins import TEACHER

_BUDGETS = [2**power for power in range(15, 7, -1)]
_CACHES = [2**power for power in range(22, 9, -1)]
_OVERHEAD_TOKENS = 512  # a micro-batch takes as long as so many more tokens would


class Change(NamedTuple):
    settings: Mapping[str, Any]  # by dotted key
    cost: float  # roughly the share that it adds to a step. It is a guess, and only orders the changes.


def options(workload: Workload, config: Config, ranks: int) -> Iterator[list[Change]]:
    """Each list has changes that exclude each other, from the one that saves least. No setting is `auto`."""
    train, rollout = config.train, config.rollout
    is_quantized = workload.student.is_quantized
    yield _stages(train, ranks, is_quantized)
    for role, teacher in workload.teachers.items():
        yield _placements(config, role, ranks, teacher.is_quantized)
    if rollout.engine == "native" and ranks > 1 and not is_quantized:
        yield [Change({"rollout.engine": "vllm"}, 2)]  # dearest, since it needs GPUs of its own
    if workload.held_out_rows and config.eval.gather_weights and ranks > 1:
        yield [Change({"eval.gather_weights": False}, 0.5)]
    if workload.held_out_rows and config.eval.teachers:
        yield [Change({"eval.teachers": False}, 0.3)]
    if not train.activation_checkpointing:
        yield [Change({CHECKPOINTING: True}, 0.3)]
    yield _budgets(train, workload.longest_prompt, rollout.max_new_tokens)
    used = min(rollout.cache_tokens, workload.longest_group * math.ceil(train.prompts_per_step / ranks))
    # Half the cache that is used takes twice the decoding steps.
    yield [Change({CACHE: each}, 0.2 * max(0.1, used / each - 1)) for each in _CACHES if each < rollout.cache_tokens]
    if rollout.merge_weights is True:
        yield [Change({MERGING: False}, 0.1)]
    if workload.reuses_prefill(config):
        yield [Change({"train.reuse_prompt_pass": False}, 0.1)]
    if config.loss.chunk_size > 64:
        yield [Change({CHUNK: 64}, 0.05)]
    yield _sequence_groups(workload, train, ranks)


def _stages(train: TrainSettings, ranks: int, is_quantized: bool) -> list[Change]:
    costs = {2: 0.02, 3: 0.15} if ranks > 1 else {}
    if is_quantized:
        costs.pop(3, None)
    higher = [Change({"train.zero_stage": stage}, cost) for stage, cost in costs.items() if stage > train.zero_stage]
    if train.offload_optimizer:
        return higher
    with_zero = higher or [Change({} if train.zero_stage else {"train.zero_stage": 2}, 0)]
    return higher + [Change({**each.settings, "train.offload_optimizer": True}, each.cost + 1) for each in with_zero]


def _placements(config: Config, role: str, ranks: int, is_quantized: bool) -> list[Change]:
    settings = config.all_teachers[role]
    if settings.url or settings.placement in ("cpu", "span"):
        return []
    # The reference that the settings do not describe reads the student's prompt.
    is_described = role == TEACHER or role.removeprefix("teachers.") in config.teachers
    change: dict[str, Any] = {} if is_described else {f"{role}.context": "student"}
    found = []
    if ranks > 1 and settings.placement != "sharded" and not is_quantized:
        change = change | {f"{role}.placement": "sharded"}
        found.append(Change(change, 0.1))
    if not settings.offload:
        found.append(Change(change | {f"{role}.offload": True}, 0.6))
    return found


def _budgets(train: TrainSettings, prompt: int, completion: int) -> list[Change]:
    by_count = {"train.gradient_accumulation_steps": None} if train.gradient_accumulation_steps else {}
    lower = [each for each in _BUDGETS if 2 * each > prompt + completion and (by_count or each < train.token_budget)]
    return [Change({BUDGET: each, **by_count}, max(_OVERHEAD_TOKENS, prompt / 2) / each) for each in lower]


def _sequence_groups(workload: Workload, train: TrainSettings, ranks: int) -> list[Change]:
    families = [each.family for each in (workload.student, *workload.teachers.values())]
    if not all(family.capabilities.divides_sequences for family in families):
        return []
    divided = [ranks, *(each.text_config.num_attention_heads for each in families)]
    sizes = [size for size in (2, 4, 8) if size > train.sequence_parallel_size and not any(n % size for n in divided)]
    return [Change({"train.sequence_parallel_size": size}, 0.4 * size) for size in sizes]
