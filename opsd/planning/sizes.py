"""How large a micro-batch and a chunk of the loss must be to run fast, whatever room there is.

The figures are those of an H100 in bfloat16, by calculation. A slower GPU is kept busy by less.
"""

from opsd.config import DEFAULT_CHUNK_TOKENS, Config
from opsd.planning.breakdown import FLOAT
from opsd.planning.cluster import Cluster
from opsd.planning.pass_memory import Passes
from opsd.planning.workload import Workload

_FLOPS_PER_BYTE = 200  # what a GPU multiplies in the time in which it moves one byte
_BUSY_LAYER_FLOPS = 2e11  # a layer's forward pass of this size lasts as long as Python takes to launch it
_HEAD_TRAFFIC_SHARE = 0.03  # of the time of the head's products

# Each micro-batch ends by adding its gradients up, which takes as long as 400 tokens' passes. Several ranks also send
# them to each other. With fewer tokens than these, that costs about as much as checkpointing does.
_TOKENS_TO_HIDE_A_SUM = 2048
_TOKENS_TO_HIDE_A_REDUCTION = 4096
_MOST_TOKENS = 32768  # of a micro-batch on one rank. More would save under 2% of its time.


def good_budget(workload: Workload, config: Config, cluster: Cluster) -> float:
    """Return the least budget that is faster without checkpointing than a larger one is with it."""
    student = workload.student
    layer_flops = student.cost().token.flops / student.layers
    busy = min(_BUSY_LAYER_FLOPS / layer_flops, _MOST_TOKENS / 4)
    hiding = _TOKENS_TO_HIDE_A_SUM if cluster.ranks == 1 else _TOKENS_TO_HIDE_A_REDUCTION
    # A group that is split reads its prompt again, which matters where the prompt is much of it.
    sharing = min(workload.longest_group, 4 * workload.longest_prompt)
    return max(config.train.sequence_parallel_size * max(busy, hiding), sharing)


def best_budget(workload: Workload, config: Config, cluster: Cluster) -> float:
    """Return the budget beyond which nothing is gained.

    It is no more than an update can fill, so that rows which are longer than the plan knows are split by it.
    """
    good = good_budget(workload, config, cluster)
    if not workload.trains:  # it only bounds a prefill
        return good
    passes = Passes(workload, config, cluster.ranks, cluster.node.students[0])
    fastest = max(config.train.sequence_parallel_size * _MOST_TOKENS, good)
    return min(fastest, passes.update_tokens)


def best_chunk(workload: Workload, cluster: Cluster) -> float:
    """Return the chunk at which the head's traffic no longer matters beside its products."""
    if not cluster.has_gpus:
        return DEFAULT_CHUNK_TOKENS
    student = workload.student
    # For each of the head's weights, a chunk reads it, and reads and writes its float32 gradient.
    traffic = student.itemsize + 2 * FLOAT * student.trains_head
    # A token has two models' logits, the gradient of its hidden state, and its share of the head's.
    flops = 2 * (3 + student.trains_head)
    return _FLOPS_PER_BYTE * traffic / (flops * _HEAD_TRAFFIC_SHARE)
