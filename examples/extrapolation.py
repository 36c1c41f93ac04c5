"""Extrapolation (G-OPD, arXiv 2602.12125). Settings: extrapolation.yaml.

With R the initial student, a token's loss is -sg[scale * (log T(y) - log R(y)) - (log S(y) - log R(y))] * log S(y).
A scale of 1 is the plain sampled-token loss, and a larger one aims past the teacher.
"""

import torch

import opsd


def loss(batch: opsd.TokenBatch, scale: float = 1.25) -> torch.Tensor:
    teacher = batch.logprobs_of(batch.teacher_logits)
    reference = batch.logprobs_of(batch.teachers["reference"])
    reward, drift = teacher - reference, batch.logprobs - reference
    batch.log("teachers_lead", reward)
    batch.log("drift", drift)
    return batch.policy_gradient(scale * reward - drift)
