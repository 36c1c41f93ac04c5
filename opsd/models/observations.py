"""Encodes what lies between two turns of an episode, with a model's own chat template and processor."""

from dataclasses import replace

from opsd.data import load_image
from opsd.models.chat.joins import write_observation
from opsd.models.encoding import encode_text
from opsd.models.families.base import Family
from opsd.types import Exchange, Prompt, View


def encode_observation(family: Family, view: View, exchange: Exchange) -> Prompt:
    """Encode all from the last sampled id of a turn to the start of the next. `view` is that of the model's prompt."""
    observation = exchange.observation
    assert observation is not None
    text = write_observation(family, view, exchange)
    shown = replace(view, messages=observation.messages, images=observation.images, videos=(), prefill="")
    return encode_text(family, shown, text, [load_image(image) for image in observation.images])
