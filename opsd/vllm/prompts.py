"""The conversion of prompts to vLLM requests, and the check that the server expands them to the same ids as opsd."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from PIL import Image

from opsd.errors import blame
from opsd.models import Family, images_for_server
from opsd.types import Prompt, Transcript
from opsd.vllm.server import Server

GENERATE_ROUTE = "/inference/v1/generate"  # vLLM's route that takes and returns token ids


@dataclass(frozen=True)
class RequestInputs:
    """The token ids and images of a request to a vLLM server. `+` concatenates two of them.

    The server expands each image's placeholder into that image's tokens itself. So the ids are sent unexpanded, or they
    would be expanded twice.

    Attributes:
        token_ids: The ids that are sent, with a single placeholder for each image.
        image_urls: The images, as data URLs.
        expanded_ids: The ids that opsd runs the model on, and that the server's expansion must therefore produce.
    """

    token_ids: tuple[int, ...]
    image_urls: tuple[str, ...]
    expanded_ids: tuple[int, ...]

    @classmethod
    def of_text(cls, ids: Sequence[int]) -> "RequestInputs":
        """Return the inputs for token ids without any images, which the server uses unchanged."""
        return cls(token_ids=tuple(ids), image_urls=(), expanded_ids=tuple(ids))

    def __add__(self, suffix: "RequestInputs") -> "RequestInputs":
        return RequestInputs(
            token_ids=self.token_ids + suffix.token_ids,
            image_urls=self.image_urls + suffix.image_urls,
            expanded_ids=self.expanded_ids + suffix.expanded_ids,
        )

    def body(self, server: Server, sampling_parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Build the JSON body that sends these inputs to the server's `GENERATE_ROUTE`."""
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
    """Convert a prompt or an observation to the inputs of a vLLM request.

    Returns None if vLLM would process its media differently from opsd, as it would a video.
    """
    view = prompt.view
    if not (view and view.media):
        return RequestInputs.of_text(prompt.ids.tolist())
    with blame(prompt.origin):
        images = images_for_server(family, view)
    if images is None:
        return None
    return RequestInputs(
        token_ids=_unexpanded_ids(family, prompt),
        image_urls=tuple(_data_url(image) for image in images),
        expanded_ids=tuple(prompt.ids.tolist()),
    )


def transcript_inputs(family: Family, transcript: Transcript) -> RequestInputs | None:
    """Convert the turns and observations that follow a prompt to the inputs of a vLLM request.

    Returns None if vLLM would process the media of any observation differently from opsd.
    """
    inputs = RequestInputs.of_text(())
    for start, observation in transcript.image_observations:
        observation_inputs = request_inputs(family, observation)
        if observation_inputs is None:
            return None
        text_before = transcript.ids[len(inputs.expanded_ids) : start]
        inputs += RequestInputs.of_text(text_before) + observation_inputs
    remaining_text = transcript.ids[len(inputs.expanded_ids) :]
    return inputs + RequestInputs.of_text(remaining_text)


def require_same_ids(server: Server, response: Mapping[str, Any], inputs: RequestInputs) -> None:
    """Raise a `UserError` if a response shows that the server ran the model on other prompt ids than opsd does.

    That happens when the server's image processor has other settings.
    """
    served_ids = tuple(response.get("prompt_token_ids") or ())
    expected_ids = inputs.expanded_ids
    if served_ids == expected_ids:
        return
    first_difference = 0
    for served_id, expected_id in zip(served_ids, expected_ids, strict=False):
        if served_id != expected_id:
            break
        first_difference += 1
    raise server.error(
        f"reads this prompt as {len(served_ids)} ids, and opsd as {len(expected_ids)}; they part at id "
        f"{first_difference}. Give it {server.role}.processor's settings as --mm-processor-kwargs, or do without the "
        "server"
    )


def _unexpanded_ids(family: Family, prompt: Prompt) -> tuple[int, ...]:
    """Return a prompt's ids with a single placeholder for each image, by tokenizing its text again.

    An observation was tokenized as the continuation of a turn, so its text alone can begin with other ids. That
    difference ends at the first added token, such as a placeholder, so the ids before it are taken from the prompt.
    """
    added_tokens = family.tokenizer.added_tokens_decoder

    def is_ordinary(token: int) -> bool:
        return token not in added_tokens

    retokenized_ids = family.tokenizer.encode(prompt.text, add_special_tokens=False)
    leading_ids = takewhile(is_ordinary, prompt.ids.tolist())
    remaining_ids = dropwhile(is_ordinary, retokenized_ids)
    return (*leading_ids, *remaining_ids)


def _data_url(image: Image.Image) -> str:
    """Encode an image losslessly as a base64 PNG data URL, with the fastest compression."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f"data:image/png;base64,{encoded}"
