"""The parts of a run's identity that come from the rows and their media."""

import hashlib

from opsd.identity.parts import InputKind, InputPart
from opsd.preprocessing import Split


def data_parts(setting: str, split: Split, first_changed_media: str | None = None) -> list[InputPart]:
    """Return two parts of a run's identity for a split: one for its rows, and one for their image and video files.

    `setting` is `data.train`, `data.eval` or `eval.retain`. `first_changed_media` is the file and line of the first row
    whose media are known to have changed, for the message.
    """
    is_held_out = setting != "data.train"
    rows_change = f"{setting} has other rows, columns or weights than the run began with"
    media_change = f"{setting} has other images or videos than the run began with"
    if first_changed_media:
        media_change += f", first in {first_changed_media}"
    return [
        InputPart(setting, split.fingerprint(), InputKind.CONTENT, rows_change, is_held_out),
        InputPart(f"{setting} media", _media_digest(split), InputKind.CONTENT, media_change, is_held_out),
    ]


def scored_rows_part(held_out: Split) -> InputPart:
    """Return the part of a run's identity for the held-out rows that this job scores.

    They differ from `data.eval` as the run began with it if some have become unreadable since.
    """
    change = "other held-out rows are scored"
    return InputPart("scored rows", held_out.fingerprint(), InputKind.DERIVED, change, decides_scores=True)


def _media_digest(split: Split) -> str:
    """Hash the media of all examples in a split. Text-only rows are skipped, so adding one changes nothing."""
    digests = split.entries["media"]  # [examples], 0 for an example without media
    return hashlib.sha256(digests[digests != 0].tobytes()).hexdigest()
