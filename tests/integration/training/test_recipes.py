import json
from functools import partial

import pytest
import yaml

from opsd.data.charts import write_chart_task
from tests.support import checkpoints
from tests.support.files import SHARED_DATA, needs_shared_data, read_rows, write_chartqa, write_picture, write_rows
from tests.support.ranks import run_ranks, train


def run_recipe(folder, recipe, overrides, ranks=1):
    overrides = overrides | {"output_dir": folder / "run", "logging.wandb": "disabled"}
    arguments = [f"--{key}={value}" for key, value in overrides.items()]
    return run_ranks(folder, ["train", "--config", recipe, *arguments], ranks).succeeded()


@pytest.mark.parametrize("recipe", ["llava_ov_chartqa.yaml", "chartqa_tables.yaml"])
def test_the_chartqa_recipes_run_with_tiny_models(tmp_path, monkeypatch, student, teacher, recipe):
    for split in ("train", "val"):
        folder = tmp_path / "data/chartqa" / split
        for name in ("png", "tables"):
            (folder / name).mkdir(parents=True)
        (folder / "tables/0.csv").write_text("Year,Sales\n2020,3\n")
        for number, kind in enumerate(("human", "augmented")):
            image = write_picture(folder / f"png/{number}.png", 80, 56, number)
            questions = [{"imgname": image, "query": f"Value {n}?", "label": str(n)} for n in range(10)]
            (folder / f"{split}_{kind}.json").write_text(json.dumps(questions))
    monkeypatch.chdir(tmp_path)
    overrides = {"student.model": student, "train.epochs": 2} | (
        {"teacher.model": teacher} if "llava" in recipe else {}
    )
    result = run_recipe(tmp_path, recipe, overrides, ranks=2)
    assert "source/val_human/eval/accuracy" in result.evaluations[0]
    assert [step["step"] for step in result.steps] == [1, 2] and result.steps[0]["loss"] > 0
    assert [line["step"] for line in result.evaluations] == [0, 2]


@pytest.mark.parametrize(
    ("recipe", "file", "build", "row"),
    [
        (
            "crop_teacher.yaml",
            "crops",
            partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL"),
            {"question": "What?", "bbox": [5, 5, 35, 30], "answer": "a"},
        ),
        ("gui_grounding.yaml", "screens", checkpoints.qwen_vl, {"instruction": "Save", "bbox": [0.1, 0.2, 0.3, 0.4]}),
        ("text_maths.yaml", "maths", checkpoints.text_model, {"solution": "Count on.", "answer": 4}),
    ],
)
def test_the_other_recipes_run_with_tiny_models(tmp_path, monkeypatch, recipe, file, build, row):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    own = [
        {"image": write_picture(tmp_path / f"data/{n}.png", 60, 40, n)} if "bbox" in row else {"problem": f"{n}+2?"}
        for n in range(5)
    ]
    write_rows(tmp_path / f"data/{file}.jsonl", [row | each for each in own])
    overrides = {"student.model": build(tmp_path / "model"), "train.steps": 2, "train.prompts_per_step": 2}
    result = run_recipe(tmp_path, recipe, overrides | {"rollout.max_new_tokens": 6})
    assert [step["kl/forward"] > 0 for step in result.steps] == [True, True] and len(result.evaluations) == 2


@pytest.mark.parametrize("recipe", ["qwen3_8b_self.yaml", "qwen3_32b_to_8b.yaml", "qwen_vl_72b_to_7b.yaml"])
def test_the_large_recipes_run_with_tiny_models(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/maths.jsonl", [{"problem": "2+2?", "solution": "Count on."}])
    write_rows(tmp_path / "data/questions.jsonl", [{"question": "What?", "image": write_picture("data/a.png", 60, 40)}])
    build = partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL") if "vl" in recipe else checkpoints.text_model
    overrides = {"student.model": build(tmp_path / "student"), "train.steps": 1, "train.prompts_per_step": 2}
    overrides |= {} if "self" in recipe else {"teacher.model": build(tmp_path / "teacher", seed=1)}
    result = run_recipe(tmp_path, recipe, overrides | {"rollout.max_new_tokens": 6}, ranks=2)
    assert result.steps[0]["kl/forward"] > 0 and "sharded over 2" in result.output and "planned peak" in result.output


def test_the_default_recipe_trains_the_real_smolvlm(tmp_path):
    write_chart_task(tmp_path / "charts/eval.jsonl", "eval", seed=0)
    held_out = write_rows(tmp_path / "charts/few.jsonl", read_rows(tmp_path / "charts/eval.jsonl")[:4])
    overrides = {"train.steps": 1, "train.prompts_per_step": 2, "data.shuffle": "false", "data.eval": held_out}
    result = run_recipe(tmp_path, "opsd.yaml", overrides)
    before = result.evaluations[0]
    assert before["eval/teacher_accuracy"] > before["eval/accuracy"]
    assert result.steps[0]["loss"] > 0 and "share its outputs" in result.output
    assert yaml.safe_load((result.folder / "final/adapter_config.json").read_text())["r"] == 16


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


def run_smolvlm_recipe(folder, model, overrides):
    tiny = {"student.model": model, "teacher.model": model, "teacher.processor": "{}", "train.steps": 1}
    return run_recipe(folder, "smolvlm_chartqa.yaml", tiny | overrides)


def test_the_smolvlm_recipe_needs_no_answers_to_train_on(tmp_path, smol):
    rows = [{"question": "Value?", "image": write_picture(tmp_path / f"{n}.png", 80, 56, n)} for n in range(3)]
    result = run_smolvlm_recipe(tmp_path, smol, {"data.train": write_rows(tmp_path / "rows.jsonl", rows)})
    assert result.steps[0]["loss"] > 0 and not result.evaluations


def test_the_smolvlm_recipe_reads_chartqa_by_default_and_can_hold_some_out(tmp_path, monkeypatch, smol):
    monkeypatch.chdir(tmp_path)
    write_chartqa(tmp_path / "data/chartqa/test", range(4))
    result = run_smolvlm_recipe(tmp_path, smol, {"data.eval_fraction": 0.25})
    assert len(result.evaluations) == 2 and "eval/teacher_accuracy" in result.evaluations[0]
