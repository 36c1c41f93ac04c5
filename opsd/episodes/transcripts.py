"""The conversion of a finished trajectory to any model's token ids, and to the turns that plug-ins see."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from PIL.Image import Image

from opsd.alignment import SAME_IDS, Bridge
from opsd.data import load_image
from opsd.models import Family, encode_observation
from opsd.plugins import Turn
from opsd.types import Alignment, ImageSource, Trajectory, Transcript, View


def encode_trajectory(family: Family, view: View, trajectory: Trajectory, bridge: Bridge = SAME_IDS) -> Transcript:
    """Encode a student's completion or episode as the tokens that follow one model's prompt, so that it can score them.

    The sampled turns are mapped to that model's ids, and each observation is encoded anew with its chat template and
    processor.

    Args:
        family: The family of the model that will score the trajectory.
        view: That model's version of the example, from which its prompt was encoded.
        trajectory: What the student sampled.
        bridge: The mapping from the student's token ids to that model's. If their tokenizers split text differently,
            the transcript also gets the alignment between the two.
    """
    if trajectory.episode is None:
        if bridge.shares_ids:
            return trajectory.without_images
        ids, alignment = bridge.to_teacher_ids(trajectory.ids)
        return replace(Transcript.of(ids), alignment=alignment)

    transcript = Transcript.of(())
    alignments = []
    for exchange in trajectory.episode.exchanges:
        ids, alignment = bridge.to_teacher_ids(exchange.ids)
        transcript = transcript.with_turn(ids)
        if alignment is not None:
            alignments.append(alignment)
        if exchange.observation:
            observation = encode_observation(family, view, replace(exchange, ids=ids))
            transcript = transcript.with_observation(observation)
    joined_alignment = Alignment.joined(alignments) if alignments else None
    return replace(transcript, alignment=joined_alignment)


def turns_of(trajectory: Trajectory) -> tuple[Turn, ...]:
    """Return an episode's turns as the `Turn` objects that plug-ins see, or an empty tuple for a plain completion.

    A turn's `tokens` is a slice of the sampled tokens alone, without the observations.
    """
    if trajectory.episode is None:
        return ()
    turns = []
    start = 0
    for exchange in trajectory.episode.exchanges:
        failures = [not has_succeeded for has_succeeded in exchange.results]
        calls = []
        # A call that was never run has no result, and its "failed" is None.
        for call, has_failed in zip_longest(exchange.reply.calls, failures):
            calls.append(call.function | {"failed": has_failed})

        observation = exchange.observation
        image_sources = observation.images if observation else ()
        end = start + len(exchange.ids)
        turn = Turn(
            text=exchange.text,
            tokens=slice(start, end),
            calls=calls,
            observation=observation.text if observation else None,
            _images=partial(_load_images, image_sources),
        )
        turns.append(turn)
        start = end
    return tuple(turns)


def _load_images(sources: Sequence[ImageSource]) -> list[Image]:
    """Decode images from their files or bytes to PIL images."""
    return [load_image(source) for source in sources]
