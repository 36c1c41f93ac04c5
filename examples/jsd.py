"""The generalized Jensen-Shannon divergence, which `distil` also computes. A place to start from.

loss: {routing: "examples.jsd:jsd"}
"""

import math

import torch

import opsd


def jsd(batch: opsd.TokenBatch, beta: float = 0.5) -> torch.Tensor:
    student, teacher = batch.student_logits.log_softmax(-1), batch.teacher_logits.log_softmax(-1)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return (beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)).sum(-1)
