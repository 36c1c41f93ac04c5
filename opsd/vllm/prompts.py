"""A prompt as a request states it, and the check that the server has read it as opsd does."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from opsd.errors import blame
from opsd.models import Family, unprocessed
from opsd.types import Prompt
from opsd.vllm.server import Server

GENERATE = "/inference/v1/generate"


def request_inputs(family: Family, prompt: Prompt) -> dict[str, Any] | None:
    """None if vLLM would process it otherwise.

    The server expands each image's marker itself, and would do so again to ids that are expanded.
    """
    if not (prompt.view and prompt.view.media):
        return {"token_ids": prompt.ids.tolist()}
    with blame(prompt.origin):
        found = unprocessed(family, prompt.view)
    if found is None:
        return None
    parts = []
    for picture in found[1]:
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        parts.append(
            {"type": "image_url", "url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        )
    return {"token_ids": found[0], "content_parts": parts}


def require_same_ids(server: Server, answer: Mapping[str, Any], ours: Sequence[int]) -> None:
    if (theirs := answer.get("prompt_token_ids") or []) != ours:
        differing = (at for at, pair in enumerate(zip(theirs, ours, strict=False)) if pair[0] != pair[1])
        raise server.error(
            f"reads this prompt as {len(theirs)} ids, and opsd as {len(ours)}; they part at id "
            f"{next(differing, min(len(theirs), len(ours)))}. "
            f"Give it {server.role}.processor's settings as --mm-processor-kwargs, or do without the server"
        )
