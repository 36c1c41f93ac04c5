"""The built-in recipes that the integration tier leaves out, and two more runs of real models."""

from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.checks.training.recipe_runs import (
    assert_chartqa_recipe_trains,
    assert_large_recipe_trains,
    assert_small_recipe_trains,
    run_recipe,
)
from tests.support.files import SHARED_DATA, needs_shared_data, write_rows
from tests.support.ranks import train

qwen2_5_vl = partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL")


def test_llavas_chartqa_recipe_runs_with_tiny_models(tmp_path, student, teacher):
    models = {"student.model": student, "teacher.model": teacher}
    assert_chartqa_recipe_trains(tmp_path, "llava_ov_chartqa.yaml", models)


def test_the_crop_recipe_runs_with_a_tiny_model(tmp_path):
    model = qwen2_5_vl(tmp_path / "model")
    columns = {"question": "What?", "bbox": [5, 5, 35, 30], "answer": "a"}
    assert_small_recipe_trains(tmp_path, "crop_teacher.yaml", model, "crops.jsonl", columns)


def test_the_maths_recipe_runs_with_a_tiny_model(tmp_path):
    model = checkpoints.text_model(tmp_path / "model")
    columns = {"solution": "Count on.", "answer": 4}
    assert_small_recipe_trains(tmp_path, "text_maths.yaml", model, "maths.jsonl", columns)


@pytest.mark.parametrize(
    ("recipe", "build_model"), [("qwen3_8b_self.yaml", checkpoints.text_model), ("qwen_vl_72b_to_7b.yaml", qwen2_5_vl)]
)
def test_a_large_recipe_runs_with_tiny_models(tmp_path, recipe, build_model):
    assert_large_recipe_trains(tmp_path, recipe, build_model)


def test_smollm2_trains_as_a_real_text_model(tmp_path):
    row = {"prompt": "What is my cat called?", "teacher_prompt": "My cat is called Ida. What is my cat called?"}
    settings = {"student.model": "HuggingFaceTB/SmolLM2-135M-Instruct", "student.lora": {"r": 4}, "train.steps": 5}
    settings |= {"data.train": write_rows(tmp_path / "rows.jsonl", [row]), "train.prompts_per_step": 1}
    settings |= {"rollout.max_new_tokens": 8, "rollout.temperature": 0, "train.learning_rate": 1e-3, "loss.beta": 0}
    result = train(tmp_path, settings).succeeded()
    assert "Ida" not in result.rollouts[0]["text"] and "Ida" in result.rollouts[-1]["text"]


@needs_shared_data
def test_smolvlm_trains_on_real_chartqa_rows_with_tables_for_the_teacher(tmp_path):
    overrides = {"data.train": SHARED_DATA / "public/chartqa/test/test_human.json", "data.eval": "null"}
    overrides |= {"teacher.prompt_template": "{{ table }}\n{{ prompt }}", "data.skip_bad_rows": "true"}
    overrides |= {"train.steps": 2, "train.prompts_per_step": 1}
    result = run_recipe(tmp_path, "opsd.yaml", overrides)
    assert all(step["loss"] > 0 for step in result.steps) and len(result.steps) == 2
    skipped = (result.folder / "skipped_rows.txt").read_text().splitlines()
    assert skipped and all("'table' is undefined" in line for line in skipped)


def test_the_recipe_with_chartqas_tables_runs_with_a_tiny_model(tmp_path, student):
    assert_chartqa_recipe_trains(tmp_path, "chartqa_tables.yaml", {"student.model": student})
