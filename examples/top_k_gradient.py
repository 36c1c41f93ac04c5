"""Top-k policy gradient (Rethinking OPD, arXiv 2604.13016). Settings: top_k_gradient.yaml.

Over the student's k likeliest ids v, a token's loss is -sum(sg[w(v) * (log T(v) - log S(v))] * log S(v)), where w is S
renormalised on them.
"""

import torch

import opsd


def loss(batch: opsd.TokenBatch, k: int = 16) -> torch.Tensor:
    student, ids = batch.student_logits.log_softmax(-1).topk(k)
    teacher = batch.teacher_logits.log_softmax(-1).gather(1, ids)
    batch.log("teachers_mass", teacher.exp().sum(-1))
    return -((student.softmax(-1) * (teacher - student)).detach() * student).sum(-1)


def on_teachers_ids(batch: opsd.TokenBatch, k: int = 64) -> torch.Tensor:
    """NeMo-RL's form: the mean of forward and reverse KL, with both models renormalised on the teacher's top k."""
    logits, ids = batch.teacher_logits.topk(k)
    student, teacher = batch.student_logits.gather(1, ids).log_softmax(-1), logits.log_softmax(-1)
    return ((teacher.exp() - student.exp()) * (teacher - student)).sum(-1) / 2
