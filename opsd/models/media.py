"""Decoded images and videos, in the form that a processor takes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from opsd.data import Clip


def media_arguments(
    pictures: Sequence[Image.Image], image_options: Mapping[str, Any], clips: Sequence[Clip]
) -> dict[str, Any]:
    """For one prompt. Its images are nested, since a flat list would be tiled as separate samples."""
    arguments: dict[str, Any] = {"images": [list(pictures)], "images_kwargs": dict(image_options)} if pictures else {}
    if clips:
        # The frames are already sampled. Their rate decides Qwen's positions in time, and its timestamps.
        metadata = [
            VideoMetadata(len(clip.frames), clip.fps, frames_indices=list(range(len(clip.frames)))) for clip in clips
        ]
        options = {"do_sample_frames": False, "video_metadata": metadata, "input_data_format": "channels_last"}
        videos = [np.stack([np.asarray(frame) for frame in clip.frames]) for clip in clips]
        arguments |= {"videos": videos, "videos_kwargs": options}
    return arguments
