"""Writes a finished episode for any model that is to read it."""

from opsd.models import Family, encode_observation
from opsd.types import Trajectory, Transcript, View


def transcript_of(family: Family, view: View, trajectory: Trajectory) -> Transcript:
    """Return the sampled ids, with each observation as this model's own template and processor give it.

    `view` is that of the model's prompt. A completion of one turn is the same for every model.
    """
    if trajectory.episode is None:
        return Transcript(trajectory.ids, trajectory.loss_mask)
    transcript = Transcript.of(())
    for exchange in trajectory.episode.exchanges:
        transcript = transcript.with_turn(exchange.ids)
        if exchange.observation:
            transcript = transcript.with_observation(encode_observation(family, view, exchange))
    return transcript
