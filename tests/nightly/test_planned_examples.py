"""The plans in the manual are what `opsd plan` prints. With `-rP`, this prints them."""

import pytest

from opsd.config import load_config
from tests.support.files import REPOSITORY, write_picture, write_rows
from tests.support.published import without_weights
from tests.support.ranks import run_ranks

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
