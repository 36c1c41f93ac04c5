"""The plan's tensor memory against the measured peak."""

import json
from functools import partial

import pytest

from tests.support import peaks
from tests.support.checks.cluster.planned_peaks import (
    SHORT_SUITE_WORKLOAD,
    TEXT,
    TOLERANCE,
    WORKLOADS,
    assert_peak_is_as_planned,
    stored_in_another_type,
)
from tests.support.checks.commands.plan_command import AUTO
from tests.support.files import write_rows
from tests.support.ranks import launch, run_ranks, write_config


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_on_a_gpu(tmp_path, device, name):
    assert_peak_is_as_planned(tmp_path, device, name)


@pytest.mark.gpu
def test_three_steps_fit_the_reserved_memory_that_was_planned(tmp_path, device):
    """The KV pool is most of the plan. If Adam's moments kept its block from being freed, step 2 would need two."""
    model = TEXT(tmp_path / "model", hidden=256, stop_ids=tuple(range(128, 256)))  # samples end after a few tokens
    settings = {
        "student.model": stored_in_another_type(model, "float32"),
        "student.dtype": "float32",
        "teacher.model": "ema",
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": "4"} for n in range(4)]),
        "rollout": {"samples_per_prompt": 64, "max_new_tokens": 1024, "max_cache_tokens": 2**18},
        "loss.compile": False,
        "train": {"steps": 3, "prompts_per_step": 4, "save_every": 0, "max_tokens_per_micro_batch": 2048},
        "train.compile": False,
    }
    if device.type == "cuda":
        script = ("-m", "tests.support.peaks", f"--room={1 + TOLERANCE}")
        result = launch(tmp_path, ["torchrun", "--nproc_per_node", "1"], settings, cpu=False, script=script)
    else:
        result = run_ranks(tmp_path, ["train", "--config", write_config(tmp_path, settings)], prepare=peaks.record)
    found = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(found)
    assert found["parts"]["cache"] > 0.75 * found["planned_with_gaps"]
    assert found["reserved"] == pytest.approx([found["planned_with_gaps"]] * 3, rel=TOLERANCE)
    assert "without CUDA graphs" not in result.output


@pytest.mark.gpu
@pytest.mark.parametrize(("fused", "least_share"), [("auto", 0.3), (False, 0.55)], ids=["fused", "unfused"])
def test_a_run_with_nothing_set_fits_and_fills_a_limited_gpu(tmp_path, device, fused, least_share):
    """The work is several times what fits. The plan is of unfused layers, which keep more than fused ones."""
    hidden, prompts, length, limit = (512, 32, 256, 4.6e9) if device.type == "cuda" else (256, 4, 64, 2.2e8)
    model = TEXT(tmp_path / "model", hidden=hidden, vocab_size=1024)
    settings = {
        "student.model": stored_in_another_type(model, "float32"),
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": "4"} for n in range(32)]),
        "teacher.prompt_template": "It is {{ answer }}. {{ prompt }}",
        "rollout": {"samples_per_prompt": 8, "min_new_tokens": length, "max_new_tokens": length},
        "loss.compile": fused,
        "train": {"steps": 2, "prompts_per_step": prompts, "save_every": 0, "compile": fused},
    }
    if device.type == "cuda":
        script = ("-m", "tests.support.peaks", f"--limit={limit}")
        result = launch(tmp_path, ["torchrun", "--nproc_per_node", "1"], settings, cpu=False, script=script)
    else:  # a CPU plans only when it is asked to
        arguments = ["train", "--config", write_config(tmp_path, settings | AUTO)]
        result = run_ranks(tmp_path, arguments, prepare=partial(peaks.record, limit=limit))
    found = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(result.output, found)
    assert "may not fit" not in result.output and "cannot be planned" not in result.output
    assert least_share * limit < found["measured"] <= limit


def test_on_a_cpu(tmp_path, device):
    assert_peak_is_as_planned(tmp_path, device, SHORT_SUITE_WORKLOAD)
