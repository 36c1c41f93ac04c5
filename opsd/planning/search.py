"""Settles the settings that are `auto`, and finds the cheapest change under which a run fits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opsd.config import Config
from opsd.planning.memory import Cluster, estimate
from opsd.planning.workload import Workload
from opsd.plugins import TEACHER

BUDGET, CACHE, CHECKPOINTING = (
    "train.max_tokens_per_micro_batch",
    "rollout.max_cache_tokens",
    "train.activation_checkpointing",
)
_BUDGETS = [2**power for power in range(15, 7, -1)]
_CACHES = [2**power for power in range(22, 9, -1)]
_LEAST: dict[str, Any] = {BUDGET: _BUDGETS[-1], CACHE: _CACHES[-1], CHECKPOINTING: True}
_BUSY_TOKENS = 4096  # a smaller micro-batch leaves a GPU idle, which costs more than checkpointing does


class Change(NamedTuple):
    settings: Mapping[str, Any]  # by dotted key
    cost: float  # roughly the share that it adds to a step. It only orders the changes.

    def peak(self, workload: Workload, config: Config, cluster: Cluster) -> float:
        return estimate(workload, settle_auto(workload, _changed(config, self.settings), cluster)[0], cluster).peak


def has_auto(config: Config) -> bool:
    return any(_value(config, key) == "auto" for key in (BUDGET, CACHE, CHECKPOINTING))


def settle_auto(workload: Workload, config: Config, cluster: Cluster) -> tuple[Config, dict[str, Any]]:
    """The largest budget and cache that fit, or else the smallest. Checkpointing is for when the budget would be poor.

    Nothing depends on what is free at the moment, so the same devices always get the same values.
    """
    wanted = {key for key in (BUDGET, CACHE, CHECKPOINTING) if _value(config, key) == "auto"}
    rollout = config.rollout
    group = workload.longest_prompt + rollout.samples_per_prompt * rollout.max_new_tokens
    # A group that is split reads its prompt again, which matters where the prompt is much of it.
    good = max(_BUSY_TOKENS, min(group, 4 * workload.longest_prompt))
    chosen = {key: value for key, value in _LEAST.items() if key in wanted}

    def fits(settings: Mapping[str, Any]) -> bool:
        return estimate(workload, _changed(config, {**chosen, **settings}), cluster).fits

    if CHECKPOINTING in wanted:
        trial = {BUDGET: min(_BUDGETS[0], 2 ** math.ceil(math.log2(good)))} if BUDGET in wanted else {}
        chosen[CHECKPOINTING] = not fits({CHECKPOINTING: False, **trial})
    for key, values in ((BUDGET, _BUDGETS), (CACHE, _CACHES)):
        if key in wanted:
            chosen[key] = next((value for value in values if fits({key: value})), values[-1])
    return _changed(config, chosen), chosen


def cheapest_change(workload: Workload, config: Config, cluster: Cluster) -> Change | None:
    """None if no settings would do. `config` may have `auto`, which is settled anew under each change."""
    choices = [[Change({}, 0), *each] for each in _choices(workload, config, cluster) if each]
    least = {key: value for key, value in _LEAST.items() if _value(config, key) == "auto"}

    def fits(changes: Sequence[Change]) -> bool:
        return estimate(workload, _changed(config, {**least, **_joined(changes).settings}), cluster).fits

    # Each choice's last option saves most, so a partial choice that cannot fit with those has no completion that does.
    best: Change | None = None

    def extend(taken: list[Change]) -> None:
        nonlocal best
        if best and _joined(taken).cost >= best.cost:
            return
        if fits(taken):
            best = _joined(taken)
        elif len(taken) < len(choices) and fits([*taken, *(each[-1] for each in choices[len(taken) :])]):
            for option in choices[len(taken)]:
                extend([*taken, option])

    extend([])
    return best


def _choices(workload: Workload, config: Config, cluster: Cluster) -> Iterator[list[Change]]:
    """Each list has options that exclude each other, from the one that saves least."""
    train, several = config.train, cluster.ranks > 1
    if train.zero_stage < 3 and several:
        stage_2 = [Change({"train.zero_stage": 2}, 0.02)] if train.zero_stage < 2 else []
        stages = [*stage_2, Change({"train.zero_stage": 3}, 0.15)]
    else:
        stages = []
    offload = {"train.offload_optimizer": True}
    lifted = [
        Change({**each.settings, **offload}, each.cost + 1)
        for each in stages
        or [Change({"train.zero_stage": max(2, train.zero_stage)} if not train.zero_stage else {}, 0)]
    ]
    yield stages + ([] if train.offload_optimizer else lifted)
    for role in workload.teachers:
        yield _teacher_options(config, role, several)
    if config.rollout.engine == "native" and several:
        yield [Change({"rollout.engine": "vllm"}, 2)]  # dearest, since it needs GPUs of its own
    if workload.held_out_rows:
        yield [Change({"eval.gather_weights": False}, 0.5)] * (config.eval.gather_weights and several)
        yield [Change({"eval.teachers": False}, 0.3)] * config.eval.teachers
    yield [Change({CHECKPOINTING: True}, 0.3)] * (train.activation_checkpointing is False)
    if train.max_tokens_per_micro_batch != "auto":
        now, one = train.token_budget, workload.longest_prompt + config.rollout.max_new_tokens
        lower = [each for each in _BUDGETS if 2 * each > one and (each < now or train.gradient_accumulation_steps)]
        count = {"train.gradient_accumulation_steps": None} if train.gradient_accumulation_steps else {}
        yield [
            Change({BUDGET: each, **count}, max(_BUSY_TOKENS / 8, workload.longest_prompt / 2) / each) for each in lower
        ]
    if config.rollout.max_cache_tokens != "auto":
        now = config.rollout.cache_tokens
        yield [Change({CACHE: each}, 0.02 * now / each) for each in _CACHES if each < now]
    yield [Change({"train.reuse_prompt_pass": False}, 0.1)] * train.reuses_prefill
    yield [Change({"loss.chunk_tokens": 64}, 0.05)] * (config.loss.chunk_tokens > 64)
    sides = workload.student, *workload.teachers.values()
    heads = [each.family.text_config.num_attention_heads for each in sides if not each.family.why_plain]
    if not any(each.family.why_plain or getattr(each.family, "recurrent_layers", ()) for each in sides):
        sizes = [size for size in (2, 4, 8) if not any(each % size for each in (*heads, cluster.ranks))]
        yield [
            Change({"train.sequence_parallel_size": size}, 0.4 * size)
            for size in sizes
            if size > train.sequence_parallel_size
        ]


def _teacher_options(config: Config, role: str, several: bool) -> list[Change]:
    settings = config.all_teachers[role]
    if settings.url or settings.placement in ("cpu", "span"):
        return []
    # The reference that the settings do not describe reads the student's prompt.
    stated = (
        {} if role == TEACHER or role.removeprefix("teachers.") in config.teachers else {f"{role}.context": "student"}
    )
    sharded = {**stated, f"{role}.placement": "sharded"} if several and settings.placement != "sharded" else {}
    offloaded = [] if settings.offload else [Change({**stated, **sharded, f"{role}.offload": True}, 0.6)]
    return [Change(sharded, 0.1)] * bool(sharded) + offloaded


def _joined(changes: Sequence[Change]) -> Change:
    return Change(
        {key: value for each in changes for key, value in each.settings.items()}, sum(each.cost for each in changes)
    )


def _value(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def _changed(config: Config, settings: Mapping[str, Any]) -> Config:
    """Without validation: a search makes thousands, and vLLM is suggested before its address is known."""
    for key, value in settings.items():
        owner, _, name = key.rpartition(".")
        if owner.startswith("teachers."):
            teacher = config.all_teachers[owner].model_copy(update={name: value})
            config = config.model_copy(
                update={"teachers": config.teachers | {owner.removeprefix("teachers."): teacher}}
            )
        else:
            config = config.model_copy(update={owner: getattr(config, owner).model_copy(update={name: value})})
    return config
