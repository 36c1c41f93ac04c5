"""Pure functions that divide work among ranks and micro-batches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from opsd.batching.prefixes import shareable_prefix
from opsd.config import TrainSettings
from opsd.types import EncodedExample, Group, ImagePrefix, MicroBatch, Prompt

T = TypeVar("T")


def balance(items: Sequence[T], cost: Callable[[T], int], bins: int) -> list[list[T]]:
    """Gives each item, costliest first, to the bin that holds least."""
    contents: list[list[T]] = [[] for _ in range(bins)]
    loads = [0] * bins
    for item in sorted(items, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        contents[lightest].append(item)
        loads[lightest] += cost(item)
    return contents


def fill(items: Sequence[T], cost: Callable[[T], int], budget: int) -> list[list[T]]:
    """Gives each item, costliest first, to the first bin with room. An item over the budget is alone in its bin."""
    contents: list[list[T]] = []
    room: list[int] = []
    for item in sorted(items, key=cost, reverse=True):
        index = next((index for index, free in enumerate(room) if cost(item) <= free), len(room))
        if index == len(room):
            contents.append([])
            room.append(budget)
        contents[index].append(item)
        room[index] -= cost(item)
    return contents


def prefill_batches(prompts: Sequence[Prompt], budget: int) -> list[list[Prompt]]:
    """Batches within the budget. Prompts with the same image prefix lie together, and count it once."""
    related: dict[ImagePrefix | Prompt, list[Prompt]] = {}
    for prompt in prompts:
        related.setdefault(shareable_prefix(prompt) or prompt, []).append(prompt)
    runs: list[list[Prompt]] = []
    for first, *others in related.values():
        runs.append([first])
        for prompt in others:
            if _run_tokens([*runs[-1], prompt]) > budget:
                runs.append([])
            runs[-1].append(prompt)
    return [[prompt for run in batch for prompt in run] for batch in fill(runs, _run_tokens, budget)]


def _run_tokens(run: Sequence[Prompt]) -> int:
    return len(run[0]) + sum(len(prompt) - prompt.image_prefix.length for prompt in run[1:])


def first_micro_batch(
    examples: Sequence[EncodedExample], reserved: int, settings: TrainSettings
) -> list[EncodedExample]:
    """Examples that will fit one micro-batch, even if each one's completions take all of the `reserved` tokens."""
    if settings.gradient_accumulation_steps is not None:
        return list(examples) if settings.gradient_accumulation_steps == 1 else []
    fitting = [each for each in examples if each.prompt_tokens + reserved <= settings.token_budget]
    return next(iter(fill(fitting, lambda each: each.prompt_tokens + reserved, settings.token_budget)), [])


def micro_batches_needed(groups: Sequence[Group], settings: TrainSettings) -> int:
    """This rank's own need. Ranks then agree on the largest."""
    if settings.gradient_accumulation_steps is not None:
        return min(settings.gradient_accumulation_steps, sum(len(group.targets) for group in groups))
    return len(fill(_split_to_budget(groups, settings.token_budget), _tokens, settings.token_budget))


def plan_micro_batches(groups: Sequence[Group], settings: TrainSettings, count: int) -> list[MicroBatch]:
    """Exactly `count` micro-batches of like size, since ranks wait for each other after each one."""
    if settings.gradient_accumulation_steps is not None:
        return balance(_split_to_count(groups, count), _tokens, count)
    budget = settings.token_budget
    pieces = _split_to_budget(groups, budget)
    even = balance(pieces, _tokens, count)
    if all(len(batch) <= 1 or sum(map(_tokens, batch)) <= budget for batch in even):
        return even
    tight = fill(pieces, _tokens, budget)
    return tight + [[] for _ in range(count - len(tight))]


def _tokens(group: Group) -> int:
    return group.tokens


def _split_to_budget(groups: Sequence[Group], budget: int) -> list[Group]:
    return [
        group.part(share)
        for group in groups
        for share in fill(range(len(group.targets)), _lengths(group), budget - group.prompt_tokens)
    ]


def _split_to_count(groups: Sequence[Group], count: int) -> list[Group]:
    """Every piece repeats its prompt, so groups are split only while a micro-batch would stay empty."""
    shares = [1] * len(groups)
    for _ in range(count - len(groups)):
        divisible = [index for index, group in enumerate(groups) if shares[index] < len(group.targets)]
        if divisible:
            shares[max(divisible, key=lambda index: groups[index].completion_tokens / shares[index])] += 1
    return [
        group.part(indices)
        for group, share in zip(groups, shares, strict=True)
        for indices in balance(range(len(group.targets)), _lengths(group), share)
    ]


def _lengths(group: Group) -> Callable[[int], int]:
    return lambda index: group.tokens_of(group.targets[index])
