"""The checks of a served teacher's tokenizer, model and logprob limits. They run before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from opsd.alignment import Bridge
from opsd.config import LossSettings
from opsd.models import TRIAL_VIEW, PretrainedModel, encode
from opsd.teacher.logprob_requests import Query, request_total_probability
from opsd.teacher.served import ServedTeacher
from opsd.vllm import Server, map_concurrently

_TRIAL_TEXT = "The chart's 12 bars show 3,456.7 naïve\n\n  答案: \\boxed{x^2}"
_TRIAL_TOKENS = 4
_NEGLIGIBLE_PROBABILITY = 1e-5  # the padding rows of published LM heads get less than this


def connect_served_teacher(
    servers: Sequence[Server], teacher: PretrainedModel, bridge: Bridge, width: int, loss: LossSettings
) -> ServedTeacher:
    """Check that the servers run the configured teacher and can score for this loss, and return the `ServedTeacher`.

    Args:
        servers: The teacher's vLLM servers.
        teacher: The model that the settings name.
        bridge: The mapping from the student's token ids to the teacher's.
        width: How many of the student's logits the loss uses.
        loss: The loss's settings.
    """
    map_concurrently(partial(_require_same_model, teacher), servers)

    served = ServedTeacher(servers, teacher.family, width, loss, bridge=bridge)
    translation = bridge.translation
    if translation:
        served = replace(served, width=translation.token_map.teacher_width, stop_ids=translation.teacher_stop_ids)
    else:
        stop_ids = tuple(served.shared_ids[student_id] for student_id in bridge.stop_class if student_id < width)
        served = replace(served, stop_ids=stop_ids)

    # A server may allow fewer logprobs than the loss needs, so each one has to answer a real query.
    query = _trial_query(served, teacher)
    map_concurrently(lambda server: served.score_query(server, query), servers)

    # Renormalizing without the ids that the loss leaves out costs further requests, so it is done only if it matters.
    unshared_ids = sorted(set(range(teacher.head_width)).difference(served.shared_ids))
    if request_total_probability(servers[0], query, unshared_ids).max() > _NEGLIGIBLE_PROBABILITY:
        return replace(served, unshared_ids=unshared_ids)
    return served


def _trial_query(served: ServedTeacher, teacher: PretrainedModel) -> Query:
    """Build a short query that asks a server for as many logprobs at each token as training will."""
    loss = served.loss
    ids = teacher.tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False)[:_TRIAL_TOKENS]
    student_top_k = None
    if loss.needs_student_top_k and loss.top_k:
        student_top_k = torch.arange(min(loss.top_k, served.width)).expand(len(ids), -1)  # [tokens, k]
    prompt = replace(encode(teacher.family, TRIAL_VIEW), origin="A trial prompt")
    return served.make_query(prompt, tuple(ids), student_top_k)


def _require_same_model(teacher: PretrainedModel, server: Server) -> None:
    """Raise an error unless a server has the teacher's tokenizer and serves a model of the expected name."""
    tokenizer = teacher.tokenizer
    trial_ids = tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False)
    all_ids = list(range(min(teacher.head_width, len(tokenizer))))

    def encodes_alike() -> bool:
        response = server.call("/tokenize", {"prompt": _TRIAL_TEXT, "add_special_tokens": False})
        return response.get("tokens") == trial_ids

    def decodes_alike() -> bool:
        server_text = server.call("/detokenize", {"tokens": all_ids}).get("prompt", "")
        local_text = tokenizer.decode(all_ids)
        # Whitespace is ignored, since versions of transformers put it around special tokens differently.
        return "".join(server_text.split()) == "".join(local_text.split())

    if not (encodes_alike() and decodes_alike()):
        raise server.error(
            f"has another tokenizer than {teacher.role}.model, {teacher.name}. It is sent that model's ids, so they "
            "must agree"
        )
    server.require_model()
