"""Encodes what lies between two turns of an episode, with a model's own chat template and processor."""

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
from opsd.types import FOR_EACH_TOKEN, Exchange, Prompt, View

_LONGEST_CACHED = 10_000  # characters
_UNMERGED = "\x00"  # a letter that tokenizers merge with no other


def encode_observation(family: Family, view: View, exchange: Exchange, room: int | None = None) -> Prompt:
    """Encode all from the last sampled id of a turn to the start of the next. `view` is that of the model's prompt.

    Of an observation that is far past `room` ids, or the model's context, only enough is encoded to show that it is.
    """
    observation = exchange.observation
    assert observation is not None
    text = write_observation(family, view, exchange)
    shown = replace(view, messages=observation.messages, images=observation.images, videos=(), prefill="")
    if is_far_too_long(family, text, room):
        ids = [number for number in tokenize(family, text, room) if number not in family.placeholder_ids]
        return Prompt(torch.tensor(ids), (), family.feature_ids, view=shown)

    lead = _lead(family, exchange.ids[-1])
    if not observation.images and len(text) <= _LONGEST_CACHED:
        return replace(_encode_words(family, lead, text), view=shown)
    markers = family.count_markers(text, tokenize(family, text))
    if markers != len(observation.images):
        raise UserError(f"the chat template writes {markers} image marker(s) for {len(observation.images)} image(s)")
    return _encode_after(family, shown, lead, text, [load_image(image) for image in observation.images])


@lru_cache(maxsize=4096)
def _lead(family: Family, last_id: int) -> str:
    """Return a text after which a join is tokenized as it is after this id.

    At the start of a text SentencePiece adds a space, and an added token may swallow the white space that follows it.
    """
    token = family.tokenizer.convert_ids_to_tokens(last_id)
    if last_id in family.control_tokens.ids and last_id not in family.placeholder_ids:
        return str(token)
    adds_space = len(tokenize(family, _UNMERGED)) > 1
    return _UNMERGED if adds_space else ""


@lru_cache(maxsize=2048)  # each model's transcript is written again after the episode, and games repeat themselves
def _encode_words(family: Family, lead: str, text: str) -> Prompt:
    return _encode_after(family, TRIAL_VIEW, lead, text, [])


@lru_cache(maxsize=4096)
def _lead_length(family: Family, lead: str) -> int:
    """Count the ids of `lead`, and those that the processor puts before every text, as Mllama's does a BOS."""
    trial = lead + _UNMERGED
    added = len(family.process(trial, {})["input_ids"][0]) - len(tokenize(family, trial))
    return added + len(tokenize(family, lead))


def _encode_after(family: Family, view: View, lead: str, text: str, pictures: Sequence[Image.Image]) -> Prompt:
    """Encode a text as it follows `lead`, and leave out the ids of that."""
    whole = encode_text(family, view, lead + text, pictures)
    start = _lead_length(family, lead)
    marks = {name: value[:, start:] for name, value in whole.inputs.items() if FOR_EACH_TOKEN.fullmatch(name)}
    positions = None if whole.grid_positions is None else whole.grid_positions[:, start:] - start
    return replace(whole, ids=whole.ids[start:], grid_positions=positions, inputs={**whole.inputs, **marks}, text=text)
