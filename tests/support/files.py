"""Data files and edited checkpoints for tests."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file


def write_picture(path, width, height, seed=0):
    """Smooth noise, so that every tile and crop differs."""
    coarse = np.random.default_rng([seed, width, height]).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(path)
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
