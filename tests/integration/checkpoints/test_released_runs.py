"""Run folders that version 0.1.0 wrote resume as they would have, and `opsd report` and `opsd export` open them."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support.files import FIXTURES, read_rows
from tests.support.ranks import run_ranks


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")


def resume(stored, run, rows, *arguments, ranks=1):
    moved = {"output_dir": stored / run, "student.model": stored / "student"}
    moved |= {"data.train": stored / rows} if rows else {}
    moved = [f"--{key}={value}" for key, value in moved.items()]
    command = ["train", f"--config={stored / run}/config.yaml", *moved, *arguments]
    return replace(run_ranks(stored, command, ranks, prepare=partial(os.chdir, stored)), folder=stored / run)


def tokens(path):
    (example,) = json.loads(path.read_text())["examples"]
    return [token for completion in example["completions"] for token in completion["tokens"]]


@pytest.mark.parametrize(("run", "ranks", "stage"), [("full", 1, 0), ("full", 2, 3), ("lora", 2, 2)])
def test_the_losses_are_those_of_the_unbroken_run(stored, run, ranks, stage):
    result = resume(stored, run, "rows.jsonl", f"--train.zero_stage={stage}", ranks=ranks).succeeded()
    assert "Resuming after step 2" in result.output and "earlier version" not in result.output
    losses = json.loads((stored / "losses.json").read_text())
    assert [step["loss"] for step in result.steps] == pytest.approx(losses[run], rel=1e-4)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (2, 3)])
def test_so_are_all_metrics_samples_and_token_details_with_an_ema_and_every_objective(stored, ranks, stage):
    result, unbroken = (
        resume(stored, "routed", None, f"--train.zero_stage={stage}", ranks=ranks),
        stored / "routed-unbroken",
    )
    assert "Resuming after step 2" in result.succeeded().output
    assert result.rollouts == read_rows(unbroken / "rollouts.jsonl")
    for found, expected in zip(*(read_rows(each / "metrics.jsonl") for each in (result.folder, unbroken)), strict=True):
        assert found.keys() == expected.keys()
        steady = [name for name in expected if not name.startswith(("time/", "memory/", "micro_batches"))]
        assert [found[name] for name in steady] == pytest.approx([expected[n] for n in steady], rel=1e-4, abs=1e-6)

    found, expected = tokens(result.folder / "samples/step-000004.json"), tokens(unbroken / "step-000004.json")
    for token, released in zip(found, expected, strict=True):
        assert (token["text"], token.keys()) == (released["text"], released.keys())
        for number in released.keys() & {"student", "teacher", "divergence"}:
            assert token[number] == pytest.approx(released[number], rel=1e-3)


@pytest.mark.parametrize("run", ["full", "lora", "corrected", "routed"])
def test_report_and_export_open_it(stored, run):
    run_ranks(stored, ["report", str(stored / run)]).succeeded()
    assert "KL divergence" in (stored / run / "report.html").read_text()
    run_ranks(stored, ["export", str(stored / run), str(stored / "out"), f"--base-model={stored}/student"]).succeeded()
    (exported,) = map(load_file, stored.glob("out/*.safetensors"))
    for master in stored.glob(f"{run}/checkpoints/*/zero/*/fp32.pt"):
        assert any(map(torch.load(master)["param"].equal, exported.values())), master
    if run == "routed":
        expected = load_file(stored / "routed-unbroken/exported-step-2.safetensors")
        torch.testing.assert_close(exported, expected, rtol=0, atol=0)


def test_a_run_that_a_corrected_fault_touches_resumes_and_is_told_once(stored):
    output = (
        resume(stored, "corrected", "questions", "--train.steps=2", "--logging.rollouts_every=1").succeeded().output
    )
    assert "Resuming after step 1" in output
    assert all(output.count(name) == 1 for name in ("multiple choice", "a folder gives", "stays text"))
    assert "A. 3\\nB. 8" in next(stored.glob("corrected/samples/*2.json")).read_text()
    assert "earlier version" not in resume(stored, "corrected", "questions", "--train.steps=3").succeeded().output


def test_it_still_knows_its_rows(stored):
    (stored / "other.jsonl").write_text('{"prompt": "Q"}\n')
    resume(stored, "lora", "other.jsonl").refused("data.train has other rows")


def test_it_goes_on_without_an_image_that_has_gone_bad(stored):
    (stored / "b.png").unlink()
    output = resume(stored, "lora", "rows.jsonl", "--data.skip_bad_rows=true").succeeded().output
    assert "1 bad row(s) are skipped, where 0 were" in output and "Resuming after step 2" in output
