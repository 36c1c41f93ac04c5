"""The requests that ask a vLLM server for the logprobs of a completion, and the validation of its responses.

The completion is sent as part of the prompt, and scored through vLLM's `prompt_logprobs`. All ids are the teacher's.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opsd.types import Completion, Prompt
from opsd.vllm import GENERATE_ROUTE, RequestInputs, RetryableError, Server, require_same_ids

_MAX_IDS_PER_REQUEST = 20  # what a server allows by default
_INITIAL_WEIGHTS_VERSION = "default"  # vLLM's label for the weights that it started with

TokenLogprobs = dict[int, float]  # by id, at one token: the logprobs of that token itself and of the likeliest ids


@dataclass(frozen=True)
class Query:
    """One completion for a server to score."""

    prompt: Prompt
    inputs: RequestInputs  # the prompt and the completion, in the form that a request carries
    completion: Completion  # including any observations, as the teacher encodes them
    student_top_k: Tensor | None = None  # [tokens, k], the student's likeliest ids, which are to be scored too


def request_logprobs(
    server: Server, query: Query, top_count: int, listed_ids: Tensor | None = None
) -> tuple[list[TokenLogprobs], Tensor]:
    """Ask a server for logprobs at each token of a completion, and retry if the response is unusable.

    Args:
        server: The server to ask.
        query: The prompt and the completion.
        top_count: How many of the teacher's likeliest ids to report at each token.
        listed_ids: [tokens, n], further ids to score at each token.

    Returns:
        For each token, the logprobs of the token itself and of the likeliest ids; and the logprobs of `listed_ids` as
        [tokens, n], where n is 0 if none were given.
    """
    parameters = {
        "max_tokens": 1,
        "temperature": 0,
        "detokenize": False,
        "prompt_logprobs": top_count,
        "prompt_logprob_start": len(query.prompt) - 1,
        "prompt_logprob_token_ids": None if listed_ids is None else listed_ids.tolist(),
        "skip_reading_prefix_cache": False,
    }
    body = query.inputs.body(server, parameters)
    return server.with_retries(partial(_request_once, server, body, query, listed_ids))


def request_total_probability(server: Server, query: Query, ids: Sequence[int]) -> Tensor:
    """Return the teacher's summed probability of `ids` at each token of a completion, as [tokens].

    A server limits the ids in one request, so this may send several.
    """
    token_count = len(query.completion)
    total = torch.zeros(token_count)
    for start in range(0, len(ids), _MAX_IDS_PER_REQUEST):
        listed_ids = torch.tensor(ids[start : start + _MAX_IDS_PER_REQUEST]).expand(token_count, -1)
        _, logprobs = request_logprobs(server, query, top_count=0, listed_ids=listed_ids)
        total += logprobs.exp().sum(1)
    return total


def _request_once(
    server: Server, body: dict[str, Any], query: Query, listed_ids: Tensor | None
) -> tuple[list[TokenLogprobs], Tensor]:
    """Send one scoring request, and return the logprobs in its response as `request_logprobs` does.

    Raises:
        RetryableError: If the response is malformed, lacks a logprob that was asked for, or has one that is not finite.
    """
    response = server.call_once(GENERATE_ROUTE, body)
    top_count = body["sampling_params"]["prompt_logprobs"]
    require_same_ids(server, response, query.inputs)
    _require_initial_weights(server, response)

    try:
        rows, listed_logprobs = _parse_response(response, len(query.prompt), has_listed_ids=listed_ids is not None)
        rows_and_tokens = zip(rows, query.completion, strict=True)
        is_complete = all(token in row and len(row) >= top_count for row, token in rows_and_tokens)
    except (AttributeError, KeyError, TypeError, ValueError):
        is_complete = False
    if not is_complete or (listed_ids is not None and listed_logprobs.shape != listed_ids.shape):
        raise RetryableError("did not give a score for every token")

    top_logprobs = [logprob for row in rows for logprob in row.values()]
    # A listed id may have a logprob of minus infinity. The comparison rejects NaN and plus infinity.
    if not (np.isfinite(top_logprobs).all() and (listed_logprobs < 1).all()):
        raise RetryableError("gave scores that are not finite")
    return rows, listed_logprobs


def _parse_response(
    response: dict[str, Any], prompt_length: int, has_listed_ids: bool
) -> tuple[list[TokenLogprobs], Tensor]:
    """Extract each completion token's top logprobs, and the [tokens, n] logprobs of the listed ids, from a response."""
    rows = []
    for entries in response["prompt_logprobs"][prompt_length:]:
        rows.append({int(token): float(entry["logprob"]) for token, entry in entries.items()})

    # vLLM sends the listed ids' logprobs as a base64-encoded NumPy file.
    array_bytes = base64.b64decode(response["prompt_token_id_logprobs"]) if has_listed_ids else b""
    listed_logprobs = np.load(io.BytesIO(array_bytes)) if array_bytes else [[]] * len(rows)
    return rows, torch.tensor(listed_logprobs).float()


def _require_initial_weights(server: Server, response: dict[str, Any]) -> None:
    """Raise an error if a response shows that the server's weights were replaced since it started.

    A server that a run has sampled from still reports the original model's name, but has that run's student.
    """
    for choice in response.get("choices", ()):
        versions = choice.get("weight_versions") or ()
        if any(entry["version"] != _INITIAL_WEIGHTS_VERSION for entry in versions):
            raise server.error("has had its weights replaced, as by a run that names it in rollout.url. Restart it")
