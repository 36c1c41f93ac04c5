"""Trains the built-in recipes with tiny models, on small files that lie where each recipe looks for its data."""

import json
import os
from functools import partial

from tests.support.checks.commands.plan_command import AUTO
from tests.support.files import write_picture, write_rows
from tests.support.ranks import run_ranks


def run_recipe(folder, recipe, overrides, ranks=1, prepare=None):
    """Train a recipe, with `folder` as its working directory."""
    overrides = overrides | {"output_dir": folder / "run", "logging.wandb": "disabled"}
    flags = [f"--{key}={value}" for key, value in overrides.items()]
    enter = partial(_enter, folder, prepare)
    return run_ranks(folder, ["train", "--config", recipe, *flags], ranks, prepare=enter).succeeded()


def _enter(folder, prepare):
    os.chdir(folder)
    if prepare:
        prepare()


def assert_chartqa_recipe_trains(folder, recipe, models):
    """Check two epochs on two ranks, over files in the layout of ChartQA's release. `models` are overrides."""
    for split in ("train", "val"):
        split_folder = folder / "data/chartqa" / split
        for name in ("png", "tables"):
            (split_folder / name).mkdir(parents=True)
        (split_folder / "tables/0.csv").write_text("Year,Sales\n2020,3\n")
        for number, kind in enumerate(("human", "augmented")):
            image = write_picture(split_folder / f"png/{number}.png", 80, 56, number)
            questions = [{"imgname": image, "query": f"Value {n}?", "label": str(n)} for n in range(10)]
            (split_folder / f"{split}_{kind}.json").write_text(json.dumps(questions))
    result = run_recipe(folder, recipe, models | {"train.epochs": 2}, ranks=2)
    assert "source/val_human/eval/accuracy" in result.evaluations[0]
    assert [step["step"] for step in result.steps] == [1, 2]
    assert result.steps[0]["loss"] > 0
    assert [line["step"] for line in result.evaluations] == [0, 2]


def assert_small_recipe_trains(folder, recipe, model, file_name, columns):
    """Check two steps on five rows that share `columns`. Each has its own picture if there is a box, or problem."""
    (folder / "data").mkdir()
    rows = []
    for number in range(5):
        if "bbox" in columns:
            rows.append(columns | {"image": write_picture(folder / f"data/{number}.png", 60, 40, number)})
        else:
            rows.append(columns | {"problem": f"{number}+2?"})
    write_rows(folder / "data" / file_name, rows)
    overrides = {"student.model": model, "train.steps": 2, "train.prompts_per_step": 2, "rollout.max_new_tokens": 6}
    result = run_recipe(folder, recipe, overrides)
    assert [step["kl/forward"] > 0 for step in result.steps] == [True, True]
    assert len(result.evaluations) == 2


def assert_large_recipe_trains(folder, recipe, build_model):
    """Check one step on two ranks, with a sharded teacher and settings that the planner chooses."""
    (folder / "data").mkdir()
    image = write_picture(folder / "data/a.png", 60, 40)
    write_rows(folder / "data/maths.jsonl", [{"problem": "2+2?", "solution": "Count on."}])
    write_rows(folder / "data/questions.jsonl", [{"question": "What?", "image": image}])
    overrides = {
        "student.model": build_model(folder / "student"),
        "train.steps": 1,
        "train.prompts_per_step": 2,
        "rollout.max_new_tokens": 6,
    }
    if "self" not in recipe:
        overrides["teacher.model"] = build_model(folder / "teacher", seed=1)
    result = run_recipe(folder, recipe, overrides | AUTO, ranks=2)  # which a GPU takes by default
    assert result.steps[0]["kl/forward"] > 0
    assert "sharded over 2" in result.output
    assert "planned peak" in result.output
