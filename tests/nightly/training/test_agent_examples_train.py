"""Each example of a tool trains for a step with its own settings, and a tiny model."""

import pytest

import opsd
from tests.support import checkpoints
from tests.support.files import REPOSITORY


@pytest.mark.parametrize("name", ["calculator", "python_tool", "zoom"])
def test_an_example_trains(tmp_path, monkeypatch, name):
    monkeypatch.chdir(REPOSITORY)
    make_model = checkpoints.qwen3_vl if name == "zoom" else checkpoints.text_model
    model = make_model(tmp_path / "model", stop_ids=checkpoints.MANY_STOP_IDS)
    settings = {"student.model": model, "student.chat_template_kwargs": {}, "train.steps": 1}
    if name == "zoom":  # the tiny model makes many tokens of a chart
        settings |= {"data.eval": None, "train.prompts_per_step": 1}
    result = opsd.train(f"examples/{name}.yaml", output_dir=tmp_path / "run", logging={"wandb": "disabled"}, **settings)
    (loss,) = [line["loss"] for line in result.metrics if "loss" in line]
    assert loss > 0
