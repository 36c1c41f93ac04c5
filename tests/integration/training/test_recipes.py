"""One built-in recipe of each kind trains, and the default one does with its real model."""

import yaml

from opsd.data import charts
from tests.support import checkpoints
from tests.support.checks.training.recipe_runs import (
    assert_large_recipe_trains,
    assert_small_recipe_trains,
    run_recipe,
)
from tests.support.files import write_chartqa, write_picture, write_rows


def test_the_grounding_recipe_runs_with_a_tiny_model(tmp_path):
    model = checkpoints.qwen_vl(tmp_path / "model")
    columns = {"instruction": "Save", "bbox": [0.1, 0.2, 0.3, 0.4]}
    assert_small_recipe_trains(tmp_path, "gui_grounding.yaml", model, "screens.jsonl", columns)


def test_a_large_recipe_runs_with_tiny_models(tmp_path):
    assert_large_recipe_trains(tmp_path, "qwen3_32b_to_8b.yaml", checkpoints.text_model)


def draw_one_chart_a_split():
    choose_charts = charts.choose_charts
    charts.choose_charts = lambda seed: {split: bars[:1] for split, bars in choose_charts(seed).items()}


def test_the_default_recipe_trains_the_real_smolvlm(tmp_path):
    overrides = {"train.steps": 1, "train.prompts_per_step": 1}
    result = run_recipe(tmp_path, "opsd.yaml", overrides, prepare=draw_one_chart_a_split)
    before = result.evaluations[0]
    assert before["eval/teacher_accuracy"] > before["eval/accuracy"]
    assert result.steps[0]["loss"] > 0
    assert "share its outputs" in result.output
    assert yaml.safe_load((result.folder / "final/adapter_config.json").read_text())["r"] == 16


def run_smolvlm_recipe(folder, overrides):
    model = checkpoints.smolvlm(folder / "model", stop_ids=checkpoints.MANY_STOP_IDS)
    tiny = {"student.model": model, "teacher.model": model, "teacher.processor": "{}", "train.steps": 1}
    return run_recipe(folder, "smolvlm_chartqa.yaml", tiny | overrides)


def test_the_smolvlm_recipe_needs_no_answers_to_train_on(tmp_path):
    rows = [{"question": "Value?", "image": write_picture(tmp_path / f"{n}.png", 80, 56, n)} for n in range(3)]
    result = run_smolvlm_recipe(tmp_path, {"data.train": write_rows(tmp_path / "rows.jsonl", rows)})
    assert result.steps[0]["loss"] > 0 and not result.evaluations


def test_the_smolvlm_recipe_reads_chartqa_by_default_and_can_hold_some_out(tmp_path):
    write_chartqa(tmp_path / "data/chartqa/test", range(4))
    result = run_smolvlm_recipe(tmp_path, {"data.eval_fraction": 0.25})
    assert len(result.evaluations) == 2 and "eval/teacher_accuracy" in result.evaluations[0]
