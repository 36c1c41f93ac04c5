"""Encoding the observation between two turns of an episode, with a model's own chat template and processor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from PIL import Image

from opsd.data import load_image
from opsd.errors import UserError
from opsd.models.chat.joins import write_observation
from opsd.models.chat.template import TRIAL_VIEW, is_far_too_long, tokenize
from opsd.models.encoding import encode_text
from opsd.models.families.base import Family
from opsd.types import PER_TOKEN_OUTPUTS, Exchange, Prompt, View

_MAX_CACHED_CHARACTERS = 10_000
_UNMERGEABLE_CHARACTER = "\x00"  # tokenizers merge it with no other character


def encode_observation(family: Family, view: View, exchange: Exchange, max_tokens: int | None = None) -> Prompt:
    """Encode everything between the last sampled id of a turn and the start of the model's next turn.

    Args:
        family: The family of the model that will be shown the observation.
        view: The chat that opened the episode for this model.
        exchange: The sampled turn, with the observation that answered it.
        max_tokens: The space that is left, by default the model's context length. Of an observation that far exceeds
            it, only enough is encoded to show that it is too long.
    """
    observation = exchange.observation
    assert observation is not None
    text = write_observation(family, view, exchange)
    observation_view = replace(view, messages=observation.messages, images=observation.images, videos=(), prefill="")
    if is_far_too_long(family, text, max_tokens):
        ids = [token_id for token_id in tokenize(family, text, max_tokens) if token_id not in family.placeholder_ids]
        return Prompt(torch.tensor(ids), (), family.feature_ids, view=observation_view)

    left_context = _left_context(family, exchange.ids[-1])
    if not observation.images and len(text) <= _MAX_CACHED_CHARACTERS:
        return replace(_encode_cached_text(family, left_context, text), view=observation_view)

    marker_count = family.count_markers(text, tokenize(family, text))
    image_count = len(observation.images)
    if marker_count != image_count:
        raise UserError(f"the chat template writes {marker_count} image marker(s) for {image_count} image(s)")
    pictures = [load_image(image) for image in observation.images]
    return _encode_after(family, observation_view, left_context, text, pictures)


@lru_cache(maxsize=4096)
def _left_context(family: Family, last_id: int) -> str:
    """Return a prefix that makes a text tokenize as it would directly after the token `last_id`.

    A text on its own can tokenize differently: SentencePiece adds a space at the start, and an added token may swallow
    the white space that follows it.
    """
    last_token = family.tokenizer.convert_ids_to_tokens(last_id)
    if last_id in family.control_tokens.ids and last_id not in family.placeholder_ids:
        return str(last_token)
    adds_leading_space = len(tokenize(family, _UNMERGEABLE_CHARACTER)) > 1
    return _UNMERGEABLE_CHARACTER if adds_leading_space else ""


@lru_cache(maxsize=2048)
def _encode_cached_text(family: Family, left_context: str, text: str) -> Prompt:
    """Encode an observation that has no images, and cache the result.

    Each model's transcript is encoded again after the episode, and environments often repeat themselves.
    """
    return _encode_after(family, TRIAL_VIEW, left_context, text, [])


@lru_cache(maxsize=4096)
def _left_context_length(family: Family, left_context: str) -> int:
    """Count the ids of `left_context`, plus any that the processor puts before every text, such as Mllama's BOS."""
    trial_text = left_context + _UNMERGEABLE_CHARACTER
    processor_ids = family.process(trial_text, {})["input_ids"][0]
    added_by_processor = len(processor_ids) - len(tokenize(family, trial_text))
    return added_by_processor + len(tokenize(family, left_context))


def _encode_after(family: Family, view: View, left_context: str, text: str, pictures: Sequence[Image.Image]) -> Prompt:
    """Encode `left_context + text`, and cut the tokens of `left_context` from the ids, positions and masks."""
    encoded = encode_text(family, view, left_context + text, pictures)
    start = _left_context_length(family, left_context)

    inputs = dict(encoded.inputs)
    for name, value in encoded.inputs.items():
        if PER_TOKEN_OUTPUTS.fullmatch(name):
            inputs[name] = value[:, start:]  # [1, tokens, ...]
    positions = None
    if encoded.grid_positions is not None:
        positions = encoded.grid_positions[:, start:] - start  # [axes, tokens]
    return replace(encoded, ids=encoded.ids[start:], grid_positions=positions, inputs=inputs, text=text)
