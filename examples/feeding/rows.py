"""The game's rows. Each has a route, the animal in its cellar, and a lesson that only the teacher reads."""

import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from examples.feeding.game import CELLAR_DWELLERS, FOODS, REGULARS, STRANGERS

Message = dict[str, str]
Row = dict[str, Any]

INSTRUCTION = "Feed the animal."
ROUTE_LENGTH = 3
REGULAR_SETS = {"train": 160, "validation_regulars": 16, "test_regulars": 48}
STRANGER_SETS = {"validation_stranger": 16, "test_stranger": 48}


def lesson(animals: Sequence[str], generator: random.Random) -> list[Message]:
    """Return a chat that shows each animal's food twice in a table, and twice as a worked turn.

    SmolLM2-135M needs the repetition, and copies a food best straight after the animal's name. Every pass has an order
    of its own, so that the teacher must look the animal up.
    """
    passes = [generator.sample(animals, len(animals)) for _ in range(4)]
    table = [f"{animal} {FOODS[animal]}" for animal in passes[0] + passes[1]]
    messages = [{"role": "system", "content": "\n".join([INSTRUCTION, *table])}]
    for animal in passes[2] + passes[3]:
        messages.append({"role": "user", "content": animal})
        messages.append({"role": "assistant", "content": f"{animal} {FOODS[animal]}"})
    return messages


def make_row(route: Sequence[str], generator: random.Random) -> Row:
    """Return the row of one route, with a cellar drawn at random."""
    cellar = generator.choice(list(CELLAR_DWELLERS))
    first_turn = {"role": "user", "content": route[0]}
    return {
        "id": "-".join(route),
        "prompt": [{"role": "system", "content": INSTRUCTION}, first_turn],
        "teacher_prompt": [*lesson([*route, cellar], generator), first_turn],
        "route": list(route),
        "cellar": cellar,
    }


def make_sets() -> dict[str, list[Row]]:
    """Return the rows of each set. They are the same on every call, and no route comes twice."""
    generator = random.Random(0)
    regular_routes = list(itertools.permutations(REGULARS, ROUTE_LENGTH))
    all_routes = itertools.permutations(REGULARS | STRANGERS, ROUTE_LENGTH)
    stranger_routes = [route for route in all_routes if len(STRANGERS.keys() & route) == 1]
    sets = {}
    for routes, sizes in ((regular_routes, REGULAR_SETS), (stranger_routes, STRANGER_SETS)):
        generator.shuffle(routes)
        for name, size in sizes.items():
            sets[name] = [make_row(routes.pop(), generator) for _ in range(size)]
    return sets


def write_sets(folder: Path) -> None:
    """Write each set to `folder` as NAME.jsonl."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in make_sets().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
