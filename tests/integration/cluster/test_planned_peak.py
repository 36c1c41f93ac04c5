"""The plan's tensor memory against the measured peak."""

import json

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
    }
    if device.type == "cuda":
        script = ("-m", "tests.support.peaks", f"--room={1 + TOLERANCE}")
        result = launch(tmp_path, ["torchrun", "--nproc_per_node", "1"], settings, cpu=False, script=script)
    else:
        result = run_ranks(tmp_path, ["train", "--config", write_config(tmp_path, settings)], prepare=peaks.record)
    found = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(found)
    assert found["parts"]["cache"] > 0.75 * found["planned_with_reserve"]
    assert found["reserved"] == pytest.approx([found["planned_with_reserve"]] * 3, rel=TOLERANCE)
    assert "without CUDA graphs" not in result.output


def test_on_a_cpu(tmp_path, device):
    assert_peak_is_as_planned(tmp_path, device, SHORT_SUITE_WORKLOAD)
