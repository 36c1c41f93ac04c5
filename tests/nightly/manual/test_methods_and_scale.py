"""The manual's examples on methods and scale that need a launcher, vLLM's server, TRL or models of full size."""

import re
import shlex
import sys

import pytest

from tests.support import checkpoints, vllm_server
from tests.support.files import REPOSITORY, read_rows
from tests.support.how_to import example_of, run_command, run_example
from tests.support.published import without_weights
from tests.support.ranks import free_port

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def steps_of(run_folder):
    return [line for line in read_rows(run_folder / "metrics.jsonl") if "loss" in line]


def test_scale(tmp_path, student, teacher):
    launcher = f"{sys.executable} -m torch.distributed.run --master_addr 127.0.0.1 --master_port {free_port()}"
    replacements = {STUDENT: student, TEACHER: teacher, "torchrun": f"CUDA_VISIBLE_DEVICES= {launcher}"}
    _, trained = run_example("scale", tmp_path, replacements)

    assert "2 rank" in trained and "sharded" in trained
    assert [step["step"] for step in steps_of(tmp_path / "runs/two_ranks")] == [1, 2, 3]


def test_vllm(tmp_path):
    student = vllm_server.text_model(tmp_path / "student")
    teacher = vllm_server.text_model(tmp_path / "teacher", seed=1)
    example = example_of("vllm", {STUDENT: student, TEACHER: teacher})
    serve, *commands = example.commands
    _, script, model, *options = shlex.split(serve)
    assert script == "$OPSD/scripts/serve_vllm.sh"

    # The page leaves the server in a terminal of its own. Here it also needs the options for a CPU.
    with vllm_server.vllm_server(model, tmp_path / "server.log", [*vllm_server.ARGUMENTS, *options]) as url:
        (tmp_path / "run.yaml").write_text(example.files["run.yaml"].replace("http://127.0.0.1:8000", url))
        for command in commands:
            run_command(command, tmp_path)

    gaps = [step["vllm/logprob_gap"] for step in steps_of(tmp_path / "runs/vllm")]
    assert len(gaps) == 3 and max(gaps) < 1e-3


def test_planning(tmp_path):
    models = {f"Qwen/{name}": without_weights(name, tmp_path) for name in ("Qwen3-8B", "Qwen3-32B")}
    (printed,) = run_example("planning", tmp_path, models)

    shown = re.search(r"```text\n(.*?)```", (REPOSITORY / "docs/planning.md").read_text(), re.DOTALL)[1]
    assert shown in printed


def test_switching(tmp_path):
    """With the likeliest token always drawn, the page's TRL script and its config have the same first loss."""
    student = checkpoints.text_model(tmp_path / "student")
    teacher = checkpoints.text_model(tmp_path / "teacher", seed=1)
    run_example(
        "switching", tmp_path, {STUDENT: student, TEACHER: teacher, "run.yaml\n```": "run.yaml --rollout.top_k 1\n```"}
    )

    script = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/switching.md").read_text(), re.DOTALL)[1]
    script = script.replace(STUDENT, student).replace(TEACHER, teacher)
    # opsd never samples the rows that pad an LM head.
    padding = "list(range(len(AutoTokenizer.from_pretrained('student')), 272))"
    additions = f"top_k=1, logging_steps=1, generation_kwargs={{'suppress_tokens': {padding}}},"
    script = script.replace("bf16=False,", f"bf16=False, {additions}")
    report = "print('First loss:', trainer.state.log_history[0]['loss'], flush=True)"
    (tmp_path / "with_trl.py").write_text(f"from transformers import AutoTokenizer\n{script}{report}\n")
    printed = run_command("python with_trl.py", tmp_path)

    trl_loss = float(re.search(r"First loss: (.*)", printed)[1])
    assert steps_of(tmp_path / "runs/opsd")[0]["loss"] == pytest.approx(trl_loss, rel=1e-4)
    assert (tmp_path / "runs/trl/adapter_model.safetensors").exists()
