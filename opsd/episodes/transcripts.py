"""Writes a finished episode for its readers: any model, and the user's plug-ins."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

from PIL.Image import Image

from opsd.data import load_image
from opsd.models import Family, encode_observation
from opsd.plugins import Turn
from opsd.types import ImageSource, Trajectory, Transcript, View


def transcript_of(family: Family, view: View, trajectory: Trajectory) -> Transcript:
    """Return the sampled ids, with each observation as this model's own template and processor give it.

    `view` is that of the model's prompt. A completion of one turn is the same for every model.
    """
    if trajectory.episode is None:
        return trajectory.without_images
    transcript = Transcript.of(())
    for exchange in trajectory.episode.exchanges:
        transcript = transcript.with_turn(exchange.ids)
        if exchange.observation:
            transcript = transcript.with_observation(encode_observation(family, view, exchange))
    return transcript


def turns_of(trajectory: Trajectory) -> tuple[Turn, ...]:
    """Return an episode's turns as plug-ins see them, and none for another trajectory."""
    if trajectory.episode is None:
        return ()
    turns = []
    start = 0
    for exchange in trajectory.episode.exchanges:
        observation = exchange.observation
        end = start + len(exchange.ids)
        failures = [not has_succeeded for has_succeeded in exchange.results]
        turn = Turn(
            text=exchange.text,
            tokens=slice(start, end),
            calls=[call.function | {"failed": failed} for call, failed in zip_longest(exchange.reply.calls, failures)],
            observation=observation.text if observation else None,
            _images=partial(_load_images, observation.images if observation else ()),
        )
        turns.append(turn)
        start = end
    return tuple(turns)


def _load_images(sources: Sequence[ImageSource]) -> list[Image]:
    return [load_image(source) for source in sources]
