"""Samples a video's frames evenly, from a file, a list of images or a folder of them."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from opsd.data.images import describe, load_image, require_pixels
from opsd.data.limits import MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS
from opsd.data.names import IMAGE_SUFFIXES
from opsd.errors import UserError, as_user_error
from opsd.types import ImageSource, VideoSource


@dataclass(frozen=True)
class Clip:
    frames: list[Image.Image]
    fps: float  # of these frames, which the cap can make lower than was asked


def load_video(source: VideoSource) -> Clip:
    content = source.content
    if isinstance(content, Path) and content.is_dir():
        content = frames_in(content)
    clip = _from_frames(content, source) if isinstance(content, tuple) else _from_file(content, source)
    if len(sizes := {frame.size for frame in clip.frames}) > 1:
        raise UserError(f"the frames of a video differ in size: {' and '.join(map(str, sorted(sizes)[:2]))}")
    return clip


def frames_in(folder: Path) -> tuple[Path, ...]:
    """List the frames of a video that is a folder of images, in order."""
    frames = [path for path in folder.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES]
    if not frames:
        raise UserError(f"video {folder} is a folder without images")
    return tuple(sorted(frames, key=_in_counting_order))


def evenly(total: int, count: int) -> list[int]:
    """The middle of each of `count` equal stretches."""
    return [(2 * stretch + 1) * total // (2 * count) for stretch in range(count)]


def _in_counting_order(path: Path) -> list[Any]:
    """2.jpg comes before 10.jpg."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split("([0-9]+)", path.name))]


def _from_frames(files: Sequence[Path | bytes], source: VideoSource) -> Clip:
    """A list is taken to have been sampled at `source.fps`."""
    _require_frames(len(files))
    chosen, frames = evenly(len(files), min(len(files), source.max_frames)), []
    for index in chosen:
        frames.append(load_image(ImageSource(files[index])))
        _require_room(len(chosen), *frames[-1].size)
    return Clip(frames, source.fps * len(chosen) / len(files))


def _from_file(file: Path | bytes, source: VideoSource) -> Clip:
    import av  # slow to import

    def opened() -> Any:
        options = {"protocol_whitelist": "file"}  # a playlist could name URLs
        return av.open(str(file) if isinstance(file, Path) else io.BytesIO(file), options=options)

    with as_user_error(f"video {describe(file)} cannot be read", av.FFmpegError, OSError, ValueError):
        with opened() as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            require_pixels(stream.width, stream.height)
            _require_frames(stream.frames)
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
            index = [(packet.pts, packet.is_keyframe) for packet in islice(packets, MAX_VIDEO_FRAMES + 1)]
            _require_frames(len(index))
            if not index:
                raise ValueError("it has no frames")
            seconds = len(index) / float(stream.average_rate or stream.guessed_rate or source.fps)
            chosen = evenly(len(index), max(1, min(round(seconds * source.fps), source.max_frames, len(index))))
            _require_room(len(chosen), stream.width, stream.height)
            frames = list(_seek_frames(container, index, chosen))
        if len(frames) < len(chosen):
            with opened() as container:
                decoded = islice(enumerate(container.decode(video=0)), chosen[-1] + 1)
                frames = [_upright(frame) for number, frame in decoded if number in chosen]
        if len(frames) < len(chosen):
            raise ValueError("it is cut off")
    return Clip(frames, len(chosen) / seconds)


def _seek_frames(
    container: Any, index: Sequence[tuple[int | None, bool]], chosen: Sequence[int]
) -> Iterator[Image.Image]:
    """Decodes from the key frame before each. It stops early in a format whose times or seeking are not exact."""
    times = sorted(time for time, _ in index if time is not None)
    keys = sorted(time for time, is_key in index if is_key and time is not None)
    if len(set(times)) < len(index) or not keys or not container.format.name.startswith(("mov", "matroska")):
        return
    reached = None
    for target in (times[number] for number in chosen):
        key = keys[max(0, bisect_right(keys, target) - 1)]
        if reached is None or key > reached:
            container.seek(key, stream=container.streams.video[0])
            decoded = container.decode(video=0)
        frame = next((frame for frame in decoded if frame.pts is None or frame.pts >= target), None)
        if frame is None or frame.pts != target:
            return
        reached = target
        yield _upright(frame)


def _upright(frame: Any) -> Image.Image:
    """Phones record sideways, and note how far to turn."""
    return frame.to_image().rotate(frame.rotation, expand=True)


def _require_frames(count: int) -> None:
    if count > MAX_VIDEO_FRAMES:
        raise UserError(f"a video has more frames than the limit of {MAX_VIDEO_FRAMES:,}")


def _require_room(frames: int, width: int, height: int) -> None:
    if frames * width * height > MAX_VIDEO_PIXELS:
        raise UserError(
            f"{frames} frames of {width}x{height} are past the limit of {MAX_VIDEO_PIXELS:,} pixels; "
            "lower data.max_frames"
        )
