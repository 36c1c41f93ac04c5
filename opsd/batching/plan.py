"""Bin packing that divides work among ranks and micro-batches.

A group is one prompt with its samples, whose training targets are `group.targets`. If a group is split, every piece
repeats the prompt, so groups stay whole where they can.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from opsd.batching.prefixes import shareable_prefix
from opsd.config import TrainSettings
from opsd.types import EncodedExample, Group, ImagePrefix, MicroBatch, Prompt

T = TypeVar("T")


def balance(items: Sequence[T], cost: Callable[[T], int], bins: int) -> list[list[T]]:
    """Distribute `items` over exactly `bins` bins, so that the bins' total costs are about equal.

    It is greedy: each item, costliest first, goes to the bin with the lowest total so far. A bin may stay empty.
    """
    contents: list[list[T]] = [[] for _ in range(bins)]
    loads = [0] * bins
    for item in sorted(items, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        contents[lightest].append(item)
        loads[lightest] += cost(item)
    return contents


def first_fit(items: Sequence[T], cost: Callable[[T], int], budget: int) -> list[list[T]]:
    """Pack `items` into few bins, each with a total cost of at most `budget`, by first-fit decreasing.

    Each item, costliest first, goes to the first bin with room for it. An item over the budget is alone in its bin.
    """
    contents: list[list[T]] = []
    free_space: list[int] = []
    for item in sorted(items, key=cost, reverse=True):
        item_cost = cost(item)
        for index, space in enumerate(free_space):
            if item_cost <= space:
                contents[index].append(item)
                free_space[index] -= item_cost
                break
        else:
            contents.append([item])
            free_space.append(budget - item_cost)
    return contents


def prefill_batches(prompts: Sequence[Prompt], budget: int) -> list[list[Prompt]]:
    """Divide prompts into batches for prefill, each of at most `budget` tokens unless a single prompt is longer.

    Prompts that are equal up to the end of their images stay together where they fit, since a batch then processes that
    prefix only once.
    """
    prompts_by_prefix: dict[ImagePrefix | Prompt, list[Prompt]] = {}
    for prompt in prompts:
        key = shareable_prefix(prompt) or prompt
        prompts_by_prefix.setdefault(key, []).append(prompt)

    # Cut each set of related prompts into clusters that fit the budget, and then pack whole clusters.
    clusters: list[list[Prompt]] = []
    for first_prompt, *related_prompts in prompts_by_prefix.values():
        clusters.append([first_prompt])
        for prompt in related_prompts:
            if _cluster_tokens([*clusters[-1], prompt]) > budget:
                clusters.append([])
            clusters[-1].append(prompt)

    batches = first_fit(clusters, _cluster_tokens, budget)
    return [list(chain.from_iterable(batch)) for batch in batches]


def _cluster_tokens(prompts: Sequence[Prompt]) -> int:
    """Count the tokens to process for prompts that are equal up to the end of their images. That prefix counts once."""
    return len(prompts[0]) + sum(len(prompt) - prompt.image_prefix.length for prompt in prompts[1:])


def first_micro_batch(
    examples: Sequence[EncodedExample], reserved_tokens: int, settings: TrainSettings
) -> list[EncodedExample]:
    """Choose, before sampling, examples that are sure to fit in one micro-batch, so that it can reuse their prefill.

    `reserved_tokens` is the most that one example's completions can take in all. Under `gradient_accumulation_steps`
    there is no token budget, so the result is all examples if that is 1, and otherwise none.
    """
    if settings.gradient_accumulation_steps is not None:
        return list(examples) if settings.gradient_accumulation_steps == 1 else []

    def worst_case_tokens(example: EncodedExample) -> int:
        """Return the tokens that an example takes if all of its completions reach their maximum length."""
        return example.prompt_tokens + reserved_tokens

    candidates = [example for example in examples if worst_case_tokens(example) <= settings.token_budget]
    batches = first_fit(candidates, worst_case_tokens, settings.token_budget)
    return batches[0] if batches else []


def micro_batches_needed(groups: Sequence[Group], settings: TrainSettings) -> int:
    """Return the number of micro-batches that this rank needs for its groups. The ranks then all use the largest.

    That is as many as the token budget requires, or else `gradient_accumulation_steps`, but at most one for each
    sample.
    """
    if settings.gradient_accumulation_steps is not None:
        target_count = sum(len(group.targets) for group in groups)
        return min(settings.gradient_accumulation_steps, target_count)
    pieces = _split_to_budget(groups, settings.token_budget)
    return len(first_fit(pieces, _tokens, settings.token_budget))


def plan_micro_batches(groups: Sequence[Group], settings: TrainSettings, count: int) -> list[MicroBatch]:
    """Divide a rank's groups into exactly `count` micro-batches, splitting groups where necessary.

    `count` is the same on all ranks, and at least `micro_batches_needed`, so some micro-batches may be empty. Their
    sizes are as even as the token budget allows, since ranks wait for each other after each one.
    """
    if settings.gradient_accumulation_steps is not None:
        return balance(_split_to_count(groups, count), _tokens, count)

    budget = settings.token_budget
    pieces = _split_to_budget(groups, budget)
    even_batches = balance(pieces, _tokens, count)
    # A single piece may exceed the budget, since nothing could be done about it.
    shared_batches = [batch for batch in even_batches if len(batch) > 1]
    if all(sum(piece.tokens for piece in batch) <= budget for batch in shared_batches):
        return even_batches

    full_batches = first_fit(pieces, _tokens, budget)
    empty_batches: list[MicroBatch] = [[] for _ in range(count - len(full_batches))]
    return full_batches + empty_batches


def _tokens(group: Group) -> int:
    """Return a group's cost in a micro-batch: the tokens of its prompt and of its completions."""
    return group.tokens


def _split_to_budget(groups: Sequence[Group], budget: int) -> list[Group]:
    """Split each group into pieces of at most `budget` tokens, each with the prompt and some of its samples.

    A sample that exceeds the budget together with its prompt becomes a piece by itself.
    """
    pieces = []
    for group in groups:
        completion_budget = budget - group.prompt_tokens
        for target_indices in first_fit(range(len(group.targets)), _target_cost(group), completion_budget):
            pieces.append(group.part(target_indices))
    return pieces


def _split_to_count(groups: Sequence[Group], count: int) -> list[Group]:
    """Split groups until there are `count` pieces to fill the micro-batches, or each piece has a single sample.

    Every piece repeats its prompt, so nothing is split if there are already enough groups. Each further piece is taken
    from the group whose pieces have the most completion tokens.
    """
    piece_counts = [1] * len(groups)

    def tokens_per_piece(index: int) -> float:
        """Return the mean number of completion tokens in the pieces of the group at `index`."""
        return groups[index].completion_tokens / piece_counts[index]

    for _ in range(count - len(groups)):
        divisible = [index for index, group in enumerate(groups) if piece_counts[index] < len(group.targets)]
        if divisible:
            piece_counts[max(divisible, key=tokens_per_piece)] += 1

    pieces = []
    for group, piece_count in zip(groups, piece_counts, strict=True):
        for target_indices in balance(range(len(group.targets)), _target_cost(group), piece_count):
            pieces.append(group.part(target_indices))
    return pieces


def _target_cost(group: Group) -> Callable[[int], int]:
    """Return a cost function for bin packing, which maps the index of one of a group's samples to its tokens."""
    return lambda index: group.tokens_of(group.targets[index])
