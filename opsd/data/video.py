"""Sampling of evenly spaced frames from a video, which is a file, a list of images or a folder of images."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from opsd.data.images import describe_file, load_image, require_pixel_limit
from opsd.data.limits import MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS
from opsd.data.names import IMAGE_SUFFIXES
from opsd.errors import UserError, as_user_error
from opsd.types import ImageSource, VideoSource

Packet = tuple[int | None, bool]  # an encoded frame's timestamp, if it has one, and whether it is a key frame


@dataclass(frozen=True)
class Clip:
    """The frames that were sampled from a video."""

    frames: list[Image.Image]
    fps: float  # the rate of these frames, which `data.max_frames` can make lower than `data.video_fps`


def load_video(source: VideoSource) -> Clip:
    """Decode evenly spaced frames of a video, at `source.fps` but no more than `source.max_frames`.

    Raises:
        UserError: If the video cannot be read, is too large, or has frames of different sizes.
    """
    content = source.content
    if isinstance(content, Path) and content.is_dir():
        content = frames_in(content)
    clip = _sample_frame_files(content, source) if isinstance(content, tuple) else _sample_video_file(content, source)

    sizes = sorted({frame.size for frame in clip.frames})
    if len(sizes) > 1:
        raise UserError(f"the frames of a video differ in size: {sizes[0]} and {sizes[1]}")
    return clip


def frames_in(folder: Path) -> tuple[Path, ...]:
    """Return the image files in a folder that holds a video's frames, in numerical order of their names."""
    frames = [path for path in folder.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES]
    if not frames:
        raise UserError(f"video {folder} is a folder without images")
    return tuple(sorted(frames, key=_natural_sort_key))


def _evenly_spaced(total: int, count: int) -> list[int]:
    """Return `count` evenly spaced indices below `total`: the middle of each of `count` equal stretches."""
    return [(2 * stretch + 1) * total // (2 * count) for stretch in range(count)]


def _natural_sort_key(path: Path) -> list[Any]:
    """Return a key that compares the numbers in file names by value, so that 2.jpg sorts before 10.jpg."""
    pieces = re.split("([0-9]+)", path.name)  # text and digits alternate
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _sample_frame_files(files: Sequence[Path | bytes], source: VideoSource) -> Clip:
    """Load up to `source.max_frames` evenly spaced frames from image files, which are assumed to be at `source.fps`."""
    _require_frame_limit(len(files))
    indices = _evenly_spaced(len(files), min(len(files), source.max_frames))
    frames = []
    for index in indices:
        frame = load_image(ImageSource(files[index]))
        _require_clip_pixel_limit(len(indices), *frame.size)
        frames.append(frame)
    return Clip(frames, source.fps * len(indices) / len(files))


def _sample_video_file(file: Path | bytes, source: VideoSource) -> Clip:
    """Decode evenly spaced frames from a video file, at `source.fps` but no more than `source.max_frames`.

    It seeks to each frame where the format allows that exactly, and otherwise decodes the video from its start.
    """
    import av  # slow to import

    def open_container() -> Any:
        """Open the video with PyAV, which may read only local files."""
        options = {"protocol_whitelist": "file"}  # a playlist could name URLs
        return av.open(str(file) if isinstance(file, Path) else io.BytesIO(file), options=options)

    with as_user_error(f"video {describe_file(file)} cannot be read", av.FFmpegError, OSError, ValueError):
        with open_container() as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            require_pixel_limit(stream.width, stream.height)
            packets = _list_packets(container, stream)

            frame_rate = float(stream.average_rate or stream.guessed_rate or source.fps)
            seconds = len(packets) / frame_rate
            frame_count = max(1, min(round(seconds * source.fps), source.max_frames, len(packets)))
            indices = _evenly_spaced(len(packets), frame_count)
            _require_clip_pixel_limit(frame_count, stream.width, stream.height)
            frames = list(_seek_frames(container, packets, indices))

        if len(frames) < frame_count:
            with open_container() as container:
                numbered_frames = islice(enumerate(container.decode(video=0)), indices[-1] + 1)
                frames = [_upright_image(frame) for index, frame in numbered_frames if index in indices]
        if len(frames) < frame_count:
            raise ValueError("it is cut off")
    return Clip(frames, frame_count / seconds)


def _list_packets(container: Any, stream: Any) -> list[Packet]:
    """Return the timestamp and the key-frame flag of every frame in a video stream, without decoding any."""
    _require_frame_limit(stream.frames)  # the header's count, which may be missing or wrong
    frame_packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
    packets = [(packet.pts, packet.is_keyframe) for packet in islice(frame_packets, MAX_VIDEO_FRAMES + 1)]
    _require_frame_limit(len(packets))
    if not packets:
        raise ValueError("it has no frames")
    return packets


def _seek_frames(container: Any, packets: Sequence[Packet], indices: Sequence[int]) -> Iterator[Image.Image]:
    """Yield a video's frames at the ascending `indices`, decoding only from the key frame before each.

    It stops early, or yields nothing, if the format's timestamps or its seeking are not exact. The caller must then
    decode the video from its start.
    """
    times = sorted(time for time, _ in packets if time is not None)
    key_times = sorted(time for time, is_key in packets if is_key and time is not None)
    has_unique_times = len(set(times)) == len(packets)
    if not has_unique_times or not key_times or not container.format.name.startswith(("mov", "matroska")):
        return

    decoded_time = None
    for index in indices:
        target_time = times[index]
        key_time = key_times[max(0, bisect_right(key_times, target_time) - 1)]
        if decoded_time is None or key_time > decoded_time:  # otherwise decoding onwards is quicker
            container.seek(key_time, stream=container.streams.video[0])
            decoder = container.decode(video=0)
        frame = next((frame for frame in decoder if frame.pts is None or frame.pts >= target_time), None)
        if frame is None or frame.pts != target_time:
            return
        decoded_time = target_time
        yield _upright_image(frame)


def _upright_image(frame: Any) -> Image.Image:
    """Convert a decoded frame to an image, rotated as its metadata says, since phones often record sideways."""
    return frame.to_image().rotate(frame.rotation, expand=True)


def _require_frame_limit(count: int) -> None:
    """Raise a `UserError` if a video has more than `MAX_VIDEO_FRAMES` frames before sampling."""
    if count > MAX_VIDEO_FRAMES:
        raise UserError(f"a video has more frames than the limit of {MAX_VIDEO_FRAMES:,}")


def _require_clip_pixel_limit(frame_count: int, width: int, height: int) -> None:
    """Raise a `UserError` if a video's sampled frames would have more than `MAX_VIDEO_PIXELS` pixels in all."""
    if frame_count * width * height > MAX_VIDEO_PIXELS:
        raise UserError(
            f"{frame_count} frames of {width}x{height} are past the limit of {MAX_VIDEO_PIXELS:,} pixels; "
            "lower data.max_frames"
        )
