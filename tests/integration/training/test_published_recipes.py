"""Each published recipe trains as it stands. Tiny models and data lie under its own names, and only sizes are set."""

import json
import os
import shutil
from functools import partial

import pytest

from opsd.config import load_config
from tests.support import checkpoints
from tests.support.files import read_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.recipe_data import models_of, write_data

SIZES = {"train.steps": 2, "train.prompts_per_step": 2, "rollout.max_new_tokens": 8, "logging.rollouts_every": 1}


def command(folder, name, recipe, settings, ranks=1):
    flags = [f"--{key}={value}" for key, value in ({"output_dir": folder / "run"} | settings).items()]
    arguments = [name, "--config", f"{recipe}.yaml", "--logging.wandb=disabled", *flags]
    return run_ranks(folder, arguments, ranks, prepare=partial(os.chdir, folder)).succeeded()


def lay_out(folder, recipe):
    write_data(folder, recipe)
    for seed, name in enumerate(models_of(load_config(f"{recipe}.yaml"))):
        kind = "qwen3_5" if "3.5" in name else "qwen3_vl" if "VL" in name else "qwen3"
        (checkpoints.text_model if kind == "qwen3" else checkpoints.qwen3_vl)(folder / name, seed=seed, model_type=kind)


def teach(folder, recipe, replies, sizes=()):
    """A random model is never right, which would leave these methods idle. This one gives any of `replies`."""
    config = load_config(f"{recipe}.yaml")
    path = folder / config.data.train[0].path
    rows = json.loads(text) if (text := path.read_text()).startswith("[") else read_rows(path)
    taught = write_rows(path.with_name("taught.jsonl"), [_with_reply(row, each) for row in rows for each in replies])
    settings = {"output_dir": folder / "taught", "data.train": taught, "data.eval": "null", "loss.routing": "sft"}
    settings |= {"train.steps": 90, "train.prompts_per_step": 4, "train.mini_batches": 1, "train.learning_rate": 0.015}
    settings |= {"train.warmup_steps": 0, "train.lr_schedule": "linear", "rollout.max_new_tokens": 8}
    command(folder, "train", recipe, settings | dict(sizes))
    shutil.rmtree(folder / config.student.model)
    (folder / "taught/final").rename(folder / config.student.model)


def _with_reply(row, reply):
    """Its options stay in the prompt, and no longer make the answer a letter."""
    listed = {"problem": "\n".join([row["problem"], *row["options"]]), "options": []} if "options" in row else {}
    return row | listed | {"answer": reply}


def trained(folder, recipe, sizes=(), ranks=1):
    result = command(folder, "train", recipe, SIZES | dict(sizes), ranks)
    assert [step["step"] for step in result.steps] == [1, 2] and (result.folder / "final").is_dir()
    assert all(step["grad_norm"] > 0 and not step.get("data/skipped_rows") for step in result.steps), result.steps
    assert "is not used" not in result.output and "are not used" not in result.output, result.output
    return result


def shown(result, step=1):
    """The text of each example's student and teacher."""
    examples = json.loads((result.folder / f"samples/step-{step:06d}.json").read_text())["examples"]
    return [(json.dumps(each["student"]), json.dumps(each["teacher"])) for each in examples]


def test_opsd_on_maths(tmp_path):
    lay_out(tmp_path, "opsd_maths")
    result = trained(tmp_path, "opsd_maths", {"eval.max_new_tokens": 8, "eval.samples": 2})
    for student, teacher in shown(result):
        assert "Count on" in teacher and "Count on" not in student and "Thought" not in student + teacher
        assert student.count("one step at a time") == teacher.count("one step at a time") == 1
    assert {f"source/{name}/eval/mean@2" for name in ("aime24", "aime25", "hmmt25")} < result.evaluations[1].keys()


def test_vision_opd(tmp_path):
    lay_out(tmp_path, "vision_opd")
    result = trained(tmp_path, "vision_opd", ranks=2)
    assert len(result.rollouts) == 2 * 2 * 8 and result.steps[0]["kl/forward"] > 1e-4  # the crop is all that differs


def test_sdpo(tmp_path):
    lay_out(tmp_path, "sdpo")
    teach(tmp_path, "sdpo", ["<answer>A</answer>", "<answer>B</answer>"])
    result = trained(tmp_path, "sdpo", {"rollout.max_new_tokens": 20, "eval.samples": 2}, ranks=2)
    assert 0 < result.steps[0]["reward/accuracy"] < 1 and result.steps[0]["context/teacher"] > 0
    assert all(line["correct"] == ("<answer>A</answer>" in line["text"]) for line in result.rollouts)


def test_sdpo_with_feedback(tmp_path):
    lay_out(tmp_path, "sdpo_feedback")
    teach(tmp_path, "sdpo_feedback", [f"```\nprint({number})\n```" for number in range(10)])
    result = trained(tmp_path, "sdpo_feedback", {"rollout.max_new_tokens": 20, "train.mini_batches": 2}, ranks=2)
    assert any("and should have given\n4" in line.get("feedback", "") for line in result.rollouts)
    assert result.steps[0]["context/teacher"] >= 7 / 8 and result.steps[0]["ratio/mean"] != 1
    assert all("def add(a, b)" in student for student, _ in shown(result))


def test_rlsd(tmp_path):
    lay_out(tmp_path, "rlsd")
    small = {"student.processor": "{min_pixels: 784, max_pixels: 3136}"}
    teach(tmp_path, "rlsd", [f"<thought></thought><answer>{each}</answer>" for each in "4A"], small)
    result = trained(tmp_path, "rlsd", small | {"rollout.max_new_tokens": 40})
    first, second = ({name for name in step if name.startswith("reward/")} for step in result.steps)
    assert {"reward/math", "reward/format", "reward/choice"} < first - {"reward/exact"} and "reward/exact" in second
    maths = [line for line in result.rollouts if line["id"] == 1]
    assert {round(line["reward"], 3) for line in maths} >= {0.1, 1.0}
    (student, teacher), (choosing, _) = shown(result)
    assert "final answer is: 4" in teacher and "final answer" not in student
    assert "the result" in student and "option's letter" in choosing and choosing.count("B. 5") == 1


def test_a_large_teacher(tmp_path):
    lay_out(tmp_path, "large_teacher")
    result = trained(tmp_path, "large_teacher", {"train.prompts_per_step": 4}, ranks=2)
    assert all("####" in student for student, _ in shown(result)) and "sharded over 2" in result.output
    assert all("boxed" in student and "####" not in student for student, _ in shown(result, 2))
    assert {"source/gsm8k/eval/accuracy", "source/MATH-lighteval/eval/accuracy"} < result.evaluations[0].keys()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_teacher_for_each_row(tmp_path, ranks):
    lay_out(tmp_path, "teacher_per_row")
    result = trained(tmp_path, "teacher_per_row", {"train.prompts_per_step": 8}, ranks)
    assert all(result.steps[0][f"source/{name}/kl/reverse"] > 0 for name in ("gsm8k", "geometry3k"))
    assert "teachers.openai/gsm8k" in result.output and "teachers.hiyouga/geometry3k" in result.output
