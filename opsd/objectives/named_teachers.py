"""A KL objective for one of several teachers. Settings name it by its import path, as they would a user's objective."""

from torch import Tensor

from opsd.plugins import TokenBatch


def kl(batch: TokenBatch, teacher: str, reverse: bool = False, cap: float | None = None) -> Tensor:
    """Return each token's KL between a named teacher and the student, and log its mean as `custom/kl/TEACHER`.

    With `S` and `T` for the student's and the teacher's distributions, the loss is `sum(T * log(T / S))`, or with
    `reverse`, `sum(S * log(S / T))`.

    Args:
        batch: The tokens, with the models' logits.
        teacher: The teacher's name under `teachers`.
        reverse: Whether to use the reverse KL instead of the forward KL.
        cap: The largest loss of a token. A token above it has no gradient. The logged value is not capped.
    """
    student_logprobs = batch.student_logits.log_softmax(-1)
    teacher_logprobs = batch.teachers[teacher].log_softmax(-1)
    if reverse:
        divergence = (student_logprobs.exp() * (student_logprobs - teacher_logprobs)).sum(-1)
    else:
        divergence = (teacher_logprobs.exp() * (teacher_logprobs - student_logprobs)).sum(-1)
    batch.log(f"kl/{teacher}", divergence)
    return divergence if cap is None else divergence.clamp(max=cap)
