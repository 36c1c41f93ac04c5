import json
import subprocess
import sys

import pytest
import yaml

from opsd.config.loading import RECIPES, load_config
from opsd.data.charts import write_chart_task
from tests.support.files import read_rows, write_picture, write_rows
from tests.support.ranks import REPOSITORY, run_ranks


@pytest.mark.parametrize("recipe", sorted(path.name for path in RECIPES.glob("*.yaml")))
def test_every_recipe_loads_by_name_and_leaves_the_stage_to_the_launcher(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(recipe)
    assert config.output_dir == f"runs/{recipe.removesuffix('.yaml')}"
    assert "zero_stage" not in config.train.model_fields_set


@pytest.mark.parametrize("stage", [2, 3])
def test_the_accelerate_configs_load(stage):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(RECIPES / f"accelerate/zero{stage}.yaml")).deepspeed_config == {
        "zero_stage": stage
    }


def run_recipe(folder, recipe, overrides, ranks=1):
    overrides = overrides | {"output_dir": folder / "run", "logging.wandb": "disabled"}
    arguments = [f"--{key}={value}" for key, value in overrides.items()]
    return run_ranks(folder, ["train", "--config", recipe, *arguments], ranks).succeeded()


def test_the_llava_recipe_runs_with_tiny_models_on_prepared_chartqa(tmp_path, student, teacher):
    for split in ("train", "val"):
        folder = tmp_path / "release" / split
        for name in ("png", "tables"):
            (folder / name).mkdir(parents=True)
        (folder / "tables/0.csv").write_text("Year,Sales\n2020,3\n")
        for number, kind in enumerate(("human", "augmented")):
            image = write_picture(folder / f"png/{number}.png", 80, 56, number)
            questions = [{"imgname": image, "query": f"Value {n}?", "label": str(n)} for n in range(10)]
            (folder / f"{split}_{kind}.json").write_text(json.dumps(questions))
    script = [sys.executable, REPOSITORY / "scripts/prepare_chartqa.py", tmp_path / "release", tmp_path / "data"]
    subprocess.run(script, check=True, timeout=60)
    prepared = read_rows(tmp_path / "data/train.jsonl")
    assert [row.get("table") for row in prepared] == [None] * 10 + ["Year,Sales\n2020,3"] * 10

    overrides = {"student.model": student, "teacher.model": teacher, "train.epochs": 2}
    overrides |= {"data.train": tmp_path / "data/train.jsonl", "data.eval": tmp_path / "data/val.jsonl"}
    result = run_recipe(tmp_path, "llava_ov_chartqa.yaml", overrides, ranks=2)
    assert [step["step"] for step in result.steps] == [1, 2] and result.steps[0]["loss"] > 0
    assert [line["step"] for line in result.evaluations] == [0, 2]


def test_the_default_recipe_trains_the_real_smolvlm(tmp_path):
    write_chart_task(tmp_path / "charts/eval.jsonl", "eval", seed=0)
    held_out = write_rows(tmp_path / "charts/few.jsonl", read_rows(tmp_path / "charts/eval.jsonl")[:4])
    overrides = {"train.steps": 1, "train.prompts_per_step": 2, "data.shuffle": "false", "data.eval": held_out}
    result = run_recipe(tmp_path, "opsd.yaml", overrides | {"train.cpu_threads": 2})
    before = result.evaluations[0]
    assert before["eval/teacher_accuracy"] > before["eval/accuracy"]
    assert result.steps[0]["loss"] > 0 and "share its outputs" in result.output
    assert yaml.safe_load((result.folder / "final/adapter_config.json").read_text())["r"] == 16
