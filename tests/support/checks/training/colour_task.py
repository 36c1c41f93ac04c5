"""A task that a tiny model learns in seconds: name the colour of a square."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support import checkpoints
from tests.support.files import write_rows
from tests.support.oracle import chat_inputs, load_plain
from tests.support.ranks import train

COLOURS = {"r": (200, 40, 40), "g": (40, 200, 40), "b": (40, 40, 200), "y": (200, 200, 40)}
CHANCE = 1 / len(COLOURS)
QUESTION = "Colour?"


@dataclass(frozen=True)
class ColourTask:
    folder: Path  # holds the pictures
    training_rows: list[dict]
    held_out_rows: list[dict]
    teacher: str  # has been trained on the answers


def make_colour_task(folder):
    rng = np.random.default_rng(0)
    training_rows = _draw_rows(folder, "train", 400, rng)
    held_out_rows = _draw_rows(folder, "held", 100, rng)
    return ColourTask(folder, training_rows, held_out_rows, _train_teacher(folder, training_rows[:128]))


def _draw_rows(folder, name, count, rng):
    """Draw pictures with a square of one colour, somewhere on grey noise, and return their rows."""
    rows = []
    for number in range(count):
        answer = list(COLOURS)[number % len(COLOURS)]
        pixels = rng.integers(90, 160, (28, 28, 3), dtype=np.uint8)
        top, left = rng.integers(0, 11, 2)
        pixels[top : top + 18, left : left + 18] = COLOURS[answer]
        Image.fromarray(pixels).save(folder / f"{name}{number}.png")
        rows.append({"prompt": QUESTION, "images": [f"{name}{number}.png"], "answer": answer})
    return rows


def _train_teacher(folder, rows):
    """Train a model on the rows' answers with plain transformers, and return its path."""
    path = checkpoints.llava_onevision(folder / "teacher", seed=1, hidden=48, head=288, spread=0.05)
    model = load_plain(path, torch.float32)
    processor = AutoProcessor.from_pretrained(path)
    prompts = [chat_inputs(processor, QUESTION, [folder / row["images"][0]]) for row in rows]
    inputs = {name: torch.cat([prompt[name] for prompt in prompts]) for name in prompts[0] if name != "attention_mask"}
    replies = torch.tensor([[*processor.tokenizer.encode(row["answer"]), checkpoints.EOS] for row in rows])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], replies], dim=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for batch in list(torch.arange(len(rows)).split(16)) * 15:
        logits = model(**{name: value[batch] for name, value in inputs.items()}).logits[:, -3:-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), replies[batch].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
    return path


def settings_for(folder, task, rows):
    """Return settings under which a fresh student learns from the task's teacher on `rows`."""
    return {
        "student.model": checkpoints.llava_onevision(folder / "student", seed=2, spread=0.05),
        "teacher.model": task.teacher,
        "data.train": write_rows(folder / "train.jsonl", rows),
        "data.eval": write_rows(folder / "eval.jsonl", task.held_out_rows),
        "data.media_root": str(task.folder),
        "rollout.max_new_tokens": 2,
        "rollout.samples_per_prompt": 2,
        "loss.beta": 0,
        "train.steps": 80,
        "train.learning_rate": 5e-3,
        "train.lr_schedule": "linear",
        "train.eval_every": 0,
    }


def distil(folder, task, rows):
    """Train a fresh student on `rows`, and check that it starts at chance while its teacher knows the answers."""
    result = train(folder, settings_for(folder, task, rows)).succeeded()
    before, _ = result.evaluations
    assert before["eval/teacher_accuracy"] >= 0.95
    assert before["eval/accuracy"] <= CHANCE + 0.1
    return result
