"""A prompt as a request states it, and the check that the server has read it as opsd does."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from PIL import Image

from opsd.errors import blame
from opsd.models import Family, unprocessed
from opsd.types import Prompt, Transcript
from opsd.vllm.server import Server

GENERATE = "/inference/v1/generate"


@dataclass(frozen=True)
class RequestInputs:
    """Ids and pictures for a server to read.

    The server expands each image's marker itself, and would do so again to ids that are expanded.
    """

    token_ids: tuple[int, ...]  # with one marker for each image
    image_urls: tuple[str, ...]
    expanded_ids: tuple[int, ...]  # what the model reads, and so what the server must make of them

    @classmethod
    def of_text(cls, ids: Sequence[int]) -> "RequestInputs":
        return cls(tuple(ids), (), tuple(ids))

    def __add__(self, later: "RequestInputs") -> "RequestInputs":
        return RequestInputs(
            self.token_ids + later.token_ids, self.image_urls + later.image_urls, self.expanded_ids + later.expanded_ids
        )

    def body(self, server: Server, sampling_parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Write the request for `GENERATE`."""
        body = {
            "model": server.model_id,
            "token_ids": list(self.token_ids),
            "sampling_params": sampling_parameters,
            "return_token_ids": True,
        }
        if self.image_urls:
            body["content_parts"] = [{"type": "image_url", "url": url} for url in self.image_urls]
        return body


def request_inputs(family: Family, prompt: Prompt) -> RequestInputs | None:
    """State a prompt or an observation for a request, or return None if vLLM would process it otherwise."""
    view = prompt.view
    if not (view and view.media):
        return RequestInputs.of_text(prompt.ids.tolist())
    with blame(prompt.origin):
        pictures = unprocessed(family, view)
    if pictures is None:
        return None
    return RequestInputs(_unexpanded_ids(family, prompt), tuple(map(_data_url, pictures)), tuple(prompt.ids.tolist()))


def transcript_inputs(family: Family, transcript: Transcript) -> RequestInputs | None:
    """State what follows a prompt, or return None if vLLM would process one of its observations otherwise."""
    inputs = RequestInputs.of_text(())
    for start, observation in transcript.illustrated:
        observation_inputs = request_inputs(family, observation)
        if observation_inputs is None:
            return None
        inputs += RequestInputs.of_text(transcript.ids[len(inputs.expanded_ids) : start]) + observation_inputs
    return inputs + RequestInputs.of_text(transcript.ids[len(inputs.expanded_ids) :])


def require_same_ids(server: Server, answer: Mapping[str, Any], inputs: RequestInputs) -> None:
    """Refuse an answer for which the server has read other ids than the model is trained on."""
    served_ids = tuple(answer.get("prompt_token_ids") or ())
    expected_ids = inputs.expanded_ids
    if served_ids == expected_ids:
        return
    common = min(len(served_ids), len(expected_ids))
    first_difference = next((index for index in range(common) if served_ids[index] != expected_ids[index]), common)
    raise server.error(
        f"reads this prompt as {len(served_ids)} ids, and opsd as {len(expected_ids)}; they part at id "
        f"{first_difference}. Give it {server.role}.processor's settings as --mm-processor-kwargs, or do without the "
        "server"
    )


def _unexpanded_ids(family: Family, prompt: Prompt) -> tuple[int, ...]:
    """Return a prompt's ids with one marker for each image.

    An observation is tokenized as it follows a turn, so its text alone can begin with other ids. An added token, as a
    marker is, ends that difference.
    """
    added_ids = family.tokenizer.added_tokens_decoder

    def is_text(token: int) -> bool:
        return token not in added_ids

    ids_of_text = family.tokenizer.encode(prompt.text, add_special_tokens=False)
    return (*takewhile(is_text, prompt.ids.tolist()), *dropwhile(is_text, ids_of_text))


def _data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
