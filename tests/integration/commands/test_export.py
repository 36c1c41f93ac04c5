import shutil

import torch
from safetensors.torch import load_file
from transformers import AutoProcessor

from tests.support.checks.commands.export_command import (
    check_an_earlier_checkpoint_exports_as_a_run_that_ended_there,
    export,
)
from tests.support.files import copy_checkpoint, read_rows, write_rows
from tests.support.oracle import chat_inputs, load_plain
from tests.support.ranks import train
from tests.support.runs import final_weights


def logits(folder, rows):
    inputs = chat_inputs(AutoProcessor.from_pretrained(folder), "Hm?", [rows.replace("rows.jsonl", "0.png")])
    return load_plain(folder, torch.float32)(**inputs).logits


def test_an_earlier_zero_3_checkpoint_exports_as_a_run_that_ended_there(tmp_path, base):
    settings = base | {"student.freeze": [], "student.dtype": "bfloat16"}
    check_an_earlier_checkpoint_exports_as_a_run_that_ended_there(tmp_path, settings, ranks=1)


def test_merged_weights_need_no_peft_and_answer_as_the_adapter_does(tmp_path, base, student, rows):
    settings = base | {"student.lora": {"r": 2, "merge": True}, "train.learning_rate": 0.01, "train.zero_stage": 3}
    run = train(tmp_path, settings | {"train.prompts_per_step": 2}, 2).succeeded().folder
    export(tmp_path, run, tmp_path / "adapter").succeeded()
    export(tmp_path, run, tmp_path / "merged/final", "--merge-lora").succeeded()
    assert not list(run.glob("final/adapter*")) and (tmp_path / "adapter/adapter_config.json").exists()
    assert final_weights(tmp_path / "merged") == final_weights(run)
    assert load_file(run / "final/model.safetensors").keys() == load_file(f"{student}/model.safetensors").keys()
    torch.testing.assert_close(logits(run / "final", rows), logits(tmp_path / "adapter", rows), rtol=0, atol=1e-4)
    assert not torch.allclose(logits(run / "final", rows), logits(student, rows), atol=1e-2)


def test_the_best_checkpoint(tmp_path, unbroken):
    run = shutil.copytree(unbroken.folder, tmp_path / "run")
    lines = [*read_rows(run / "metrics.jsonl"), {"step": 4, "eval/accuracy": 0.99}]
    write_rows(run / "metrics.jsonl", lines)
    assert "Step 4 is in" in export(tmp_path, run, tmp_path / "best", "--best").succeeded().output


def test_a_base_model_that_has_moved(tmp_path, base, student, teacher):
    run = train(tmp_path, base | {"student.model": copy_checkpoint(student, tmp_path / "old")}).succeeded().folder
    shutil.rmtree(tmp_path / "old")
    export(tmp_path, run, tmp_path / "out/final").refused("--base-model")
    export(tmp_path, run, tmp_path / "out/final", "--base-model", teacher).refused("has other weights")
    export(tmp_path, run, tmp_path / "out/final", "--base-model", student).succeeded()
    assert final_weights(tmp_path / "out") == final_weights(run)


def test_a_run_without_checkpoints_exports_its_final_model(tmp_path, unbroken):
    run = shutil.copytree(unbroken.folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    export(tmp_path, run, tmp_path / "out/final").succeeded()
    assert final_weights(tmp_path / "out") == final_weights(run)
    assert (tmp_path / "out/final/README.md").read_text() == (run / "final/README.md").read_text()
    export(tmp_path, tmp_path / "out/final", tmp_path / "again").refused("whole model already")


def test_mistakes(tmp_path, unbroken):
    run, out = shutil.copytree(unbroken.folder, tmp_path / "run"), tmp_path / "out"
    export(tmp_path, run, run / "final").refused("exists")
    export(tmp_path, run / "samples", out).refused("holds no model, adapter, checkpoint or run")
    export(tmp_path, run / "final", out, "--best").refused("holds none")
    export(tmp_path, run, out, "--merge-lora").refused("holds no adapter")
    export(tmp_path, run, out, "--merge").refused("does not take --merge")
    export(tmp_path, run, "/dev/null/out").refused("Cannot write the model")
    (run / "checkpoints/step-000006/zero/network.decoder.norm.weight/fp32.pt").write_bytes(b"x")
    export(tmp_path, run, out).refused("is damaged")
    assert not out.exists()
