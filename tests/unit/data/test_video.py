import numpy as np
import pytest

from opsd.data import video
from opsd.data.video import load_video
from opsd.errors import UserError
from opsd.types import VideoSource
from tests.support.files import write_picture, write_video
from tests.support.oracle import all_frames


@pytest.mark.parametrize(
    ("name", "codec", "seeks"),
    [("a.mp4", "libx264", True), ("a.mkv", "mpeg4", True), ("a.avi", "mpeg4", False), ("a.mpg", "mpeg2video", False)],
)
@pytest.mark.parametrize(
    ("fps", "cap", "numbers"), [(1, 32, [12, 37, 62, 87]), (25, 2, [25, 75]), (0.01, 9, [50]), (99, 999, range(100))]
)
def test_sampled_frames_equal_those_of_a_full_decode(tmp_path, monkeypatch, name, codec, seeks, fps, cap, numbers):
    write_video(tmp_path / name, frames=100, fps=25, codec=codec, g="10", bf="2")
    sought, seek = [], video._seek_frames
    monkeypatch.setattr(video, "_seek_frames", lambda *arguments: sought.extend(seek(*arguments)) or sought)
    clip = load_video(VideoSource(tmp_path / name, fps, cap))
    assert np.array_equal(np.stack(clip.frames), all_frames(tmp_path / name)[list(numbers)])
    assert clip.fps == pytest.approx(len(numbers) / 4) and len(sought) == len(numbers) * seeks


def test_a_video_from_bytes_that_was_recorded_sideways(tmp_path):
    write_video(tmp_path / "a.mp4", frames=2, fps=2, rotation=90)
    clip = load_video(VideoSource((tmp_path / "a.mp4").read_bytes(), 2, 32))
    assert np.array_equal(np.stack(clip.frames), np.rot90(all_frames(tmp_path / "a.mp4"), axes=(1, 2)))


def test_a_folder_or_list_of_frames_is_capped_evenly_in_counting_order(tmp_path):
    frames = [tmp_path / write_picture(tmp_path / f"f{n}.png", 9, 7, seed=n) for n in range(12)]
    for content in (tmp_path, tuple(frames)):
        clip = load_video(VideoSource(content, 2, 3))
        assert np.array_equal(np.stack(clip.frames), all_frames(frames[2::4])) and clip.fps == 0.5


def test_mistakes_and_limits(tmp_path, monkeypatch):
    def refused(content, message):
        with pytest.raises(UserError, match=message):
            load_video(VideoSource(content, 2, 32))

    whole = tmp_path / write_video(tmp_path / "a.mp4", frames=20, fps=2)
    refused(whole.read_bytes()[:3000], "cannot be read")
    refused(b"no video", "cannot be read")
    refused(tmp_path, "a folder without images")
    refused(tuple(tmp_path / write_picture(tmp_path / f"{n}.png", 9, n) for n in (7, 8)), "differ in size")
    monkeypatch.setattr(video, "MAX_VIDEO_PIXELS", 48 * 32 * 19)
    refused(whole, r"20 frames of 48x32 .* lower data\.max_frames")
    monkeypatch.setattr(video, "MAX_VIDEO_FRAMES", 19)
    refused(whole, "more frames than the limit")
    refused((tmp_path / "7.png",) * 20, "more frames than the limit")
