"""The changes of settings that save memory without changing a run's results, and what each costs in time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opsd.config import Config, TrainSettings
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING
from opsd.planning.workload import Workload
from opsd.plugins import TEACHER

# The candidate sizes of a micro-batch and of the KV cache, in tokens, from the largest down.
_BUDGETS = [2**power for power in range(15, 7, -1)]
_CACHES = [2**power for power in range(22, 9, -1)]
_OVERHEAD_TOKENS = 512  # the fixed time of a micro-batch, as the number of tokens that take as long


class SettingsChange(NamedTuple):
    """New values for some settings, and the slowdown that they cause."""

    settings: Mapping[str, Any]  # by dotted key
    cost: float  # roughly the fraction that it adds to a step's time. It is a guess, and only ranks the changes.


def memory_saving_options(workload: Workload, config: Config, ranks: int) -> Iterator[list[SettingsChange]]:
    """Yield each way to save memory under a config without `auto`, as a list of mutually exclusive changes.

    A list is ordered from the change that saves least to the one that saves most, and may be empty.
    """
    train = config.train
    rollout = config.rollout
    is_quantized = workload.student.is_quantized

    yield _zero_options(train, ranks, is_quantized)
    for role, teacher in workload.teachers.items():
        yield _teacher_placement_options(config, role, ranks, teacher.is_quantized)
    if rollout.engine == "native" and ranks > 1 and not is_quantized:
        yield [SettingsChange({"rollout.engine": "vllm"}, cost=2)]  # costly, since it needs GPUs of its own
    if workload.held_out_rows and config.eval.gather_weights and ranks > 1:
        yield [SettingsChange({"eval.gather_weights": False}, cost=0.5)]
    if workload.held_out_rows and config.eval.teachers:
        yield [SettingsChange({"eval.teachers": False}, cost=0.3)]
    if not train.activation_checkpointing:
        yield [SettingsChange({CHECKPOINTING: True}, cost=0.3)]
    yield _budget_options(train, workload.longest_prompt, rollout.max_new_tokens)
    yield _cache_options(workload, config, ranks)
    if rollout.merge_weights is True:
        yield [SettingsChange({MERGING: False}, cost=0.1)]
    if workload.reuses_prefill(config):
        yield [SettingsChange({"train.reuse_prompt_pass": False}, cost=0.1)]
    if config.loss.chunk_size > 64:
        yield [SettingsChange({CHUNK: 64}, cost=0.05)]
    yield _sequence_parallel_options(workload, train, ranks)


def _zero_options(train: TrainSettings, ranks: int, is_quantized: bool) -> list[SettingsChange]:
    """List the higher ZeRO stages that a run could use, and then the same with the optimizer offloaded to the host."""
    cost_by_stage = {2: 0.02, 3: 0.15} if ranks > 1 else {}
    if is_quantized:  # ZeRO-3 cannot partition quantized weights
        cost_by_stage.pop(3, None)
    higher_stages = []
    for stage, cost in cost_by_stage.items():
        if stage > train.zero_stage:
            higher_stages.append(SettingsChange({"train.zero_stage": stage}, cost))
    if train.offload_optimizer:
        return higher_stages

    # Offloading needs ZeRO. If there is no higher stage, it goes with the current one, or with stage 2 instead of 0.
    stages_for_offload = higher_stages
    if not higher_stages:
        stage_setting = {} if train.zero_stage else {"train.zero_stage": 2}
        stages_for_offload = [SettingsChange(stage_setting, cost=0)]
    with_offload = [
        SettingsChange({**change.settings, "train.offload_optimizer": True}, change.cost + 1)
        for change in stages_for_offload
    ]
    return higher_stages + with_offload


def _teacher_placement_options(config: Config, role: str, ranks: int, is_quantized: bool) -> list[SettingsChange]:
    """List the ways to shrink a teacher on the GPU: sharding it over the ranks, and then also offloading it."""
    teacher = config.all_teachers[role]
    if teacher.url or teacher.placement in ("cpu", "span"):
        return []
    settings: dict[str, Any] = {}
    # A reference model that the config does not define gets the student's prompt. Setting any of its keys defines it,
    # so the suggestion must state that `context` too.
    is_configured = role == TEACHER or role.removeprefix("teachers.") in config.teachers
    if not is_configured:
        settings[f"{role}.context"] = "student"

    changes = []
    if ranks > 1 and teacher.placement != "sharded" and not is_quantized:
        settings = settings | {f"{role}.placement": "sharded"}
        changes.append(SettingsChange(settings, cost=0.1))
    if not teacher.offload:
        changes.append(SettingsChange(settings | {f"{role}.offload": True}, cost=0.6))
    return changes


def _budget_options(train: TrainSettings, prompt_tokens: int, completion_tokens: int) -> list[SettingsChange]:
    """List the smaller token budgets of a micro-batch, down to about half of the longest sample.

    If `gradient_accumulation_steps` sizes the micro-batches instead, every budget is a candidate, and unsets it.
    """
    has_fixed_count = bool(train.gradient_accumulation_steps)
    unset_count = {"train.gradient_accumulation_steps": None} if has_fixed_count else {}
    overhead_tokens = max(_OVERHEAD_TOKENS, prompt_tokens / 2)
    changes = []
    for budget in _BUDGETS:
        is_large_enough = 2 * budget > prompt_tokens + completion_tokens
        if is_large_enough and (has_fixed_count or budget < train.token_budget):
            changes.append(SettingsChange({BUDGET: budget, **unset_count}, cost=overhead_tokens / budget))
    return changes


def _cache_options(workload: Workload, config: Config, ranks: int) -> list[SettingsChange]:
    """List the smaller sizes of the KV cache. Halving the part of it that is in use doubles the decode steps."""
    current_tokens = config.rollout.cache_tokens
    groups_per_rank = math.ceil(config.train.prompts_per_step / ranks)
    used_tokens = min(current_tokens, workload.longest_group * groups_per_rank)
    changes = []
    for tokens in _CACHES:
        if tokens < current_tokens:
            extra_decoding = used_tokens / tokens - 1
            changes.append(SettingsChange({CACHE: tokens}, cost=0.2 * max(0.1, extra_decoding)))
    return changes


def _sequence_parallel_options(workload: Workload, train: TrainSettings, ranks: int) -> list[SettingsChange]:
    """List the larger sequence-parallel sizes that divide both the ranks and every model's attention heads."""
    families = [model.family for model in (workload.student, *workload.teachers.values())]
    if not all(family.capabilities.divides_sequences for family in families):
        return []
    head_counts = [family.text_config.num_attention_heads for family in families]
    changes = []
    for size in (2, 4, 8):
        if size > train.sequence_parallel_size and all(count % size == 0 for count in (ranks, *head_counts)):
            changes.append(SettingsChange({"train.sequence_parallel_size": size}, cost=0.4 * size))
    return changes
