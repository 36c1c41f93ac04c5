"""Converting decoded images and videos to the arguments of a transformers processor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from opsd.data import Clip


def media_arguments(
    pictures: Sequence[Image.Image], image_options: Mapping[str, Any], clips: Sequence[Clip]
) -> dict[str, Any]:
    """Build the keyword arguments that pass one prompt's images and videos to a transformers processor."""
    arguments: dict[str, Any] = {}
    if pictures:
        arguments["images"] = [list(pictures)]  # nested, since a flat list would be tiled as separate prompts
        arguments["images_kwargs"] = dict(image_options)

    if clips:
        videos = []
        metadata = []
        for clip in clips:
            frame_count = len(clip.frames)
            # The frame rate decides Qwen's temporal positions and its timestamps.
            metadata.append(VideoMetadata(frame_count, clip.fps, frames_indices=list(range(frame_count))))
            videos.append(np.stack([np.asarray(frame) for frame in clip.frames]))  # [frames, height, width, 3]
        arguments["videos"] = videos
        arguments["videos_kwargs"] = {
            "do_sample_frames": False,  # they are already sampled
            "video_metadata": metadata,
            "input_data_format": "channels_last",
        }
    return arguments
