"""Compares the plan's tensor memory with the measured peak, on workloads that differ in family, stage and length."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from tests.support import checkpoints, peaks
from tests.support.files import edited_weights, write_picture, write_rows
from tests.support.ranks import launch, run_ranks, write_config

TOLERANCE = 0.15
TEXT = partial(checkpoints.text_model, hidden=512, layers=4, head_dim=128, vocab_size=8192, initializer_range=0.02)
LLAVA = partial(checkpoints.llava_onevision, hidden=384, layers=4, head=8192, tower_hidden=128, tile=56, spread=0.02)
QWEN = partial(checkpoints.qwen3_vl, hidden=384, layers=4, head=4096, tower_hidden=128, most_tokens=400, spread=0.02)


@dataclass(frozen=True)
class Workload:
    build_model: Callable
    ranks: int
    question_tokens: int
    completion_tokens: int
    settings: dict
    has_image: bool = False


WORKLOADS = {
    "Llama, no ZeRO, long completions": Workload(
        TEXT, ranks=1, question_tokens=40, completion_tokens=256, settings={"train.zero_stage": 0}
    ),
    "Qwen3 with experts, ZeRO-1, EMA, short rows": Workload(
        partial(TEXT, model_type="qwen3_moe", moe_intermediate_size=512),
        ranks=2,
        question_tokens=20,
        completion_tokens=8,
        settings={"train.zero_stage": 1, "teacher.model": "ema", "train.max_tokens_per_micro_batch": 64},
    ),
    "LLaVA-OneVision, ZeRO-2, LoRA, images": Workload(
        LLAVA, ranks=2, question_tokens=20, completion_tokens=16, settings={"student.lora": {}}, has_image=True
    ),
    "Qwen3-VL, ZeRO-3, sharded teacher, trained tower": Workload(
        QWEN,
        ranks=2,
        question_tokens=20,
        completion_tokens=16,
        settings={"train.zero_stage": 3, "teacher.placement": "sharded", "student.freeze": []},
        has_image=True,
    ),
    "Qwen3.5, LoRA, checkpointing, long prompts": Workload(
        partial(QWEN, model_type="qwen3_5"),
        ranks=1,
        question_tokens=1500,
        completion_tokens=16,
        settings={"student.lora": {}, "train.activation_checkpointing": True, "teacher.model": "self"},
    ),
    "Gemma 2 on the plain path, ZeRO-2, long prompts": Workload(
        partial(TEXT, model_type="gemma2", sliding_window=64),
        ranks=2,
        question_tokens=1200,
        completion_tokens=16,
        settings={},
    ),
    "Mistral, ZeRO-3, one micro-batch": Workload(
        partial(TEXT, model_type="mistral", hidden=768, layers=6),
        ranks=2,
        question_tokens=300,
        completion_tokens=32,
        settings={"train.zero_stage": 3},
    ),
    # Short rows, since a CPU without bfloat16 instructions multiplies very slowly.
    "Qwen2, ZeRO-2, bfloat16, short rows": Workload(
        partial(TEXT, model_type="qwen2", hidden=768),
        ranks=2,
        question_tokens=4,
        completion_tokens=4,
        settings={"student.dtype": "bfloat16"},
    ),
}
# On a CPU, the short suite measures this one, and the nightly tier all the others.
SHORT_SUITE_WORKLOAD = "LLaVA-OneVision, ZeRO-2, LoRA, images"


def stored_in_another_type(folder, dtype):
    """Store a model in a type other than `dtype`, so that loading it makes a copy.

    Weights that need no conversion stay mapped from their file, where the allocator does not see them.
    """
    stored_type = torch.float32 if dtype == "bfloat16" else torch.bfloat16
    with edited_weights(folder) as weights:
        weights |= {name: weight.to(stored_type) for name, weight in weights.items()}
    return folder


def _write_workload(folder, workload):
    """Write a workload's models and rows, and return the settings of two steps on them."""
    rows = []
    for number in range(4):
        images = [write_picture(folder / f"{number}.png", 224, 224, seed=number)] if workload.has_image else []
        prompt = str(number) + "?" * workload.question_tokens
        teacher_prompt = str(number) + "!" * workload.question_tokens
        rows.append({"prompt": prompt, "teacher_prompt": teacher_prompt, "images": images})
    dtype = workload.settings.get("student.dtype", "float32")
    length = workload.completion_tokens
    settings = {
        "student.model": stored_in_another_type(workload.build_model(folder / "student"), dtype),
        "student.dtype": dtype,
        "teacher.model": stored_in_another_type(workload.build_model(folder / "teacher", seed=1), dtype),
        "data.train": write_rows(folder / "rows.jsonl", rows),
        "rollout": {"samples_per_prompt": 2, "min_new_tokens": length, "max_new_tokens": length},
        "loss": {"compile": False, "chunk_tokens": 256},
        "train": {"steps": 2, "prompts_per_step": 4, "save_every": 0, "vision_cache_mb": 0, "compile": False},
    }
    return settings | workload.settings


def assert_peak_is_as_planned(folder, device, name):
    workload = WORKLOADS[name]
    settings = _write_workload(folder, workload)
    if device.type == "cuda":
        ranks = min(workload.ranks, torch.cuda.device_count())
        launcher = ["torchrun", "--nproc_per_node", str(ranks)]
        result = launch(folder, launcher, settings, cpu=False, script=("-m", "tests.support.peaks"), strict=False)
    else:
        arguments = ["train", "--config", write_config(folder, settings)]
        result = run_ranks(folder, arguments, workload.ranks, prepare=peaks.record)
    found = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(f"\n{name}: planned {found['planned'] / 1e6:.0f} MB, measured {found['measured'] / 1e6:.0f} MB")
    assert found["planned"] == pytest.approx(found["measured"], rel=TOLERANCE), found
