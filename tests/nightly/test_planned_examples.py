"""The plans in the manual and in the recipes are what `opsd plan` prints. With `-rP`, this prints them."""

import json
import os
import re
from functools import partial

import pytest

from opsd.config import load_config
from tests.support.files import REPOSITORY, write_picture, write_rows
from tests.support.published import without_weights
from tests.support.ranks import run_ranks
from tests.support.recipe_data import PUBLISHED, models_of, write_data

RECIPES = ("llava_ov_chartqa", "qwen3_8b_self", "qwen3_32b_to_8b", "qwen_vl_72b_to_7b")


@pytest.mark.parametrize(
    ("recipe", "memory", "page"), [*((each, "80", "scale") for each in RECIPES), ("qwen3_32b_to_8b", "48", "planning")]
)
def test_the_manual_has_the_plan(tmp_path, recipe, memory, page):
    config, arguments = load_config(f"{recipe}.yaml"), ["--gpus", "8", "--gpu-memory", memory]
    for role, model in (("student", config.student.model), ("teacher", config.teacher.model)):
        arguments += [] if model == "self" else [f"--{role}.model", without_weights(model.split("/")[1], tmp_path)]
    chart = {"question": " so" * 20, "image": write_picture(tmp_path / "chart.png", 800, 557), "answer": "4"}
    problem = {"problem": " so" * 200, "solution": " so" * 1000}
    rows = write_rows(tmp_path / "rows.jsonl", [problem if "qwen3" in recipe else chart] * 256)
    arguments += ["--data.train", rows, *(["--data.eval", rows] if config.data.eval else [])]
    output = run_ranks(tmp_path, ["plan", "--config", f"{recipe}.yaml", *arguments]).succeeded().output
    print(plan := output[output.index("GB at the peak") :])
    assert plan in (REPOSITORY / f"docs/{page}.md").read_text()


# Tokens of filler in a question, and an image's size: near the recipe's longest prompt, where it has a limit.
LONGEST = {
    "opsd_maths": (400, None),
    "vision_opd": (100, (3456, 2304)),
    "sdpo": (2000, None),
    "sdpo_feedback": (2000, None),
    "rlsd": (1000, (2000, 2000)),
    "large_teacher": (950, None),
    "teacher_per_row": (450, (800, 640)),
}


def planned(folder, recipe, gpus):
    arguments = ["plan", "--config", f"{recipe}.yaml", "--gpus", str(gpus), "--gpu-memory", "80", "--json"]
    output = run_ranks(folder, arguments, prepare=partial(os.chdir, folder)).succeeded().output
    assert "warning: Skipping" not in output and "has no effect" not in output, output
    return json.loads(output[output.index("{\n") :])


def lay_out(folder, recipe):
    words, size = LONGEST[recipe]
    write_data(folder, recipe, " so" * words, size, count=load_config(f"{recipe}.yaml").train.prompts_per_step)
    for name in models_of(load_config(f"{recipe}.yaml")):
        without_weights(name.removeprefix("Qwen/"), folder / "Qwen")


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_published_recipe_states_the_fewest_gpus_that_it_fits(tmp_path, recipe):
    stated = " ".join((REPOSITORY / f"configs/{recipe}.yaml").read_text().replace("\n#", " ").split())
    gpus = int(re.search(r"Hardware: (\d+) GPU", stated)[1])
    lay_out(tmp_path, recipe)
    plan = planned(tmp_path, recipe, gpus)
    print(line := f"`opsd plan` calculates {plan['peak_gb']:.1f} GB, with prompts of {plan['longest_prompt']:,} tokens")
    assert plan["fits"] and line in stated
    assert gpus == 1 or not planned(tmp_path, recipe, gpus // 2)["fits"]
