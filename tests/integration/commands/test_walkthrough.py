"""The commands of docs/walkthrough.md as they are written, with tiny models in place of its own."""

import json
import re

import yaml

from tests.support import checkpoints
from tests.support.files import REPOSITORY, read_rows
from tests.support.how_to import run_command

PAGE = (REPOSITORY / "docs/walkthrough.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


def evaluations(run):
    return {line["step"]: line for line in read_rows(run / "metrics.jsonl") if "eval/divergence" in line}


def test_the_walkthrough_runs_from_its_first_command_to_its_last(tmp_path):
    settings = yaml.safe_load(blocks("yaml")[0])
    settings["student"]["model"] = checkpoints.text_model(tmp_path / "student")
    settings["teacher"]["model"] = checkpoints.text_model(tmp_path / "teacher", seed=1)
    settings["rollout"]["max_new_tokens"] = 4
    settings["logging"] = {"wandb": "disabled"}
    (tmp_path / "why.yaml").write_text(yaml.safe_dump(settings))

    outputs = {}
    for command in "".join(blocks("bash")).replace("\\\n", " ").splitlines():
        outputs[command.split()[1]] = run_command(command, tmp_path)
    assert outputs.keys() >= {"probe", "train", "compare", "chat"}

    sft, distilled, slower = (evaluations(tmp_path / "runs" / name) for name in ("sft", "distil", "slower"))
    # Distillation begins where SFT ended, and measures its drift from there.
    assert distilled[0]["eval/divergence"] == sft[10]["eval/divergence"] != sft[0]["eval/divergence"]
    assert distilled[0]["eval/drift"] == 0 < distilled[10]["eval/drift"]
    assert distilled[20]["eval/divergence"] < distilled[0]["eval/divergence"]
    assert slower[10] == distilled[10] and slower[20]["eval/drift"] < distilled[20]["eval/drift"]
    assert json.loads((tmp_path / "runs/slower/fork.json").read_text())["step"] == 10
    adapter = json.loads((tmp_path / "runs/slower/final/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == settings["student"]["model"]
    assert "train.learning_rate" in outputs["compare"] and "Drift" in outputs["compare"]
