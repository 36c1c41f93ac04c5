"""Data files and edited checkpoints for tests."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from packaging.utils import canonicalize_name
from PIL import Image
from safetensors.torch import load_file, save_file

REPOSITORY = Path(__file__).parents[2]
SHARED_DATA = REPOSITORY.parent / "shared/data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs sample files that are kept elsewhere")
FIXTURES = REPOSITORY / "tests/fixtures"


def write_picture(path, width, height, seed=0):
    """Smooth noise, so that every tile and crop differs."""
    coarse = np.random.default_rng([seed, width, height]).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(path)
    return Path(path).name


def write_chartqa(folder, charts):
    """In the release's layout. Chart n has a human's question, and if n is odd a generated one too."""
    (folder / "png").mkdir(parents=True)
    for kind, numbers in (("human", charts), ("augmented", [n for n in charts if n % 2])):
        images = [write_picture(folder / f"png/{n}.png", 80, 56, n) for n in numbers]
        rows = [{"imgname": image, "query": f"{kind} {image}?", "label": "3"} for image in images]
        (folder / f"test_{kind}.json").write_text(json.dumps(rows))
    return folder


def write_video(path, frames, fps, size=(48, 32), codec="mpeg4", rotation=0, **options):
    """Frame n is a picture whose left half has the grey level 2n, so that a decoded frame tells its number."""
    import av  # a GPU host need not have it

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.width, stream.height, stream.bit_rate = *size, 4_000_000
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
            pixels[:, : size[0] // 2] = 2 * number
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return Path(path).name


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_mixed_rows(folder):
    """Seven rows of 0 to 3 images, whose teacher sees a longer prompt, more images, fewer, or the same."""
    sizes = [(80, 56), (31, 97), (28, 28), (200, 150), (45, 13), (57, 60)]
    a, b, c, d, e, f = (write_picture(folder / f"{n}.png", *size) for n, size in enumerate(sizes))
    rows = [
        {"prompt": "Which is tallest?", "images": [a], "teacher_prompt": "It is on the left. Which is tallest?"},
        {"prompt": "Two and two?"},
        {"prompt": "Compare them.", "images": [b, c]},
        {"prompt": "Read it.", "images": [d], "teacher_images": [d, e]},
        {"prompt": "Odd one out?", "images": [e, a, f], "teacher_images": [], "teacher_prompt": "The second."},
        {"prompt": "Picture a chart.", "teacher_images": [b]},
        {"prompt": "And here?", "images": [a]},
    ]
    return write_rows(folder / "rows.jsonl", [{"id": f"r{n}", "answer": "a", **row} for n, row in enumerate(rows)])


def write_rows_for(kinds, folder):
    """The mixed rows, for a family that takes these kinds of media. Videos have 2 frames a second.

    "video" makes one of the videos a file, which needs PyAV. With "frames", all are lists of images.
    """
    rows = read_rows(write_mixed_rows(folder))
    if "video" in kinds or "frames" in kinds:
        frames = [write_picture(folder / f"frame{n}.png", 60, 40, seed=n) for n in range(5)]
        clip = write_video(folder / "clip.mp4", frames=4, fps=2) if "video" in kinds else frames[1:]
        rows[0] |= {"videos": [clip], "images": []}
        rows[3] |= {"videos": [frames[:3]], "teacher_videos": [frames]}
        rows[5] |= {"teacher_videos": [frames[:2], frames[2:4]]}
    if "image" not in kinds:
        rows = [{key: value for key, value in row.items() if "images" not in key} for row in rows]
    return write_rows(folder / "rows.jsonl", rows)


def copy_checkpoint(source, folder):
    return str(shutil.copytree(source, folder))


@contextmanager
def edited_json(path):
    document = json.loads(Path(path).read_text())
    yield document
    Path(path).write_text(json.dumps(document))


@contextmanager
def edited_weights(checkpoint):
    path = Path(checkpoint, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    yield weights
    save_file(weights, path, {"format": "pt"})


def key_ending(weights, suffix):
    (key,) = (key for key in weights if key.endswith(suffix))
    return key


def broken_copy(source, folder):
    broken = copy_checkpoint(source, folder)
    with edited_weights(broken) as weights:
        weights[key_ending(weights, "model.norm.weight")][0] = float("nan")
    return broken


def pins(file):
    lines = re.findall(r"^(\S+)==(\S+)$", (REPOSITORY / file).read_text(), re.MULTILINE)
    return {canonicalize_name(name): version for name, version in lines}
