"""Run folders that versions 0.1.0 and 0.2.0 wrote resume as they would have, and open for a report and an export."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from opsd.version import VERSION
from tests.support.files import FIXTURES, edited_weights, key_ending, read_rows
from tests.support.ranks import run_ranks
from tests.support.released_draws import draw_as_released
from tests.support.runs import verdicts


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    return shutil.copytree(FIXTURES / "release-0.2.0", tmp_path / "stored", dirs_exist_ok=True)


def resume(stored, run, rows, *arguments, ranks=1):
    moved = {"output_dir": stored / run, "student.model": stored / "student"}
    moved |= {"data.train": stored / rows} if rows else {}
    moved = [f"--{key}={value}" for key, value in moved.items()]
    command = ["train", f"--config={stored / run}/config.yaml", *moved, *arguments]
    return replace(run_ranks(stored, command, ranks, prepare=partial(as_released, stored)), folder=stored / run)


def as_released(stored):
    """A seed gives other samples than it did in those versions, so the comparisons with their logs take their draws."""
    os.chdir(stored)
    draw_as_released()


def without_divergences(verdicts_by_file):
    """Those versions did not measure them."""
    return {
        file: [{key: line[key] for key in line.keys() - {"divergence", "tokens"}} for line in lines]
        for file, lines in verdicts_by_file.items()
    }


def tokens(path):
    (example,) = json.loads(path.read_text())["examples"]
    return [token for completion in example["completions"] for token in completion["tokens"]]


@pytest.mark.parametrize(("run", "ranks", "stage"), [("full", 1, 0), ("full", 2, 3), ("lora", 2, 2)])
def test_the_losses_are_those_of_the_unbroken_run(stored, run, ranks, stage):
    result = resume(stored, run, "rows.jsonl", f"--train.zero_stage={stage}", ranks=ranks).succeeded()
    assert "Resuming after step 2" in result.output and result.output.count("CHANGELOG.md") == 1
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
        assert {name for name in found if not name.endswith("eval/divergence")} == expected.keys()
        steady = [name for name in expected if not name.startswith(("time/", "memory/", "micro_batches"))]
        assert [found[name] for name in steady] == pytest.approx([expected[n] for n in steady], rel=1e-4, abs=1e-6)

    found, expected = tokens(result.folder / "samples/step-000004.json"), tokens(unbroken / "step-000004.json")
    for token, released in zip(found, expected, strict=True):
        assert (token["text"], token.keys()) == (released["text"], released.keys())
        for number in released.keys() & {"student", "teacher", "divergence"}:
            assert token[number] == pytest.approx(released[number], rel=1e-3)


@pytest.mark.parametrize("run", ["full", "lora", "corrected", "routed", "stopped", "finished"])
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


def test_rows_that_now_read_differently_need_one_setting_once(stored):
    arguments = "corrected", "questions", "--train.steps=2", "--logging.rollouts_every=1"
    resume(stored, *arguments).refused("data.train has other rows", "train.allow_changed_inputs", "CHANGELOG.md")
    output = resume(stored, *arguments, "--train.allow_changed_inputs=true").succeeded().output
    assert "Resuming after step 1" in output
    assert "A. 3\\nB. 8" in next(stored.glob("corrected/samples/*2.json")).read_text()
    manifest = json.loads((stored / "corrected/checkpoints/step-000002/checkpoint.json").read_text())
    assert manifest["run"]["version"] == VERSION
    later = resume(stored, "corrected", "questions", "--train.steps=3", "--train.allow_changed_inputs=false")
    assert "CHANGELOG.md" not in later.succeeded().output


def test_it_still_knows_its_rows(stored):
    (stored / "other.jsonl").write_text('{"prompt": "Q"}\n')
    resume(stored, "lora", "other.jsonl").refused("data.train has other rows")


def test_a_run_of_0_2_0_resumes_as_its_unbroken_run_did(stored):
    result = resume(stored, "stopped", "answered.jsonl").succeeded()
    assert "Resuming after step 2" in result.output and result.output.count("CHANGELOG.md") == 1
    assert "has changed" not in result.output
    unbroken = stored / "finished"
    assert result.rollouts == read_rows(unbroken / "rollouts.jsonl")
    assert without_divergences(verdicts(result.folder)) == verdicts(unbroken)
    steps = [line for line in read_rows(unbroken / "metrics.jsonl") if "loss" in line]
    for name in ("loss", "custom/steps"):
        assert [step[name] for step in result.steps] == pytest.approx([step[name] for step in steps], rel=1e-4)
    found, expected = (load_file(run / "final/adapter_model.safetensors") for run in (result.folder, unbroken))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_run_of_0_2_0_goes_on_without_an_image_that_has_gone_bad(stored):
    (stored / "b.png").unlink()
    output = resume(stored, "stopped", "answered.jsonl", "--data.skip_bad_rows=true").succeeded().output
    assert "1 training and 0 held-out example(s)" in output and "Resuming after step 2" in output


def test_a_finished_run_of_0_2_0_knows_its_inputs_and_its_base(stored):
    training = ["train", "--config=finished/config.yaml"]
    inside = partial(os.chdir, stored)
    assert "already finished" in run_ranks(stored, training, prepare=inside).succeeded().output
    scoring = ["eval", "--config=finished/config.yaml", "--checkpoint=finished"]
    run_ranks(stored, scoring, prepare=inside).succeeded()

    (stored / "method.py").write_text((stored / "method.py").read_text().replace("0.5 *", "0.25 *"))
    run_ranks(stored, training, prepare=inside).refused("the objective method:loss has changed")
    with edited_weights(stored / "student") as weights:
        weights[key_ending(weights, "model.norm.weight")] *= 1.02
    run_ranks(stored, scoring, prepare=inside).refused("has other weights")
