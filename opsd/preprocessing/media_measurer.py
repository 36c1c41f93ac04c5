"""Decoding of examples' images and videos during validation, to find their sizes and to hash their pixels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from opsd.data import load_image, load_video
from opsd.errors import UserError
from opsd.preprocessing.split import short_hash
from opsd.types import Example, ImageSource, VideoShape, VideoSource

_CACHED_FILES = 100_000

Medium = ImageSource | VideoSource


class _Measurement(NamedTuple):
    """What decoding an image or a video showed."""

    size: Any  # an image's (height, width), or a video's `VideoShape`
    pixel_hash: int  # equal for equal pixels, or 0 if hashing is off


class MediaMeasurer(ThreadPoolExecutor):
    """A thread pool that decodes the media of a chunk of examples, and then answers questions about them.

    Each image and video is decoded in full, since a file that was cut off still has a valid header. Hashing the pixels,
    which `hashes_pixels` turns on, is needed only in a run that holds out rows.
    """

    def __init__(self, hashes_pixels: bool) -> None:
        super().__init__(max(4, torch.get_num_threads()))
        self._hashes_pixels = hashes_pixels
        self._measure_cached = lru_cache(_CACHED_FILES)(self._measure)
        self._results: dict[Medium, _Measurement | str] = {}  # for the current chunk. A string is an error message.

    def decode(self, examples: Sequence[Example]) -> None:
        """Decode the distinct images and videos of `examples` in parallel, replacing the previous chunk's results.

        An error is raised only later, when that medium is asked about.
        """
        all_media: list[Medium] = []
        for example in examples:
            for view in example.views.values():
                all_media += view.media
        media = list(dict.fromkeys(all_media))
        self._results = dict(zip(media, self.map(self._measure_once, media), strict=True))

    def size_of(self, medium: Medium) -> Any:
        """Return a decoded image's `(height, width)` or a video's `VideoShape`. Raise its `UserError` if it failed."""
        return self._result_of(medium).size

    def pixel_hash_of(self, medium: Medium) -> int:
        """Return the hash of a decoded image's or video's pixels. Raise its `UserError` if it failed."""
        return self._result_of(medium).pixel_hash

    def _result_of(self, medium: Medium) -> _Measurement:
        """Return the measurement of a medium in the current chunk, or raise the `UserError` from decoding it."""
        result = self._results[medium]
        if isinstance(result, str):
            raise UserError(result)
        return result

    def _measure_once(self, medium: Medium) -> _Measurement | str:
        """Measure a medium, with caching if it is on disk. Caching embedded bytes would keep them in memory."""
        content = medium.path if isinstance(medium, ImageSource) else medium.content
        files = content if isinstance(content, tuple) else (content,)
        is_embedded = any(isinstance(file, bytes) for file in files)
        return self._measure(medium) if is_embedded else self._measure_cached(medium)

    def _measure(self, medium: Medium) -> _Measurement | str:
        """Decode an image or a video, and return its size and pixel hash, or the error message if that fails."""
        size: Any
        try:
            if isinstance(medium, ImageSource):
                frames = [load_image(medium)]
                size = (frames[0].height, frames[0].width)
            else:
                clip = load_video(medium)
                frames = clip.frames
                size = VideoShape(len(frames), frames[0].height, frames[0].width, clip.fps)
        except UserError as error:
            return str(error)
        pixel_hash = short_hash(*(frame.tobytes() for frame in frames)) if self._hashes_pixels else 0
        return _Measurement(size, pixel_hash)
