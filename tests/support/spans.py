"""The chunked loss on given hidden states, without a model or a row."""

from dataclasses import replace

import torch

from opsd.alignment import LocalScores
from opsd.config.loading import build_config
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.fusion import DivergenceKernels
from opsd.objectives.loading import load_terms
from opsd.objectives.loss import Loss
from opsd.objectives.targets import LossSpan
from opsd.plugins import Sample


def make_sample(ids, index=0, advantage=1.0, **fields):
    known = {"row": {"id": "r"}, "group": 0, "text": "", "is_reference": False, "objectives": {}, "tokenizer": None}
    return Sample(index=index, ids=tuple(ids), _teachers=(), _read=lambda *_: advantage, **known | fields)


def loss_of(hidden, head, teacher_hidden, teacher_head, weights, ids=None, step=1, fusion=None, **settings):
    """`settings` are keys of `loss`. Every token goes to each objective of the routing."""
    required = {"student.model": "unused", "data.train": "unused", "rollout.samples_per_prompt": 2}
    config = build_config({"loss": settings}, required)
    terms, ids = load_terms(config), torch.zeros(len(hidden), dtype=torch.long) if ids is None else ids
    span = LossSpan([make_sample([0])] * len(ids), ids, torch.arange(len(ids)), {}, None, True, None)
    span = replace(
        span, weights=dict.fromkeys(terms, weights.cpu()), teacher=lambda _: LocalScores(teacher_hidden, teacher_head)
    )
    width = min(len(head.weight), len(teacher_head.weight))
    return token_loss(hidden, head, [span], Loss(terms, config, width, step, fusion or DivergenceKernels()))
