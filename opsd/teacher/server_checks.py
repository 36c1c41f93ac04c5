"""What a served teacher must pass before any weights load: the right tokenizer, the right model, and a trial."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from opsd.config import LossSettings
from opsd.models import TRIAL_VIEW, PretrainedModel, encode
from opsd.teacher.served import ServedTeacher
from opsd.vllm import Server, at_once

_TEXT = "The chart's 12 bars show 3,456.7 naïve\n\n  答案: \\boxed{x^2}"
_NEGLIGIBLE = 1e-5  # of a token's probability. A published head's rows of padding hold less.


def connect(servers: Sequence[Server], teacher: PretrainedModel, width: int, loss: LossSettings) -> ServedTeacher:
    tokenizer = teacher.tokenizer
    ids, every = tokenizer.encode(_TEXT, add_special_tokens=False), list(range(min(width, len(tokenizer))))
    spelt = tokenizer.decode(every)

    def check(server: Server) -> None:
        # Spaces aside, since versions of transformers put them around special tokens differently.
        if server.call("/tokenize", {"prompt": _TEXT, "add_special_tokens": False}).get("tokens") != ids or (
            "".join(server.call("/detokenize", {"tokens": every}).get("prompt", "").split()) != "".join(spelt.split())
        ):
            raise server.error(
                f"has another tokenizer than {teacher.role}.model, {teacher.name}. It reads the student's ids, so "
                "they must agree"
            )
        server.require_model()

    at_once(check, servers)
    served = ServedTeacher(servers, teacher.family, width, loss)
    named = torch.arange(min(loss.top_k, width)).expand(4, -1) if loss.names_student_top_k and loss.top_k else None
    trial = served.query(replace(encode(teacher.family, TRIAL_VIEW), origin="A trial prompt"), tuple(ids[:4]), named)
    at_once(lambda server: served.ask(server, trial), servers)  # it may allow fewer log-probabilities than are needed
    excess = range(width, teacher.head_width)
    return (
        replace(served, excess=excess)
        if served.probability_of(excess, servers[0], trial).max() > _NEGLIGIBLE
        else served
    )
