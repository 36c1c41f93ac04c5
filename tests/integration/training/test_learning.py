"""A teacher that can see lifts a fresh student. One that is shown other rows' pictures does not."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support import checkpoints
from tests.support.files import write_rows
from tests.support.oracle import chat_inputs, load_plain
from tests.support.ranks import run_ranks, train, write_config

COLOURS = {"r": (200, 40, 40), "g": (40, 200, 40), "b": (40, 40, 200), "y": (200, 200, 40)}
CHANCE = 1 / len(COLOURS)
QUESTION = "Colour?"


def draw_rows(folder, name, count, rng):
    """A square of one colour, somewhere on grey noise."""
    rows = []
    for number in range(count):
        answer = list(COLOURS)[number % len(COLOURS)]
        pixels = rng.integers(90, 160, (28, 28, 3), dtype=np.uint8)
        top, left = rng.integers(0, 11, 2)
        pixels[top : top + 18, left : left + 18] = COLOURS[answer]
        Image.fromarray(pixels).save(folder / f"{name}{number}.png")
        rows.append({"prompt": QUESTION, "images": [f"{name}{number}.png"], "answer": answer})
    return rows


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    return folder, draw_rows(folder, "train", 400, rng), draw_rows(folder, "held", 100, rng)


@pytest.fixture(scope="module")
def trained_teacher(task):
    """Trained on the answers, by plain transformers."""
    folder, rows, _ = task
    path = checkpoints.llava_onevision(folder / "teacher", seed=1, hidden=48, head=288, spread=0.05)
    model, processor = load_plain(path, torch.float32), AutoProcessor.from_pretrained(path)
    encoded = [chat_inputs(processor, QUESTION, [folder / row["images"][0]]) for row in rows[:128]]
    inputs = {name: torch.cat([each[name] for each in encoded]) for name in encoded[0] if name != "attention_mask"}
    replies = torch.tensor([[*processor.tokenizer.encode(row["answer"]), checkpoints.EOS] for row in rows[:128]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], replies], dim=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for batch in list(torch.arange(128).split(16)) * 15:
        logits = model(**{name: value[batch] for name, value in inputs.items()}).logits[:, -3:-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), replies[batch].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
    return path


def settings_for(folder, task, teacher, rows):
    media, _, held_out = task
    return {
        "student.model": checkpoints.llava_onevision(folder / "student", seed=2, spread=0.05),
        "teacher.model": teacher,
        "data.train": write_rows(folder / "train.jsonl", rows),
        "data.eval": write_rows(folder / "eval.jsonl", held_out),
        "data.media_root": str(media),
        "rollout.max_new_tokens": 2,
        "rollout.samples_per_prompt": 2,
        "loss.beta": 0,
        "train.steps": 120,
        "train.learning_rate": 5e-3,
        "train.lr_schedule": "linear",
        "train.eval_every": 0,
    }


def distil(folder, task, teacher, rows):
    result = train(folder, settings_for(folder, task, teacher, rows)).succeeded()
    before, after = result.evaluations
    assert before["eval/teacher_accuracy"] >= 0.95 and before["eval/accuracy"] <= CHANCE + 0.1
    return result, before["eval/teacher_accuracy"], after["eval/accuracy"]


def test_the_student_comes_close_to_its_teacher(tmp_path, task, trained_teacher):
    result, teacher_accuracy, accuracy = distil(tmp_path, task, trained_teacher, task[1])
    assert accuracy >= teacher_accuracy - 0.05
    assert result.output.splitlines()[-1].endswith(f"teacher {teacher_accuracy:.1%}, after {accuracy:.1%}")


def test_shuffled_teacher_images_lower_the_loss_but_teach_nothing(tmp_path, task, trained_teacher):
    others = random.Random(0).sample(task[1], len(task[1]))
    rows = [row | {"teacher_images": other["images"]} for row, other in zip(task[1], others, strict=True)]
    result, _, accuracy = distil(tmp_path, task, trained_teacher, rows)
    assert result.steps[-1]["loss"] < result.steps[0]["loss"] / 2
    assert accuracy <= CHANCE + 0.15


def test_the_probe_and_the_control_tell_that_a_teachers_lead_is_its_picture(tmp_path, task, trained_teacher):
    """The student is the same model, shown a grey picture."""
    Image.new("RGB", (28, 28), "grey").save(task[0] / "grey.png")
    rows = [row | {"images": ["grey.png"], "teacher_images": row["images"]} for row in task[2]]
    settings = settings_for(tmp_path, task, "self", rows) | {"student.model": trained_teacher, "data.eval": None}
    probed = run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, settings)]).succeeded()
    found = json.loads((probed.folder / "probe.json").read_text())
    assert found["teacher"] >= 0.95 and found["teacher_with_shuffled_privilege"] <= CHANCE + 0.1
    assert found["student"] == found["teacher_without_privilege"] == found["student_on_blank_image"] == CHANCE
    assert "should help" in probed.output and "hardly using the picture" in probed.output

    settings |= {"data.eval": settings["data.train"], "teacher.shuffle_privilege": True, "train.steps": 1}
    before, _ = train(tmp_path, settings).succeeded().evaluations
    assert before["eval/teacher_accuracy"] == found["teacher_with_shuffled_privilege"]
