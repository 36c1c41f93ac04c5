"""The examples that open the how-to pages on data, episodes, grading and evaluation, run as they are written."""

import json
import os
import re
from functools import partial

import pytest
import yaml

from tests.support import checkpoints
from tests.support.files import REPOSITORY, read_rows
from tests.support.forced_turns import forcing_opsd
from tests.support.how_to import example_of, run_command, run_example
from tests.support.ranks import run_ranks

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOOL_USER = "Qwen/Qwen3-0.6B"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Map each published model to a tiny one."""
    return {
        STUDENT: checkpoints.text_model(tmp_path_factory.mktemp("student")),
        TEACHER: checkpoints.text_model(tmp_path_factory.mktemp("teacher"), seed=1),
    }


def blocks_under(page, heading, language):
    text = (REPOSITORY / f"docs/{page}.md").read_text()
    section = text.split(f"\n## {heading}")[1].split("\n## ")[0]
    return re.findall(f"```{language}\n(.*?)```", section, re.DOTALL)


def steps_of(run):
    return [line for line in read_rows(run / "metrics.jsonl") if "loss" in line]


def evaluations_of(run):
    return [line for line in read_rows(run / "metrics.jsonl") if "loss" not in line]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)


def test_data(tmp_path, models):
    checked, _, reply = run_example("data", tmp_path, models)

    assert checked.count("?\nAnswer in one sentence.") == 2 and checked.endswith("No bad rows.\n")
    run = tmp_path / "runs/prompts"
    assert len(steps_of(run)) == 4
    assert [line["step"] for line in evaluations_of(run) if "eval/divergence" in line] == [0, 4]
    assert len(read_rows(run / "verdicts/step-000004.jsonl")) == 2
    assert (run / "final/adapter_config.json").exists() and (run / "report.html").exists()
    assert reply.strip()


def test_privileged_context(tmp_path, models):
    checked, _ = run_example("privileged_context", tmp_path, {STUDENT: models[STUDENT]})

    student_prompt, teacher_prompt = checked.split("The student's prompt")[1].split("The teacher's prompt")
    assert "Air scatters" in teacher_prompt and "Air scatters" not in student_prompt
    assert steps_of(tmp_path / "runs/hints")[0]["loss"] > 1e-3

    run_command("opsd train --config hints.yaml --teacher.prompt_template null --output_dir runs/bare", tmp_path)
    assert steps_of(tmp_path / "runs/bare")[0]["loss"] == pytest.approx(0, abs=1e-6)


def test_episodes(tmp_path, models):
    checked, _ = run_example("episodes", tmp_path, {TOOL_USER: models[STUDENT]})

    assert checked.count("Look up how many of an item the shop has.") == 2
    run = tmp_path / "runs/stock"
    assert steps_of(run)[0].keys() >= {"episode/tool_use_rate", "episode/failed_calls", "episode/end/length"}
    assert all(line["episode"]["turns"] for line in read_rows(run / "rollouts.jsonl"))


def look_up_after_a_mistake(prompt, _):
    item = re.search(r"How many (\w+)", prompt)[1]
    calls = [json.dumps({"name": "count_stock", "arguments": {"item": name}}) for name in ("gold", item)]
    return [*(f"<tool_call>{call}</tool_call>" for call in calls), "We have 412."]


def train_with_scripted_turns(folder):
    from opsd.cli import main

    os.chdir(folder)
    with forcing_opsd(look_up_after_a_mistake):
        # A token of the tiny model is one byte, so the same turns need a larger limit.
        main(["train", "--config", "stock.yaml", "--train.steps", "1", "--rollout.max_new_tokens", "512"])


def test_the_tool_of_the_page_on_episodes_answers_and_reports_mistakes(tmp_path, models):
    """A random model never calls a tool, so its turns are scripted."""
    files = example_of("episodes", {TOOL_USER: models[STUDENT]}).files
    write_files(tmp_path, files)

    run_ranks(tmp_path, None, prepare=partial(train_with_scripted_turns, tmp_path)).succeeded()

    answers = [row["answer"] for row in read_rows(tmp_path / "stock.jsonl")]
    run = tmp_path / "runs/stock"
    for line in read_rows(run / "rollouts.jsonl"):
        mistake, lookup, _ = line["episode"]["turns"]
        assert "Unknown item. Choose from: bolts" in mistake["observation"][0]
        assert lookup["observation"] == [str(answers[int(line["id"]) - 1])]
    assert steps_of(run)[0]["episode/tool_use_rate"] == steps_of(run)[0]["episode/failed_calls"] == 1


def test_the_environment_of_the_page_on_episodes_plays(tmp_path, models):
    settings = yaml.safe_load(example_of("episodes", {TOOL_USER: models[STUDENT]}).files["stock.yaml"])
    settings |= yaml.safe_load(*blocks_under("episodes", "Write an environment", "yaml"))
    games = [json.dumps({"prompt": "Guess my number from 1 to 100.", "secret": secret}) for secret in range(1, 6)]
    (game,) = blocks_under("episodes", "Write an environment", "python")
    write_files(tmp_path, {"guessing.py": game, "games.jsonl": "\n".join(games), "game.yaml": yaml.safe_dump(settings)})

    run_command("opsd train --config game.yaml --train.steps 1 --rollout.max_turn_tokens 4", tmp_path)

    run = tmp_path / "runs/guessing"
    assert read_rows(run / "rollouts.jsonl")[0]["episode"]["turns"][0]["observation"] == ["Answer with a number."]
    assert steps_of(run)[0]["reward/environment"] == evaluations_of(run)[0]["eval/accuracy"] == 0


def test_grading(tmp_path):
    (output,) = run_example("grading", tmp_path)

    assert [output] == blocks_under("grading", "Example", "text")


def test_programs(tmp_path):
    (output,) = run_example("programs", tmp_path)

    assert [output] == blocks_under("programs", "Example", "text")


def test_evaluation(tmp_path, models):
    probed, _, scored = run_example("evaluation", tmp_path, models)

    run = tmp_path / "runs/sums"
    assert "Starting KL" in probed and (run / "probe.json").exists()
    before, after = evaluations_of(run)
    assert after.keys() >= {"eval/accuracy", "eval/divergence"}
    assert before["eval/drift"] == 0 < after["eval/drift"]
    assert "pass@4" in scored
    assert [len(line["samples_correct"]) for line in read_rows(run / "predictions.jsonl")] == [4, 4, 4]


def test_compare(tmp_path, models):
    *_, table = run_example("compare", tmp_path, models)

    assert "loss.beta" in table and "Paired difference" in table and "not comparable" in table
    assert (tmp_path / "runs/forward/comparison.html").exists()

    (commands,) = blocks_under("compare", "Score runs again", "bash")
    *_, table = [run_command(command, tmp_path) for command in commands.splitlines()]
    assert "Paired difference in divergence" in table and "not comparable" not in table


def test_sharing(tmp_path, models):
    *_, chatted, _, loaded = run_example("sharing", tmp_path, models)

    exported = {path.name for path in (tmp_path / "my-model").iterdir()}
    assert exported >= {"model.safetensors", "tokenizer.json", "README.md"} and "adapter_config.json" not in exported
    reply = chatted.split("\nThe reply was cut off")[0].strip()
    assert reply and loaded.strip().endswith(reply)


def test_python(tmp_path, models):
    (output,) = run_example("python", tmp_path, models)

    run = tmp_path / "runs/python"
    losses = [float(loss) for loss in re.findall(r"The loss is (\S+)", output)]
    assert losses == [step["loss"] for step in steps_of(run)] and min(losses) > 0
    assert f"The accuracy is {evaluations_of(run)[-1]['eval/accuracy']}" in output
    # These commands need none of the objects that the run was given.
    run_command("opsd export runs/python model", tmp_path)
    run_command("opsd report runs/python", tmp_path)
