"""`opsd chat` reads a QLoRA run over the quantized base that it was trained on, and a merged model as it is."""

import pytest

from tests.support import checkpoints
from tests.support.chat_replies import greedy_reply, printed_reply
from tests.support.files import write_rows
from tests.support.ranks import train


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_the_runs_quantization_applies_under_an_adapter_only(tmp_path, capsys, quantization):
    settings = {
        "student.model": checkpoints.text_model(tmp_path / "student", hidden=64),
        "student.lora": {"r": 2, "merge": True},
        "student.quantization": quantization,
        "teacher.model": checkpoints.text_model(tmp_path / "teacher", seed=1),
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "One?"}]),
        "rollout.max_new_tokens": 4,
        "train.steps": 1,
        "train.prompts_per_step": 1,
    }
    run = train(tmp_path, settings).succeeded().folder
    prompts = ["Two?", "Why is that?", "Count to ten."]

    def replies(holder, *flags):
        return [printed_reply(capsys, holder, prompt, settings=flags) for prompt in prompts]

    checkpoint = run / "checkpoints/step-000001"
    assert replies(checkpoint) == replies(checkpoint, f"--student.quantization={quantization}")
    assert replies(checkpoint) != replies(checkpoint, "--student.quantization=null")
    assert replies(run) == [greedy_reply(run / "final", prompt) for prompt in prompts]
