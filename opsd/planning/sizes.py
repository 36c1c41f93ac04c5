"""The sizes of a micro-batch and of a chunk of the loss that make a run fast, regardless of memory.

The figures are calculated for an H100 in bfloat16. A slower GPU is kept busy by smaller sizes.
"""

from opsd.config import DEFAULT_CHUNK_TOKENS, Config
from opsd.planning.breakdown import FLOAT32_BYTES
from opsd.planning.cluster import Cluster
from opsd.planning.pass_memory import PassMemory
from opsd.planning.workload import Workload

_FLOPS_PER_BYTE = 200  # what a GPU computes in the time in which it moves one byte
_BUSY_LAYER_FLOPS = 2e11  # a layer's forward pass of this size lasts as long as Python takes to launch it
_MAX_HEAD_TRAFFIC_FRACTION = 0.03  # the time to move the LM head's bytes, relative to that of its matrix products

# Each micro-batch ends by accumulating its gradients, which takes as long as training on 400 tokens. Several ranks also
# reduce them. With fewer tokens than these, that overhead costs about as much as activation checkpointing does.
_TOKENS_TO_AMORTISE_ACCUMULATION = 2048
_TOKENS_TO_AMORTISE_REDUCTION = 4096
_MAX_TOKENS = 32768  # of a micro-batch on one rank. More would save under 2% of its time.


def min_efficient_budget(workload: Workload, config: Config, cluster: Cluster) -> float:
    """Return the smallest micro-batch, in tokens, that is faster without activation checkpointing than any is with it.

    It must keep the GPU busy, amortise the accumulation of gradients, and seldom split a group of samples.
    """
    student = workload.student
    layer_flops_per_token = student.cost().token.flops / student.num_layers
    tokens_to_fill_gpu = min(_BUSY_LAYER_FLOPS / layer_flops_per_token, _MAX_TOKENS / 4)
    tokens_to_amortise = _TOKENS_TO_AMORTISE_ACCUMULATION if cluster.ranks == 1 else _TOKENS_TO_AMORTISE_REDUCTION
    tokens_per_rank = max(tokens_to_fill_gpu, tokens_to_amortise)
    # A group that is split runs its prompt again, which matters where the prompt is a large part of it.
    tokens_to_share_prompt = min(workload.longest_group, 4 * workload.longest_prompt)
    return max(config.train.sequence_parallel_size * tokens_per_rank, tokens_to_share_prompt)


def max_useful_budget(workload: Workload, config: Config, cluster: Cluster) -> float:
    """Return the size of a micro-batch, in tokens, beyond which a run gets no faster.

    It is no more than one update can fill, so that the budget splits up rows which are longer than the plan expects.
    """
    efficient_budget = min_efficient_budget(workload, config, cluster)
    if not workload.trains:  # the budget then only limits a prefill
        return efficient_budget
    passes = PassMemory(workload, config, cluster.ranks, cluster.node.students[0])
    fastest_budget = max(config.train.sequence_parallel_size * _MAX_TOKENS, efficient_budget)
    return min(fastest_budget, passes.tokens_per_update)


def max_useful_chunk(workload: Workload, cluster: Cluster) -> float:
    """Return the size of the loss's chunk, in tokens, beyond which a run gets no faster.

    Every chunk moves the whole LM head through memory. At this size that is negligible beside its matrix products.
    """
    if not cluster.has_gpus:
        return DEFAULT_CHUNK_TOKENS
    student = workload.student
    bytes_per_weight = student.itemsize
    products_per_token = 3  # the student's logits, the teacher's, and the gradient of the hidden state
    if student.trains_head:
        bytes_per_weight += 2 * FLOAT32_BYTES  # the head's gradient is loaded and stored
        products_per_token += 1
    flops_per_weight_and_token = 2 * products_per_token
    return _FLOPS_PER_BYTE * bytes_per_weight / (flops_per_weight_and_token * _MAX_HEAD_TRAFFIC_FRACTION)
