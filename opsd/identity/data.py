"""The parts of an identity that come from the rows and their media."""

import hashlib

from opsd.identity.parts import Kind, Part
from opsd.preprocessing import Split


def data_parts(setting: str, split: Split, earlier_media: str | None = None) -> list[Part]:
    """Describe the rows of `data.train`, `data.eval` or `eval.retain`, and the image and video files that they name.

    `earlier_media` is the place of a row whose files are known to have changed.
    """
    is_held_out = setting != "data.train"
    rows_change = f"{setting} has other rows, columns or weights than the run began with"
    media_change = f"{setting} has other images or videos than the run began with"
    if earlier_media:
        media_change += f", first in {earlier_media}"
    return [
        Part(setting, split.fingerprint(), Kind.CONTENT, rows_change, is_held_out),
        Part(f"{setting} media", _media_digest(split), Kind.CONTENT, media_change, is_held_out),
    ]


def scored_rows_part(held_out: Split) -> Part:
    """Describe the held-out rows that a job scores, which lack any that have gone bad since the run began."""
    change = "other held-out rows are scored"
    return Part("scored rows", held_out.fingerprint(), Kind.DERIVED, change, decides_scores=True)


def _media_digest(split: Split) -> str:
    media = split.entries["media"]
    return hashlib.sha256(media[media != 0].tobytes()).hexdigest()  # so that a new row of text changes no media
