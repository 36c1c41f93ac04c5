"""The plans in the manual and in the recipes are what `opsd plan` prints. With `-rP`, this prints them."""

import json
import os
import re
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest

from opsd.cli import main
from opsd.config import load_config
from opsd.planning import Workload
from tests.support.checkpoints import SPECIAL_TOKENS, TEXT_TEMPLATE, byte_tokenizer
from tests.support.files import REPOSITORY, write_picture, write_rows
from tests.support.published import without_weights
from tests.support.ranks import run_ranks
from tests.support.recipe_data import PUBLISHED, models_of, write_data

# By recipe: for each size of GPU in GB, the page that shows its plan.
PAGES = {
    "llava_ov_chartqa": {80: "planning"},
    "qwen3_8b_self": {80: "planning"},
    "qwen3_32b_to_8b": {80: "planning", 48: "planning"},
    "qwen_vl_72b_to_7b": {80: "planning"},
}


def write_plans(folder, arguments, clusters):
    """Run `opsd plan` for each cluster, into files. The models are traced once, since no cluster changes a trace."""
    workloads = []
    new_workload = Workload.of

    def first_workload(*inputs):
        if not workloads:
            workloads.append(new_workload(*inputs))
        return workloads[0]

    Workload.of = first_workload
    os.chdir(folder)
    for gpus, memory in clusters:
        with (folder / f"plan-{gpus}-{memory}.txt").open("w") as file, redirect_stdout(file):
            main(["plan", *arguments, "--gpus", str(gpus), "--gpu-memory", str(memory)])


def plans(folder, arguments, clusters):
    """Return what `opsd plan` prints for each cluster, and its messages. A cluster is a count of GPUs and their GB."""
    result = run_ranks(folder, None, prepare=partial(write_plans, folder, arguments, clusters), timeout=540).succeeded()
    return [(folder / f"plan-{gpus}-{memory}.txt").read_text() for gpus, memory in clusters], result.output


@pytest.mark.parametrize("recipe", PAGES)
def test_the_manual_has_the_plan(tmp_path, recipe):
    config = load_config(f"{recipe}.yaml")
    arguments = ["--config", f"{recipe}.yaml"]
    for role, model in (("student", config.student.model), ("teacher", config.teacher.model)):
        arguments += [] if model == "self" else [f"--{role}.model", without_weights(model.split("/")[1], tmp_path)]
    chart = {"question": " so" * 20, "image": write_picture(tmp_path / "chart.png", 800, 557), "answer": "4"}
    problem = {"problem": " so" * 200, "solution": " so" * 1000}
    rows = write_rows(tmp_path / "rows.jsonl", [problem if "qwen3" in recipe else chart] * 256)
    arguments += ["--data.train", rows, *(["--data.eval", rows] if config.data.eval else [])]
    printed, _ = plans(tmp_path, arguments, [(8, memory) for memory in PAGES[recipe]])
    print(*printed, sep="\n")
    for plan, page in zip(printed, PAGES[recipe].values(), strict=True):
        assert plan.startswith("GB at the peak")
        assert plan in (REPOSITORY / f"docs/{page}.md").read_text()


# Tokens of filler in a question, and an image's size: near the recipe's longest prompt, where it has a limit.
LONGEST = {
    "opsd_maths": (400, None),
    "vision_opd": (100, (3456, 2304)),
    "sdpo": (2000, None),
    "sdpo_feedback": (2000, None),
    "rlsd": (1000, (2000, 2000)),
    "vigos": (200, (2000, 2000)),
    "large_teacher": (950, None),
    "teacher_per_row": (450, (800, 640)),
    "dyme_chartqa": (20, (800, 557)),
    "kdflow_cross_tokenizer": (660, None),
}


def use_byte_tokenizer(folder):
    """Replace the tokenizer of an assembled model whose head is too narrow for its sibling's."""
    for file in folder.iterdir():
        if file.name != "config.json":
            file.unlink()
    byte_tokenizer(SPECIAL_TOKENS[:3], chat_template=TEXT_TEMPLATE).save_pretrained(folder)


def lay_out(folder, recipe):
    words, size = LONGEST[recipe]
    write_data(folder, recipe, " so" * words, size, count=load_config(f"{recipe}.yaml").train.prompts_per_step)
    for name in models_of(load_config(f"{recipe}.yaml")):
        owner, model = name.split("/")
        files = without_weights(model, folder / owner)
        if "Llama" in model:
            use_byte_tokenizer(Path(files))


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_published_recipe_states_the_fewest_gpus_that_it_fits(tmp_path, recipe):
    stated = " ".join((REPOSITORY / f"configs/{recipe}.yaml").read_text().replace("\n#", " ").split())
    gpus = int(re.search(r"Hardware: (\d+) GPU", stated)[1])
    lay_out(tmp_path, recipe)
    clusters = [(count, 85) for count in (gpus, gpus // 2) if count]  # a card of 80 GiB
    printed, messages = plans(tmp_path, ["--config", f"{recipe}.yaml", "--json"], clusters)
    assert "warning: Skipping" not in messages and "has no effect" not in messages, messages
    plan, *plans_for_fewer = map(json.loads, printed)
    print(line := f"as `opsd plan` calculates for prompts of {plan['longest_prompt']:,} tokens")
    assert plan["fits"] and line in stated
    assert not any(smaller["fits"] for smaller in plans_for_fewer)
