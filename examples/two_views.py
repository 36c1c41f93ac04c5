"""Two views (VA-OPD, arXiv 2605.21924). Settings: two_views.yaml.

Samples and tokens count for more where the teacher needed the image's detail: a = max(0, log T(y) - log T'(y)).
"""

import math
from collections.abc import Sequence
from itertools import groupby

import torch

import opsd


def blurred(row: opsd.Row) -> opsd.TeacherPrompt:
    small = [image.resize((max(1, image.width // 10), max(1, image.height // 10))) for image in row.images]
    return opsd.TeacherPrompt(images=[each.resize(image.size) for each, image in zip(small, row.images, strict=True)])


def weights(samples: Sequence[opsd.Sample]) -> list[torch.Tensor]:
    groups, result = [list(group) for _, group in groupby(samples, lambda sample: sample.group)], []
    for group in groups:
        gains = [(sample.teacher_logprobs - sample.teachers["blurred"]).clamp(min=0) for sample in group]
        means = torch.stack([gain.mean() for gain in gains])
        shares = ((means - means.mean()) / (means.std(correction=0) + 1e-6)).softmax(0) / len(groups)
        for gain, share in zip(gains, shares, strict=True):
            top = gain.argsort(descending=True, stable=True)[: math.ceil(len(gain) / 5)]
            others = len(gain) - len(top)
            own = torch.full_like(gain, 1 / max(others, 1)).index_fill(0, top, 1 / len(top))
            result.append(share * own / own.sum())  # half for the top fifth, and half for the others
    return result


def loss(batch: opsd.TokenBatch) -> torch.Tensor:
    student, teacher = batch.student_logits.log_softmax(-1), batch.teacher_logits.log_softmax(-1)
    return (student.exp() * (student - teacher)).sum(-1)
