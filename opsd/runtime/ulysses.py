"""Forms the groups of ranks that divide a row among them."""

from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from opsd.errors import UserError
from opsd.models.checkpoint import Checkpoint
from opsd.models.sequence import SequenceGroup
from opsd.runtime.world import World


def check_sequence_size(size: int, ranks: int, checkpoints: Sequence[Checkpoint]) -> None:
    heads = {each.role: each.family.text_config.num_attention_heads for each in checkpoints}
    counts = {f"the {role}'s {count} attention heads": count for role, count in heads.items()}
    counts[f"the {ranks} rank(s)"] = ranks
    for what, count in counts.items():
        if count % size:
            fitting = [each for each in range(1, ranks + 1) if not any(count % each for count in counts.values())]
            raise UserError(
                f"train.sequence_parallel_size is {size}, which does not divide {what}. "
                f"Here it can be {' or '.join(map(str, fitting))}."
            )


def with_sequence_groups(world: World, size: int) -> World:
    """A group's ranks are neighbours, so that they share a node where they can."""
    if size == 1:
        return world
    from opsd.runtime.zero import start_deepspeed  # slow to import

    start_deepspeed(world)
    group, _ = dist.new_subgroups(size)
    return replace(world, sequence=SequenceGroup(world.rank % size, size, group, world.device))
