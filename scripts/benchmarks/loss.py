"""The loss alone, forward and backward, beside TRL's ChunkedDivergenceFunction. Heads and states are random."""

from collections.abc import Iterator
from statistics import median

import torch

from opsd.models import Head
from scripts.benchmarks.measuring import DEVICE, added_memory, now
from scripts.benchmarks.workloads import USERS_JSD, Job
from tests.support.spans import loss_of

HEAD, STUDENT_HIDDEN, TEACHER_HIDDEN, TOKENS = 152000, 896, 3584, 512


def time_loss(side: str, tokens: int, repeats: int) -> tuple[float, float, float]:
    """Median seconds, GB above the inputs, and the value. The head's gradient is part of both costs."""
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    torch.manual_seed(0)
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    hidden, head, teacher_hidden, teacher_head = (
        torch.empty(rows, width, dtype=dtype, device=DEVICE).normal_(std=spread)
        for width in (STUDENT_HIDDEN, TEACHER_HIDDEN)
        for rows, spread in ((tokens, 1.0), (HEAD, width**-0.5))
    )
    trained = hidden.requires_grad_(), head.requires_grad_()
    weights, seconds = torch.full((tokens,), 1 / tokens), []
    with added_memory() as added:
        for _ in range(repeats + (DEVICE.type == "cuda")):  # there, the first compiles TRL's kernels
            start = now()
            if side == "TRL":
                loss = ChunkedDivergenceFunction.apply(*trained, None, teacher_hidden, teacher_head, None, 0.5)[
                    0
                ].mean()
            else:
                ours, theirs = (trained[0], Head(trained[1])), (teacher_hidden, Head(teacher_head))
                loss = loss_of(*ours, *theirs, weights, routing=USERS_JSD if side == "plug-in" else "distil")[0]
            torch.autograd.grad(loss, trained)
            seconds.append(now() - start)
        return median(seconds[-repeats:]), added(), loss.item()


def compare_losses(job: Job) -> Iterator[str]:
    repeats = job.workload.steps
    seconds = {}
    runs = [(side, TOKENS, repeats) for side in ("opsd", "plug-in", "TRL")]
    for side, tokens, times in (*runs, ("opsd", 4 * TOKENS, 1), ("plug-in", 4 * TOKENS, 1)):
        seconds[side, tokens], memory, value = job.apart(time_loss, side, tokens, times)
        yield f"{side}, {tokens} tokens: {seconds[side, tokens]:.3f} s, {memory:.2f} GB added, loss {value:.6f}"
    yield f"opsd is {seconds['TRL', TOKENS] / seconds['opsd', TOKENS]:.2f} times as fast."
