"""Writes the rows that the trainers are timed on. No prompt or image comes twice, so no cache across steps can help."""

import random
from itertools import product
from pathlib import Path
from string import ascii_lowercase

from tests.support.files import write_picture, write_rows

CHART_SIZE = (800, 557)

_QUESTIONS = (
    "How does {} work?",
    "Who invented {}?",
    "Why was {} so important?",
    "What should I know about {}?",
    "Can you explain {} to a child of ten?",
    "What did people use before {}, and what was wrong with it?",
    "Which three facts about {} would surprise most people?",
    "My class has a test tomorrow. What are the main things to remember about {}?",
    "I am writing a short article on {} for a local newspaper. How should it begin?",
    "If {} had never been invented, how would an ordinary day be different for someone who lives in a small town?",
)
_SUBJECTS = (
    "the bicycle",
    "the printing press",
    "the steam engine",
    "the telephone",
    "the compass",
    "the microwave oven",
    "the sewing machine",
    "the light bulb",
    "the telescope",
    "the refrigerator",
    "the jet engine",
    "the solar panel",
    "the mechanical clock",
    "the camera",
    "the pocket calculator",
    "the washing machine",
    "the piano",
    "the thermometer",
    "the electric motor",
    "the suspension bridge",
)
_REQUESTS = (
    "",
    " Keep it simple.",
    " Please give an example.",
    " Answer in one paragraph.",
    " I have no background in science, so please avoid technical words.",
)


def write_charts(folder: Path, count: int, images_in_a_row: int = 1, size: tuple[int, int] = CHART_SIZE) -> str:
    names = [write_picture(folder / f"{number}.png", *size, seed=number) for number in range(count * images_in_a_row)]
    rows = [{"prompt": "Which is tallest?", "images": names[number::count]} for number in range(count)]
    return write_rows(folder / "rows.jsonl", rows)


def write_letters(folder: Path, count: int) -> str:
    """Write prompts of random letters. With the random models' chat template, each has 120 to 160 tokens."""
    draw = random.Random(0)
    texts = ("".join(draw.choices(ascii_lowercase + " ", k=draw.randint(103, 143))) for _ in range(count))
    return write_rows(folder / "rows.jsonl", [{"prompt": text} for text in texts])


def write_questions(folder: Path, count: int) -> str:
    """Write different English questions of 4 to 35 words, for real models."""
    parts = product(_QUESTIONS, _SUBJECTS, _REQUESTS)
    texts = [question.format(subject) + request for question, subject, request in parts]
    if count > len(texts):
        raise ValueError(f"There are only {len(texts)} different questions, and {count} are needed. Lower --steps.")
    return write_rows(folder / "rows.jsonl", [{"prompt": text} for text in random.Random(0).sample(texts, count)])
